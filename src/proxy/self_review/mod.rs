//! What a caller asks a cluster about its own rights.
//!
//! The cluster would answer for the stored credential. So the proxy says no where the caller's grant
//! or a lock does, and passes the question on only where both say yes.

mod messages;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderValue, Request, Response, StatusCode};

use super::access::{Access, ApiRequest, Question, SelfReview};
use super::forward::read_small_body;
use super::in_flight::InFlight;
use super::locked;
use crate::model::{Encoding, Failure, Refusal};
use crate::net::wire::Incoming;
use messages::{AccessReview, RulesReview};

const CANNOT_LIST: &str = "fleetgate cannot list a caller's grants, so no rule is shown; ask about \
                           one request with `kubectl auth can-i VERB RESOURCE`";

/// The proxy's own answer, or `None` if the cluster's will be true. The body of `request` can still
/// be forwarded then.
pub async fn answer(
    access: &Access,
    review: SelfReview,
    open: &InFlight,
    request: &mut Request<Incoming>,
) -> Result<Option<Response<Bytes>>, Refusal> {
    let encoding = match Encoding::of(request.headers().get(ACCEPT)) {
        Some(Encoding::Protobuf) => Encoding::Protobuf,
        _ => Encoding::Json,
    };
    // A grant for everything, with no lock, takes nothing away from the cluster's answer.
    if denial(access, open, &Question::everything()).await?.is_none() {
        return Ok(None);
    }
    let sent_in = Encoding::of(request.headers().get(CONTENT_TYPE));
    let sent_in = sent_in.filter(|it| *it != Encoding::Cbor).ok_or_else(unsupported)?;
    let body = read_small_body(request, "a self review").await?;
    let answer = match review {
        SelfReview::Rules => RulesReview::incomplete(CANNOT_LIST, encoding),
        SelfReview::Access => {
            let review: AccessReview = sent_in.decode(&body).ok_or_else(unreadable)?;
            let refusal = match review.question().ok_or_else(unreadable)?.request() {
                Ok(asked) => denial(access, open, &asked).await?,
                Err(refusal) => Some(refusal),
            };
            let Some(refusal) = refusal else {
                return Ok(None);
            };
            review.denied(refusal.message_for_caller(), encoding)
        }
    };
    open.count_request_bytes(body.len());
    let mut reply = Response::new(answer.into());
    *reply.status_mut() = StatusCode::CREATED;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(encoding.media_type()));
    Ok(Some(reply))
}

async fn denial(
    access: &Access,
    open: &InFlight,
    asked: &ApiRequest,
) -> Result<Option<Refusal>, Refusal> {
    match open.denial(access, asked).await? {
        None => locked::denial(&open.cluster.locks(), &open.cluster.id, open.grant.caller(), asked),
        refusal => Ok(refusal),
    }
}

/// client-go falls back from CBOR to JSON on this code, and on no other.
fn unsupported() -> Refusal {
    Failure::UnsupportedMediaType.because("a self review must be JSON, YAML or protobuf")
}

fn unreadable() -> Refusal {
    Failure::BadRequest.because(
        "a SelfSubjectAccessReview must be JSON or protobuf, with either resourceAttributes or \
         nonResourceAttributes in its spec",
    )
}
