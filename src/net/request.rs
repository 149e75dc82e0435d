//! The head of a request that the proxy sends, and why it may get no reply.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::model::Stage;
use crate::net::budget::OverBudget;
use crate::net::tls::Rejection;

/// A request's head. It borrows its parts, since the request is kept in case it must be sent again.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub method: &'a Method,
    /// The path and query, which go after `base_path`.
    pub target: &'a str,
    pub base_path: &'a str,
    pub headers: &'a HeaderMap,
    pub forwarded_for: &'a [HeaderField],
    pub impersonation: &'a [HeaderField],
    /// The credential's headers and `Via`.
    pub credential: &'a [HeaderField],
    pub has_body: bool,
    /// Whether a watch begins with an event for each object.
    pub lists_first: bool,
}

pub type HeaderField = (HeaderName, HeaderValue);

/// Why a dial failed. The stage is `Resolve` if the name leads only to addresses that a Secret may
/// not name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DialError {
    pub stage: Stage,
    pub message: Arc<str>,
    /// Set if the server's certificate was refused.
    pub rejection: Option<Box<Rejection>>,
}

/// Why a request got no reply, and whether the cluster may have acted on it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    Dial(#[from] DialError),
    /// The request was never sent, because the budget has no room.
    #[error(transparent)]
    OverBudget(#[from] OverBudget),
    /// The request was never sent, was refused, or is above a GOAWAY's last stream. It is safe to
    /// send again.
    #[error("the cluster did not take the request: {0}")]
    Unprocessed(String),
    /// The request was never sent, and another attempt would fail too.
    #[error("the request was not sent: {0}")]
    Unsendable(&'static str),
    /// The request may or may not have been carried out.
    #[error("the connection failed before the cluster answered: {0}")]
    Lost(String),
    #[error("the cluster's reply cannot be used: {0}")]
    Malformed(String),
}

impl SendError {
    pub fn may_have_been_applied(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Malformed(_))
    }
}

impl<'a> Head<'a> {
    /// A request with no body, and with no headers but these.
    pub fn new(method: &'a Method, target: &'a str, headers: &'a HeaderMap) -> Self {
        let (forwarded_for, impersonation, credential) = Default::default();
        Self {
            method,
            target,
            base_path: "",
            headers,
            forwarded_for,
            impersonation,
            credential,
            has_body: false,
            lists_first: false,
        }
    }

    pub fn for_each_field(&self, mut visit: impl FnMut(&HeaderName, &HeaderValue)) {
        for (name, value) in self.headers {
            visit(name, value);
        }
        for fields in [self.forwarded_for, self.impersonation, self.credential] {
            fields.iter().for_each(|(name, value)| visit(name, value));
        }
    }
}
