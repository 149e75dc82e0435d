//! The two self reviews of `authorization.k8s.io/v1`, in JSON and in Kubernetes' protobuf.

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::model::{Encoding, wrap_protobuf};
use crate::proxy::access::Question;

const API_VERSION: &str = "authorization.k8s.io/v1";

#[derive(Message, Deserialize, Serialize)]
pub struct AccessReview {
    #[prost(message, optional, tag = "2")]
    spec: Option<AccessSpec>,
    #[prost(message, optional, tag = "3")]
    #[serde(skip_deserializing)]
    status: Option<AccessStatus>,
}

#[derive(Message, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct AccessSpec {
    #[prost(message, optional, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_attributes: Option<ResourceAttributes>,
    #[prost(message, optional, tag = "2")]
    #[serde(skip_serializing_if = "Option::is_none")]
    non_resource_attributes: Option<NonResourceAttributes>,
}

/// The fields are optional, since some clients write `null` for one that they leave out.
#[derive(Message, Deserialize, Serialize)]
struct ResourceAttributes {
    #[prost(string, optional, tag = "1")]
    namespace: Option<String>,
    #[prost(string, optional, tag = "2")]
    verb: Option<String>,
    #[prost(string, optional, tag = "3")]
    group: Option<String>,
    #[prost(string, optional, tag = "4")]
    version: Option<String>,
    #[prost(string, optional, tag = "5")]
    resource: Option<String>,
    #[prost(string, optional, tag = "6")]
    subresource: Option<String>,
    #[prost(string, optional, tag = "7")]
    name: Option<String>,
}

#[derive(Message, Deserialize, Serialize)]
struct NonResourceAttributes {
    #[prost(string, optional, tag = "1")]
    path: Option<String>,
    #[prost(string, optional, tag = "2")]
    verb: Option<String>,
}

#[derive(Message, Serialize)]
struct AccessStatus {
    #[prost(bool, required, tag = "1")]
    allowed: bool,
    #[prost(string, tag = "2")]
    reason: String,
}

#[derive(Message, Serialize)]
pub struct RulesReview {
    #[prost(message, required, tag = "3")]
    status: RulesStatus,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct RulesStatus {
    /// This and the next are always empty. Clients that check a reply require them.
    #[prost(message, repeated, tag = "1")]
    resource_rules: Vec<()>,
    #[prost(message, repeated, tag = "2")]
    non_resource_rules: Vec<()>,
    #[prost(bool, tag = "3")]
    incomplete: bool,
    #[prost(string, tag = "4")]
    evaluation_error: String,
}

/// In protobuf if that is asked for, and otherwise in JSON, which every client reads.
fn encode(encoding: Encoding, kind: &str, review: &(impl Message + Serialize)) -> Vec<u8> {
    if encoding == Encoding::Protobuf {
        return wrap_protobuf(API_VERSION, kind, review);
    }
    let mut object = serde_json::json!(review);
    object["apiVersion"] = API_VERSION.into();
    object["kind"] = kind.into();
    object["metadata"] = serde_json::json!({});
    if object["spec"].is_null() {
        object["spec"] = serde_json::json!({});
    }
    format!("{object}\n").into()
}

impl AccessReview {
    /// `None` unless the review has exactly one kind of attributes.
    pub fn question(&self) -> Option<Question<'_>> {
        let spec = self.spec.as_ref()?;
        match (&spec.resource_attributes, &spec.non_resource_attributes) {
            (Some(asked), None) => Some(Question::Resource {
                verb: asked.verb(),
                group: asked.group(),
                resource: asked.resource(),
                subresource: asked.subresource(),
                namespace: asked.namespace(),
                name: asked.name(),
            }),
            (None, Some(asked)) => Some(Question::Path { verb: asked.verb(), path: asked.path() }),
            _ => None,
        }
    }

    pub fn denied(mut self, reason: String, encoding: Encoding) -> Vec<u8> {
        self.status = Some(AccessStatus { allowed: false, reason });
        encode(encoding, "SelfSubjectAccessReview", &self)
    }
}

impl RulesReview {
    /// An answer that lists no rule, and says why it is incomplete.
    pub fn incomplete(why: &str, encoding: Encoding) -> Vec<u8> {
        let status = RulesStatus {
            incomplete: true,
            evaluation_error: why.into(),
            ..RulesStatus::default()
        };
        encode(encoding, "SelfSubjectRulesReview", &Self { status })
    }
}
