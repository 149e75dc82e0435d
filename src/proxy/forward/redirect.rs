//! Redirects. They are never followed, and a caller who follows one takes its token along, so only
//! those that stay inside the cluster's prefix are relayed.

use http::header::LOCATION;
use http::{HeaderValue, Response, Uri};
use percent_encoding::percent_decode_str;

use crate::model::{ClusterId, Failure, Refusal};
use crate::net::upstream::Server;

/// Adds the cluster's prefix to a redirect, or refuses it. `path` is the request's, without any
/// prefix.
pub fn rewrite<B>(
    reply: &mut Response<B>,
    id: &ClusterId,
    by_host: bool,
    server: &Server,
    path: &str,
) -> Result<(), Refusal> {
    let Some(location) = reply.headers_mut().remove(LOCATION) else {
        return Ok(());
    };
    let inside = location.to_str().ok().and_then(|location| inside_cluster(location, server, path));
    let at_proxy = |target: String| match by_host {
        // With no prefix before it, a path that starts with two slashes would name another host.
        true => Some(target)
            .filter(|target| !target.starts_with("//") && !target.contains(['\\', '\t'])),
        false => Some(format!("/clusters/{id}{target}")),
    };
    match inside.and_then(at_proxy).and_then(|target| HeaderValue::try_from(target).ok()) {
        Some(location) => drop(reply.headers_mut().insert(LOCATION, location)),
        None if reply.status().is_redirection() => {
            return Err(Failure::BadUpstream.because(format!(
                "cluster {id} redirected the request to somewhere outside itself, which is not relayed"
            )));
        }
        None => {}
    }
    Ok(())
}

/// Where `location` leads, as a path and query within the cluster.
fn inside_cluster(location: &str, server: &Server, request_path: &str) -> Option<String> {
    let (reference, suffix) =
        location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
    let has_scheme = reference.split('/').next().is_some_and(|first| first.contains(':'));
    let base = &server.base_path;
    let path = match reference {
        "" => format!("{base}{request_path}"),
        _ if has_scheme || reference.starts_with("//") => {
            let uri: Uri =
                format!("https:{}", reference.trim_start_matches("https:")).parse().ok()?;
            let authority =
                uri.authority().filter(|authority| !authority.as_str().contains('@'))?;
            if !server.is_at(authority) {
                return None;
            }
            uri.path().to_owned()
        }
        _ if reference.starts_with('/') => reference.into(),
        _ => format!("{base}{}/{reference}", request_path.rsplit_once('/')?.0),
    };
    let path = without_dot_segments(&path)?;
    // Accept the path with or without the server's base path, since the server may not know of it.
    let path = match path.strip_prefix(base) {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest,
        _ if has_scheme => return None,
        _ => &path,
    };
    Some(format!("{}{suffix}", if path.is_empty() { "/" } else { path }))
}

/// Resolves `.` and `..`. Returns `None` if the path climbs above the root, or has an encoded
/// segment that a client might resolve.
fn without_dot_segments(path: &str) -> Option<String> {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()?),
            _ => {
                let decoded = percent_decode_str(segment).decode_utf8_lossy().replace('\t', "");
                if decoded.split(['/', '\\']).any(|part| matches!(part.trim(), "." | "..")) {
                    return None;
                }
                kept.push(segment);
            }
        }
    }
    Some(format!("/{}", kept.join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(server: &str, location: &str) -> Option<String> {
        inside_cluster(location, &Server::parse(server).unwrap(), "/ui/app/index")
    }

    #[test]
    fn a_redirect_within_the_cluster_is_resolved() {
        for (location, expected) in [
            ("/openapi/v3/api/v1?hash=AB", "/openapi/v3/api/v1?hash=AB"),
            ("https://API.example:443/api/", "/api/"),
            ("//api.example/api", "/api"),
            ("login?next=/../x", "/ui/app/login?next=/../x"),
            ("../other", "/ui/other"),
            ("?page=2", "/ui/app/index?page=2"),
        ] {
            assert_eq!(follow("api.example", location).as_deref(), Some(expected), "{location}");
        }
        assert_eq!(follow("api.example/k8s/c-1", "/k8s/c-1/api").unwrap(), "/api");
        assert_eq!(follow("api.example/k8s/c-1", "/openapi/v3").unwrap(), "/openapi/v3");
    }

    #[test]
    fn a_redirect_out_of_the_cluster_is_not() {
        for location in [
            "https://other.example/api",
            "https://api.example:8443/api",
            "http://api.example/api",
            "//other.example/api",
            "https://api.example@other.example/",
            "/../other/api",
            "../../../other/api",
            "/%2e%2e/other/api",
            "/..\\other/api",
            "javascript:alert(1)",
        ] {
            assert_eq!(follow("api.example", location), None, "{location}");
        }
        assert_eq!(follow("api.example/k8s/c-1", "https://api.example/k8s/c-12/api"), None);
    }
}
