//! What a caller asks a cluster about its own rights.
//!
//! The cluster would answer for the stored credential. So the proxy says no where the caller's grant
//! does, and passes the question on only where the grant says yes.

mod messages;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{Request, Response, StatusCode};

use super::access::{Access, ApiRequest, Question, SelfReview, Target};
use super::forward::InFlight;
use crate::model::{Failure, Refusal, names};
use crate::net::wire::{Incoming, Order};
use messages::{AccessReview, Format, RulesReview};

const MAX_BODY: usize = 64 << 10;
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
    let format = Format::of(request.headers().get(ACCEPT));
    let body_format = Format::of(request.headers().get(CONTENT_TYPE));
    let denial = async |asked: &ApiRequest| {
        Refusal::denial(access.check(open.grant.caller(), &Target::of(&open.cluster), asked).await)
    };
    let answer = async {
        // A grant for everything takes nothing away from the cluster's answer.
        if denial(&Question::everything()).await?.is_none() {
            return Ok(None);
        }
        let body = read(request.body_mut()).await?;
        let answer = match review {
            SelfReview::Rules => RulesReview::incomplete(CANNOT_LIST, format),
            SelfReview::Access => {
                let review: AccessReview = body_format.decode(&body).ok_or_else(unreadable)?;
                let refusal = match review.question().ok_or_else(unreadable)?.request() {
                    Ok(asked) => denial(&asked).await?,
                    Err(refusal) => Some(refusal),
                };
                let Some(refusal) = refusal else {
                    *request.body_mut() = Incoming::Whole(body.into());
                    return Ok(None);
                };
                review.denied(refusal.message_for_caller(), format)
            }
        };
        open.count_request_bytes(body.len());
        Ok(Some(created(answer, format, open)))
    };
    tokio::select! {
        answer = answer => answer,
        () = open.interrupt.given(Order::Finish) => Err(open.why_ended()),
    }
}

async fn read(body: &mut Incoming) -> Result<Bytes, Refusal> {
    let mut whole = Vec::new();
    while let Some(chunk) = body.chunk().await {
        let chunk = chunk.map_err(|_| Failure::BadRequest.because("the review was cut off"))?;
        if whole.len() + chunk.len() > MAX_BODY {
            return Err(Failure::BodyTooLarge.because("a self review may be at most 64 KiB"));
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

fn unreadable() -> Refusal {
    Failure::BadRequest.because(
        "a SelfSubjectAccessReview must be JSON or protobuf, with either resourceAttributes or \
         nonResourceAttributes in its spec",
    )
}

fn created(body: Vec<u8>, format: Format, open: &InFlight) -> Response<Bytes> {
    let length = body.len();
    let mut reply = Response::new(body.into());
    *reply.status_mut() = StatusCode::CREATED;
    reply.headers_mut().extend([
        (CONTENT_TYPE, format.content_type()),
        (CONTENT_LENGTH, length.into()),
        (names::CLUSTER_HEADER, open.cluster.header.clone()),
    ]);
    reply
}
