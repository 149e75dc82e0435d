//! Ties an apply to the object that was found, since an apply that names a UID never creates.
//!
//! Finding the object is not enough. A caller that may patch it can also have it deleted at a moment
//! of its choosing, by its owners and finalizers, and could then make it anew with any spec.

use http::Request;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::Value;

use crate::model::{Failure, Refusal};
use crate::net::budget::{Charge, Need};
use crate::net::wire::Incoming;
use crate::proxy::forward::read_body;
use crate::util::text::{self, yaml};

/// The largest body that an API server takes.
const MAX_BODY: usize = 3 << 20;
/// The copies of the body's text while it is read, parsed and written again.
const COPIES: usize = 4;
/// The memory of a parsed body for each mark that may begin a value. A map with one key takes most.
const VALUE_COST: usize = 350;
const NEEDS: &str = "an apply by a caller that may not create its object";

/// Gives the body this UID, unless it names one. `charge` grows to pay for the new body.
pub async fn pin(
    request: &mut Request<Incoming>,
    uid: &str,
    charge: &mut Charge,
) -> Result<(), Refusal> {
    if request.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().ends_with(b"cbor")) {
        return Err(Failure::UnsupportedMediaType.because(format!("{NEEDS} must be JSON or YAML")));
    }
    let before = charge.bytes();
    let make_room = |size| match size <= MAX_BODY {
        true => Ok(charge.resize(before + COPIES * size, Need::NewWork)?),
        false => Err(Failure::BodyTooLarge.because(format!("{NEEDS} may be at most 3 MiB"))),
    };
    let body = read_body(request, make_room).await?;
    let marks = body.iter().filter(|byte| b"{[,:-".contains(byte)).count();
    charge.resize(before + COPIES * body.len() + VALUE_COST * marks, Need::NewWork)?;
    let uid = uid.to_owned();
    let pinned = tokio::task::spawn_blocking(move || with_uid(&body, uid)).await;
    let pinned = pinned.ok().flatten().ok_or_else(|| {
        Failure::BadRequest.because(format!("{NEEDS} must be one object in JSON or YAML"))
    })?;
    charge.resize(before + pinned.len(), Need::NewWork)?;
    request.headers_mut().insert(CONTENT_LENGTH, pinned.len().into());
    *request.body_mut() = Incoming::Whole(bytes::Bytes::from(pinned).into());
    Ok(())
}

/// The result is JSON, so that the cluster cannot read it otherwise than the proxy did.
fn with_uid(body: &[u8], uid: String) -> Option<Vec<u8>> {
    let as_yaml = || yaml::first_document(&text::decode(body).ok()?).ok()?;
    let mut object: Value = serde_json::from_slice(body).ok().or_else(as_yaml)?;
    let metadata = object.as_object_mut()?.entry("metadata").or_insert(Value::Null);
    if !(metadata.is_object() || metadata.is_null()) {
        return None;
    }
    if metadata["uid"].as_str().is_none_or(str::is_empty) {
        metadata["uid"] = uid.into();
    }
    serde_json::to_vec(&object).ok()
}
