//! The layer that gives each request a span at the debug level.

use std::task::{Context, Poll};

use tower::Service;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Level, Span, debug_span, field};

use crate::model::ClusterId;
use crate::net::listener::Inbound;

#[derive(Clone)]
pub struct Trace<S> {
    inner: S,
}

impl<S> Trace<S> {
    pub fn new(inner: S) -> Self {
        Self { inner }
    }
}

impl<S: Service<Inbound>> Service<Inbound> for Trace<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = Instrumented<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, inbound: Inbound) -> Self::Future {
        // The span has no path, since a query or a proxied URL may hold a secret.
        let span =
            debug_span!("request", method = %inbound.request.method(), cluster = field::Empty);
        span.in_scope(|| self.inner.call(inbound)).instrument(span)
    }
}

/// Names the cluster in the current request's span.
pub fn record_cluster(id: &ClusterId) {
    if tracing::enabled!(Level::DEBUG) {
        Span::current().record("cluster", field::display(id));
    }
}
