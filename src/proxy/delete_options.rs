//! The options of a deletion or an eviction, which come in its body or else in its query.

use http::Request;
use http::header::CONTENT_TYPE;
use prost::Message;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::access::{ApiRequest, query};
use super::forward::read_small_body;
use crate::model::{Encoding, Refusal, Verb};
use crate::net::wire::Incoming;

const UNSAFE_OPTION: &str = "ignoreStoreReadErrorWithClusterBreakingPotential";

#[derive(Message, Deserialize)]
pub struct DeleteOptions {
    #[prost(string, repeated, tag = "5")]
    #[serde(default, rename = "dryRun", deserialize_with = "without_values")]
    dry_run: Vec<String>,
    #[prost(bool, optional, tag = "6")]
    #[serde(rename = "ignoreStoreReadErrorWithClusterBreakingPotential")]
    pub is_unsafe: Option<bool>,
}

#[derive(Message, Deserialize)]
struct Eviction {
    #[prost(message, optional, tag = "2")]
    #[serde(rename = "deleteOptions")]
    options: Option<DeleteOptions>,
}

impl DeleteOptions {
    pub fn are_taken_by(api: &ApiRequest) -> bool {
        let deletes = matches!(api.verb, Verb::Delete | Verb::DeleteCollection);
        (deletes && !api.is_non_resource() && !api.resource.contains('/')) || api.is_eviction()
    }

    /// `None` if they are malformed.
    pub async fn read(
        api: &ApiRequest,
        request: &mut Request<Incoming>,
    ) -> Result<Option<Self>, Refusal> {
        let body = read_small_body(request, "a deletion's options").await?;
        let query = request.uri().query().unwrap_or_default();
        let encoding = Encoding::of(request.headers().get(CONTENT_TYPE));
        let dry_run = Vec::from_iter(query::has_dry_run(query).then(String::new));
        Ok(if api.is_eviction() {
            let eviction = encoding.and_then(|encoding| encoding.decode::<Eviction>(&body));
            eviction.map(|eviction| {
                let mut options = eviction.options.unwrap_or_default();
                options.dry_run.extend(dry_run);
                options
            })
        } else if body.is_empty() {
            query::flag(query, UNSAFE_OPTION).ok().map(|it| Self { dry_run, is_unsafe: Some(it) })
        } else {
            encoding.and_then(|encoding| encoding.decode(&body))
        })
    }

    pub fn is_dry_run(&self) -> bool {
        !self.dry_run.is_empty()
    }
}

/// The API server refuses any value but `All`, and CBOR has that as bytes, so only their number is read.
fn without_values<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let values = Option::<Vec<IgnoredAny>>::deserialize(input)?;
    Ok(vec![String::new(); values.map_or(0, |values| values.len())])
}
