//! Whether a URL in a cluster's reply stays inside that cluster.

use http::Uri;
use percent_encoding::percent_decode_str;

use crate::net::upstream::Server;

/// Where `location` leads, as a path and query within the cluster.
pub fn inside_cluster(location: &str, server: &Server, request_path: &str) -> Option<String> {
    let (reference, suffix) =
        location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
    let has_scheme = reference.split('/').next().is_some_and(|first| first.contains(':'));
    let base = &server.base_path;
    let path = match reference {
        "" => format!("{base}{request_path}"),
        _ if has_scheme || reference.starts_with("//") => {
            // An application behind TLS often takes itself for a plain one.
            let rest = ["https:", "http:"].iter().find_map(|it| reference.strip_prefix(it));
            let uri: Uri = format!("https:{}", rest.unwrap_or(reference)).parse().ok()?;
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
            ("http://api.example/api", "/api"),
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
            "ftp://api.example/api",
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
