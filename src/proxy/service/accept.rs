//! The layer that refuses a request that is too large, over its connection's budget, or in a loop.
//!
//! It acts in `call`, because many more requests may be read before a future is first polled.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, Either};
use http::Request;
use tower::Service;

use super::{Recorded, Refused};
use crate::model::{Failure, Refusal};
use crate::net::budget::{Budget, Charge, Need};
use crate::net::listener::{Peer, UnderReview};
use crate::net::wire::{Incoming, headers_size};
use crate::proxy::access::Caller;
use crate::proxy::forward::Upload;
use crate::proxy::pipeline::Pipeline;

/// The memory of a request beyond its headers and body, until it has its reply.
const REQUEST_COST: usize = 6 << 10;
/// The memory of a header in a map, beyond its text.
const FIELD_COST: usize = 64;

#[derive(Clone)]
pub struct Accept<S> {
    inner: S,
    pipeline: Arc<Pipeline>,
    max_header_size: usize,
}

/// The memory that an accepted request holds on its connection's account.
pub struct Reservation {
    charge: Charge,
    /// What the body will take. An anonymous connection reads no body, so it is not charged yet.
    body_size: usize,
    /// Set on an anonymous connection, which reads nothing more while this exists.
    review: Option<UnderReview>,
}

impl<S> Accept<S> {
    pub fn new(inner: S, pipeline: Arc<Pipeline>, max_header_size: usize) -> Self {
        Self { inner, pipeline, max_header_size }
    }

    fn accept(&self, request: &Request<Incoming>, peer: &Peer) -> Result<Reservation, Refusal> {
        let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        let size = target + headers_size(request.headers());
        if size > self.max_header_size {
            return Err(Failure::HeadersTooLarge.because(format!(
                "the request's path and headers are {size} bytes, over limits.maxHeaderSize of {}",
                self.max_header_size
            )));
        }
        // The head's text is held twice: as it was read, and as it was decoded.
        let head_size = REQUEST_COST + 2 * size + FIELD_COST * request.headers().len();
        let body_size = Upload::size_of(request.body(), request.headers());
        let review = peer.account.begin_review();
        let charged = if review.is_some() { head_size } else { head_size + body_size };
        let charge = peer.account.payer().charge(charged, Need::NewWork)?;
        self.pipeline.registry.shared.via.check(request.headers())?;
        Ok(Reservation { charge, body_size, review })
    }
}

impl<S> Service<Recorded> for Accept<S>
where
    S: Service<(Recorded, Reservation), Response: 'static, Error = Box<Refused>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, recorded: Recorded) -> Self::Future {
        match self.accept(&recorded.request, &recorded.peer) {
            Ok(reservation) => Either::Left(self.inner.call((recorded, reservation))),
            Err(refusal) => {
                let refused = Refused::new(&self.pipeline, refusal, recorded.record, false);
                // Boxed, since a ready future would keep room for a reply in every open stream.
                Either::Right(Box::pin(async { Err(refused) }))
            }
        }
    }
}

impl Reservation {
    /// Moves an anonymous connection and this request to the account of the caller that has just
    /// authenticated, and lets reading go on. Returns the charge for the head and the body.
    pub fn adopt(self, peer: &Peer, caller: &Caller, budget: &Budget) -> Result<Charge, Refusal> {
        if self.review.is_none() {
            return Ok(self.charge);
        }
        peer.account.adopt(*caller.account(), budget)?;
        Ok(peer.account.payer().charge(self.charge.bytes() + self.body_size, Need::NewWork)?)
    }
}
