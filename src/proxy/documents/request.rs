//! Which requests the cache takes.

use http::header::{ACCEPT, ACCEPT_ENCODING, IF_MATCH, IF_UNMODIFIED_SINCE, RANGE, USER_AGENT};
use http::{HeaderMap, Method};

use crate::model::{ClusterId, is_label};
use crate::proxy::access::ApiTarget;
use crate::util::digest::{Digest, sha256};

/// The API server indents its reply for these, under the ETag of the plain one.
const INDENTED_FOR: [&[u8]; 3] = [b"curl", b"Wget", b"Mozilla"];
/// Groups that the API server always serves itself, so that their APIServices need not be read.
const BUILT_IN_GROUPS: [&str; 4] = ["apps", "autoscaling", "batch", "policy"];

pub struct DocumentRequest {
    /// One ETag covers every form of a document, so this has all that picks the form.
    pub key: Digest,
    /// The APIService that says whether an aggregated API answers this path, if one could.
    pub api_service: Option<String>,
}

impl DocumentRequest {
    pub fn of(
        cluster: &ClusterId,
        method: &Method,
        target: ApiTarget<'_>,
        headers: &HeaderMap,
    ) -> Option<Self> {
        let api_service = match target.path {
            // Only aggregated discovery has an ETag.
            "/api" | "/apis" if accepts(headers, "g=apidiscovery.k8s.io") => None,
            "/openapi/v2" | "/openapi/v3/api/v1" => None,
            path => {
                let (group, version) = path.strip_prefix("/openapi/v3/apis/")?.split_once('/')?;
                if !group.split('.').chain([version]).all(is_label) {
                    return None;
                }
                (!BUILT_IN_GROUPS.contains(&group)).then(|| format!("{version}.{group}"))
            }
        };
        let mut parameters = target.query.split_terminator('&');
        let agent = headers.get(USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
        let is_plain = method == Method::GET
            && parameters.all(|pair| pair.starts_with("hash=") || pair.starts_with("timeout="))
            && ![RANGE, IF_MATCH, IF_UNMODIFIED_SINCE]
                .iter()
                .any(|name| headers.contains_key(name))
            && !INDENTED_FOR.iter().any(|prefix| agent.starts_with(prefix));
        if !is_plain {
            return None;
        }
        let [accept, encoding] = [ACCEPT, ACCEPT_ENCODING]
            .map(|name| sha256(headers.get_all(name).iter().map(|value| value.as_bytes())));
        let key =
            sha256([cluster.as_str().as_bytes(), target.whole.as_bytes(), &accept, &encoding]);
        Some(Self { key, api_service })
    }
}

fn accepts(headers: &HeaderMap, parameter: &str) -> bool {
    let mut values = headers.get_all(ACCEPT).iter();
    values.any(|value| value.to_str().is_ok_and(|value| value.contains(parameter)))
}
