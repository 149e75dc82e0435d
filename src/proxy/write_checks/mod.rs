//! The API server's second checks that depend on more than a write's path: whether it would create
//! its object, and whether a deletion is an unsafe one. They are made only where the cluster sees
//! the stored credential.

mod creation;
mod deletion;
mod pinning;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{Request, Response};

use super::access::{Access, ApiRequest, GrantTarget};
use super::forward::{Forwarder, Guard};
use crate::model::Refusal;
use crate::net::budget::Charge;
use crate::net::wire::Incoming;

#[derive(Clone, Copy)]
pub enum WriteCheck {
    Creation,
    Deletion,
}

/// The write that is checked, and what the check needs.
pub struct Write<'a> {
    pub access: &'a Access,
    pub forwarder: &'a Forwarder,
    pub guard: &'a Guard,
    pub request: &'a mut Request<Incoming>,
    pub target: &'a PathAndQuery,
    /// The memory of a body that the check has written anew, which must last until it is sent.
    pub body_charge: &'a mut Option<Charge>,
}

impl WriteCheck {
    pub fn of(api: &ApiRequest, request: &Request<Incoming>) -> Option<Self> {
        if creation::may_create(api, request.headers()) {
            return Some(Self::Creation);
        }
        deletion::takes_options(api).then_some(Self::Deletion)
    }

    /// The reply that stands in for the write's, or `None` if the write may be forwarded.
    pub async fn run(self, write: Write<'_>) -> Result<Option<Response<Bytes>>, Refusal> {
        match self {
            Self::Creation => creation::check(write).await,
            Self::Deletion => deletion::check(write).await.map(|()| None),
        }
    }
}

/// Fails unless the request's caller may also make `other`.
async fn require(access: &Access, guard: &Guard, other: &ApiRequest) -> Result<(), Refusal> {
    let open = guard.open();
    access.check(open.grant.caller(), &GrantTarget::of(&open.cluster), other).await
}
