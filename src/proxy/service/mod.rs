//! The tower service behind the proxy listener.
//!
//! The layers do their work in `call` or in named futures, so the router's future is the only one
//! that is allocated.

mod accept;
mod host;
mod reply;
mod respond;
mod route;
mod router;
mod trace;

use std::sync::Arc;

use http::Request;
use tower::ServiceBuilder;

#[cfg(any(test, feature = "fuzzing"))]
pub use route::{ClusterName, Route};

use super::fleet::FleetApi;
use super::pipeline::{Pipeline, Record};
use crate::config::Config;
use crate::model::Refusal;
use crate::net::listener::{Handler, Peer};
use crate::net::management::Management;
use crate::net::wire::Incoming;
use accept::Accept;
use respond::Respond;
use router::Router;
use trace::Trace;

/// A request on its way in, below the layer that has begun its record.
pub struct Recorded {
    request: Request<Incoming>,
    peer: Arc<Peer>,
    record: Record,
}

/// A request on its way out, for which the proxy itself must write the reply.
pub struct Refused {
    refusal: Refusal,
    record: Record,
    /// The request is a watch whose caller has a place to keep, which a streaming list has not.
    is_resumed_watch: bool,
}

/// A request meets the layers in this order.
pub fn new(
    config: &Config,
    pipeline: &Arc<Pipeline>,
    management: Option<Management>,
) -> impl Handler + use<> {
    let fleet = FleetApi::new(config, pipeline.clone(), management);
    ServiceBuilder::new()
        .layer_fn(Trace::new)
        .layer_fn(|inner| Respond::new(inner, pipeline.clone(), config.timeouts.stall.get()))
        .layer_fn(|inner| Accept::new(inner, pipeline.clone(), config.limits.max_header_size.get()))
        .service(Router::new(pipeline.clone(), fleet, config.host_domain()))
}

impl Refused {
    /// Counts the refusal. Boxed, so that it does not add to the size of every request's result.
    fn new(
        pipeline: &Pipeline,
        refusal: Refusal,
        record: Record,
        is_resumed_watch: bool,
    ) -> Box<Self> {
        pipeline.count_refused_request(&refusal, &record);
        Box::new(Self { refusal, record, is_resumed_watch })
    }
}
