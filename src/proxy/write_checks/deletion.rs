//! Deleting an object that cannot be read skips its finalizers, and so needs a verb of its own.

use http::header::CONTENT_TYPE;
use prost::Message;
use serde::Deserialize;

use super::{Write, require};
use crate::model::{Encoding, Failure, Refusal, Verb};
use crate::proxy::access::{ApiRequest, query_flag};
use crate::proxy::forward::read_small_body;

const UNSAFE_OPTION: &str = "ignoreStoreReadErrorWithClusterBreakingPotential";

#[derive(Message, Deserialize)]
struct DeleteOptions {
    #[prost(bool, optional, tag = "6")]
    #[serde(rename = "ignoreStoreReadErrorWithClusterBreakingPotential")]
    is_unsafe: Option<bool>,
}

/// The API server refuses the option for a collection and for a subresource.
pub fn takes_options(api: &ApiRequest) -> bool {
    api.verb == Verb::Delete && !api.is_non_resource() && !api.resource.contains('/')
}

pub async fn check(write: Write<'_>) -> Result<(), Refusal> {
    let Write { access, guard, request, target, .. } = write;
    let body = read_small_body(request, "a deletion's options").await?;
    // As for the API server, the query counts only if there is no body.
    let is_unsafe = match body.is_empty() {
        true => query_flag(target.query().unwrap_or_default(), UNSAFE_OPTION).ok(),
        false => Encoding::of(request.headers().get(CONTENT_TYPE))
            .and_then(|encoding| encoding.decode::<DeleteOptions>(&body))
            .map(|options| options.is_unsafe == Some(true)),
    };
    if is_unsafe == Some(false) {
        return Ok(());
    }
    let unsafely = guard.open().grant.request().with_verb(Verb::UnsafeDelete);
    match (Refusal::denial(require(access, guard, &unsafely).await)?, is_unsafe) {
        (None, _) => Ok(()),
        (Some(refusal), Some(_)) => Err(refusal),
        (Some(_), None) => Err(Failure::BadRequest.because(
            "a deletion's options must be DeleteOptions in JSON, YAML, protobuf or CBOR, as its \
             Content-Type says",
        )),
    }
}
