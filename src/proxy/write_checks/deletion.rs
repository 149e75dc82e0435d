//! Deleting an object that cannot be read skips its finalizers, and so needs a verb of its own.

use super::{Write, require};
use crate::model::{Failure, Refusal, Verb};
use crate::proxy::access::ApiRequest;
use crate::proxy::delete_options::DeleteOptions;

/// The API server refuses the option for a collection and for a subresource.
pub fn takes_options(api: &ApiRequest) -> bool {
    api.verb == Verb::Delete && DeleteOptions::are_taken_by(api)
}

pub async fn check(write: Write<'_>) -> Result<(), Refusal> {
    let Write { access, guard, request, target, .. } = write;
    let api = guard.open().grant.request();
    let options = DeleteOptions::read(api, request, target.query().unwrap_or_default()).await?;
    let is_unsafe = options.map(|options| options.is_unsafe == Some(true));
    if is_unsafe == Some(false) {
        return Ok(());
    }
    let unsafely = api.with_verb(Verb::UnsafeDelete);
    match (Refusal::denial(require(access, guard, &unsafely).await)?, is_unsafe) {
        (None, _) => Ok(()),
        (Some(refusal), Some(_)) => Err(refusal),
        (Some(_), None) => Err(Failure::BadRequest.because(
            "a deletion's options must be DeleteOptions in JSON, YAML, protobuf or CBOR, as its \
             Content-Type says",
        )),
    }
}
