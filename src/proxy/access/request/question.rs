//! A request that a caller asks about and does not make.

use super::segments::MAX_SEGMENT;
use super::{ApiRequest, Attributes, Class, NON_RESOURCE};
use crate::model::{Failure, Refusal, Verb};

/// The attributes of an access review. A part that is left out is empty.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    Resource {
        verb: &'a str,
        group: &'a str,
        resource: &'a str,
        subresource: &'a str,
        namespace: &'a str,
        name: &'a str,
    },
    Path {
        verb: &'a str,
        path: &'a str,
    },
}

impl Question<'_> {
    /// Every verb on every resource of the whole cluster.
    pub fn everything() -> ApiRequest {
        ApiRequest::new(Verb::Every, "*".into(), Class::Ordinary)
    }

    /// Fails where the request itself would be refused as malformed.
    pub fn request(self) -> Result<ApiRequest, Refusal> {
        self.interpret().map_err(|why| Failure::BadRequest.because(why))
    }

    fn interpret(self) -> Result<ApiRequest, &'static str> {
        match self {
            Self::Path { verb, path } if verb == "*" || !path.starts_with('/') => {
                Ok(ApiRequest::new(Verb::Every, NON_RESOURCE.into(), Class::Ordinary))
            }
            Self::Path { verb, path } => {
                let method =
                    verb.to_ascii_uppercase().parse().map_err(|_| "the verb is no method")?;
                ApiRequest::parse_target(&method, path, "")
            }
            Self::Resource { verb, group, resource, subresource, namespace, name } => {
                let parts = [group, resource, subresource, namespace, name];
                if parts.iter().any(|part| part.len() > MAX_SEGMENT) {
                    return Err("a part of the question is over 1024 bytes");
                }
                let (resource, subresource) = match subresource {
                    "" => resource.split_once('/').unwrap_or((resource, "")),
                    _ => (resource, subresource),
                };
                let is_namespace_itself = resource == "namespaces" && group.is_empty();
                Ok(request_for(Attributes {
                    verb: Verb::asked_about(verb),
                    group: given(group),
                    resource,
                    subresource: given(subresource),
                    namespace: given(if is_namespace_itself { name } else { namespace }),
                    name: given(name),
                    is_namespace_itself,
                }))
            }
        }
    }
}

fn request_for(mut asked: Attributes<'_>) -> ApiRequest {
    // A Role cannot name every resource of one group, so any wildcard asks for all resources.
    let parts = [asked.group, Some(asked.resource), asked.subresource];
    if asked.resource.is_empty() || parts.contains(&Some("*")) {
        asked = Attributes { group: None, resource: "*", subresource: None, ..asked };
    }
    // kubectl names a namespace even for a self review, which has none.
    let anywhere = Attributes { namespace: None, ..asked };
    ApiRequest::of(if anywhere.self_review().is_some() { &anywhere } else { &asked })
}

fn given(part: &str) -> Option<&str> {
    Some(part).filter(|part| !part.is_empty())
}
