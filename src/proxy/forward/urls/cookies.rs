//! Every cluster is at the proxy's one host, so a cookie would go to them all.

use super::Urls;

/// A client ignores a `Path` of over 1,024 bytes, and this leaves room for the prefix.
const MAX_PATH: usize = 512;

/// A `Set-Cookie` value that is sent back only to its own cluster: it has no `Domain`, and its `Path`
/// is under the cluster's prefix.
pub fn confine(cookie: &str, urls: &Urls<'_>) -> String {
    let mut parts = cookie.split(';');
    let mut kept = Vec::from_iter(parts.next());
    let mut path = None;
    for attribute in parts {
        let (name, value) = attribute.split_once('=').unwrap_or((attribute, ""));
        match &*name.trim().to_ascii_lowercase() {
            "path" => path = Some(value.trim()).filter(|path| path.starts_with('/')),
            "domain" => {}
            _ => kept.push(attribute),
        }
    }
    // With no path of its own, a cookie is for the folder of its request.
    let path = match path {
        Some(path) => path.strip_prefix(&urls.server.base_path).unwrap_or(path),
        None => urls.path.rsplit_once('/').unwrap_or_default().0,
    };
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b";\"\\".contains(&byte);
    let is_usable = path.starts_with('/') && path.len() <= MAX_PATH && path.bytes().all(is_plain);
    format!("{}; Path={}{}", kept.join(";"), urls.prefix(), if is_usable { path } else { "/" })
}
