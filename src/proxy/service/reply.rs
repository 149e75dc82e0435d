//! Replies: a cluster's, relayed, or the proxy's own as a Kubernetes `Status`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderValue, Response, StatusCode};
use hyper::body::{Body, Frame};
use tokio::time::{Sleep, sleep};

use crate::cluster::registry::ClusterView;
use crate::model::{Failure, Refusal, names};
use crate::net::listener::InterruptibleBody;
use crate::net::wire::{Broken, Interrupt, Order, own_reply};
use crate::proxy::fleet::Produced;
use crate::proxy::forward::Relay;

pub enum Reply {
    Own { body: Option<Bytes>, stall_timeout: Duration, stall: Option<Pin<Box<Sleep>>> },
    Relayed(Relay),
    Fleet(Produced),
}

pub fn refusal(
    refusal: &Refusal,
    resumes_a_watch: bool,
    cluster: Option<&ClusterView>,
) -> Response<Bytes> {
    let failure = refusal.failure;
    // An informer resumes its watch after a 429, but lists everything again after a 503, so a watch
    // gets 429 in an outage. Only a 429 gets Retry-After, since client-go would otherwise try ten
    // more times before it reported the fault.
    let status = |code| (code, format!("{}\n", refusal.to_status(code)));
    let (code, body) = match failure {
        _ if resumes_a_watch && failure.is_outage() => status(StatusCode::TOO_MANY_REQUESTS),
        // An API server reports an expired version as an ERROR event in a 200 reply, and kube-rs
        // lists again only after such an event.
        Failure::ForeignVersion if resumes_a_watch => (StatusCode::OK, refusal.to_event()),
        _ => status(failure.code()),
    };
    let mut reply = own_reply(refusal, code, body.into());
    let headers = reply.headers_mut();
    headers.extend(cluster.map(|cluster| (names::CLUSTER_HEADER, cluster.header.clone())));
    if code == StatusCode::TOO_MANY_REQUESTS {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    if matches!(failure, Failure::MissingClusterPrefix | Failure::Forbidden | Failure::Locked) {
        // Flux asks the host's `/livez/ping` for this header, and throttles itself if it is missing.
        headers.insert("x-kubernetes-pf-flowschema-uid", HeaderValue::from_static("fleetgate"));
    }
    reply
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
            Self::Relayed(relay) => relay.open().map(|open| &open.interrupt),
            Self::Fleet(body) => Some(&body.interrupt),
        }
    }

    fn head_size(&self) -> Option<usize> {
        match self {
            Self::Relayed(relay) => relay.head_size(),
            _ => None,
        }
    }

    fn poll_given_up(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Self::Own { stall_timeout, stall, .. } = self {
            return stall.get_or_insert_with(|| Box::pin(sleep(*stall_timeout))).as_mut().poll(cx);
        }
        self.interrupt().map_or(Poll::Pending, |interrupt| interrupt.poll(Order::Abort, cx))
    }
}
