//! Replies: a cluster's, relayed, or the proxy's own as a Kubernetes `Status`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, WARNING, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use hyper::body::{Body, Frame};
use tokio::time::{Sleep, sleep};

use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal, names};
use crate::net::listener::InterruptibleBody;
use crate::net::wire::{Broken, Interrupt, Order};
use crate::proxy::fleet::Produced;
use crate::proxy::forward::Relay;

pub enum Reply {
    Own { body: Option<Bytes>, stall_timeout: Duration, stall: Option<Pin<Box<Sleep>>> },
    Relayed(Relay),
    Fleet(Produced),
}

pub fn refusal(
    refusal: &Refusal,
    is_resumed_watch: bool,
    cluster: Option<&Cluster>,
) -> Response<Bytes> {
    let failure = refusal.failure;
    // An informer keeps its place after a 429, and lists everything again after a 503. Nothing
    // else gets Retry-After: client-go would try ten more times before it reported the fault.
    let code = match is_resumed_watch && failure.is_outage() {
        true => StatusCode::TOO_MANY_REQUESTS,
        false => failure.code(),
    };
    let body = Bytes::from(format!("{}\n", refusal.to_status(code)));

    let mut reply = Response::new(body.clone());
    *reply.status_mut() = code;
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONTENT_LENGTH, body.len().into());
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(names::ERROR_HEADER, HeaderValue::from_static(failure.reason()));
    // kubectl and Helm drop the body during discovery, but always print a warning.
    headers.extend(warning(&refusal.message_for_caller()).map(|warning| (WARNING, warning)));
    headers.extend(cluster.map(|cluster| (names::CLUSTER_HEADER, cluster.header.clone())));
    if code == StatusCode::TOO_MANY_REQUESTS {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    if failure == Failure::MissingClusterPrefix {
        // Flux asks the host's root for this header, and throttles itself if it is missing.
        headers.insert("x-kubernetes-pf-flowschema-uid", HeaderValue::from_static("fleetgate"));
    }
    reply
}

fn warning(message: &str) -> Option<HeaderValue> {
    let plain = |c: char| if c.is_ascii() && !c.is_ascii_control() { c } else { '?' };
    let text: String = message.chars().take(2048).map(plain).collect();
    let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("299 - \"{quoted}\"").try_into().ok()
}

impl Reply {
    pub fn own(body: Option<Bytes>, stall_timeout: Duration) -> Self {
        Self::Own { body, stall_timeout, stall: None }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match self.get_mut() {
            Self::Own { body, .. } => Poll::Ready(body.take().map(Ok)),
            Self::Relayed(relay) => relay.poll_chunk(cx),
            Self::Fleet(body) => body.poll_chunk(cx),
        }
        .map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own { body, .. } => body.is_none(),
            Self::Relayed(relay) => relay.is_end(),
            Self::Fleet(_) => false,
        }
    }
}

impl InterruptibleBody for Reply {
    fn interrupt(&self) -> Option<&Arc<Interrupt>> {
        match self {
            Self::Own { .. } => None,
            Self::Relayed(relay) => relay.interrupt(),
            Self::Fleet(body) => Some(&body.interrupt),
        }
    }

    fn poll_given_up(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Self::Own { stall_timeout, stall, .. } = self {
            return stall.get_or_insert_with(|| Box::pin(sleep(*stall_timeout))).as_mut().poll(cx);
        }
        self.interrupt().map_or(Poll::Pending, |interrupt| interrupt.poll(Order::Abort, cx))
    }
}
