//! Refusing a request that is too large, over its connection's budget, or in a loop.

use http::Request;

use super::Service;
use crate::model::{Failure, Refusal};
use crate::net::budget::{Budget, Need, costs};
use crate::net::listener::UnderReview;
use crate::net::wire::{Incoming, headers_size};
use crate::proxy::access::Caller;
use crate::proxy::exchange::Exchange;
use crate::proxy::forward::Upload;

/// The memory of a request beyond its headers and body, until it has its reply.
const REQUEST_COST: usize = 6 << 10;

/// A request on a connection where nobody has authenticated yet. That connection reads nothing more
/// while this exists.
pub struct AnonymousRequest {
    _review: UnderReview,
    /// What the body will take once it is read. It has not been charged for.
    body_size: usize,
}

impl Service {
    /// Checks the request's size, charges it to its connection, and refuses a loop. Returns `Some`
    /// if no caller has authenticated on the connection yet.
    pub(super) fn accept(
        &self,
        exchange: &mut Exchange,
        request: &Request<Incoming>,
    ) -> Result<Option<AnonymousRequest>, Refusal> {
        let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        let size = target + headers_size(request.headers());
        if size > self.max_header_size {
            return Err(Failure::HeadersTooLarge.because(format!(
                "the request's path and headers are {size} bytes, over limits.maxHeaderSize of {}",
                self.max_header_size
            )));
        }
        // The head's text is held twice: as it was read, and as it was decoded.
        let head_size = REQUEST_COST + 2 * size + costs::HEADER_FIELD * request.headers().len();
        let body_size = Upload::size_of(request.body(), request.headers());
        let review = exchange.peer.account.begin_review();
        let charged = if review.is_some() { head_size } else { head_size + body_size };
        exchange.charge.resize(charged, Need::NewWork)?;
        self.pipeline.registry.shared.via.check(request.headers())?;
        Ok(review.map(|review| AnonymousRequest { _review: review, body_size }))
    }
}

impl AnonymousRequest {
    /// Moves the connection and this request to the account of the caller that has just
    /// authenticated, and lets reading go on.
    pub fn adopt(
        self,
        exchange: &mut Exchange,
        caller: &Caller,
        budget: &Budget,
    ) -> Result<(), Refusal> {
        let Exchange { peer, charge, .. } = exchange;
        peer.account.adopt(*caller.user_key(), budget)?;
        Ok(charge.move_to(peer.account.payer(), charge.bytes() + self.body_size)?)
    }
}
