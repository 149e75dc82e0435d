//! Recognising a request that has come back to the proxy.

use http::header::VIA;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use crate::model::names::ERROR_HEADER;
use crate::model::{Failure, Refusal};
use crate::util::digest::{Digest, hex};

/// This installation's entry in `Via`. Replicas share it, and one fleetgate may still call another.
#[derive(Clone)]
pub struct Via(HeaderValue);

impl Via {
    pub const REMEDY: &str = "its kubeconfig points at fleetgate itself; point it at the cluster, \
                              or annotate the cluster's object fleetgate.dev/ignore";

    pub fn new(installation: &Digest) -> Self {
        let entry = format!("2 fleetgate-{}", hex(&installation[..6]));
        Self(entry.try_into().unwrap_or(HeaderValue::from_static("2 fleetgate")))
    }

    pub fn header(&self) -> (HeaderName, HeaderValue) {
        (VIA, self.0.clone())
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let mut entries =
            super::values_of(headers, VIA).flat_map(|v| v.as_bytes().split(|b| *b == b','));
        match entries.any(|entry| entry.trim_ascii() == self.0.as_bytes()) {
            true => Err(Failure::Loop.because("this request has been through this proxy already")),
            false => Ok(()),
        }
    }

    /// Whether this is the refusal that [`Self::check`] gives.
    pub fn came_back<B>(reply: &Response<B>) -> bool {
        reply.status() == StatusCode::BAD_GATEWAY
            && reply.headers().get(ERROR_HEADER).is_some_and(|why| why == Failure::Loop.reason())
    }
}
