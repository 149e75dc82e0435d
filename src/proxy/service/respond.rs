//! The layer that begins a request's record, and turns any refusal into a Kubernetes `Status`.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Method, Response};
use tower::Service;

use super::reply::{self, Reply};
use super::{Recorded, Refused};
use crate::net::listener::Inbound;
use crate::proxy::pipeline::Pipeline;

#[derive(Clone)]
pub struct Respond<S> {
    inner: S,
    pipeline: Arc<Pipeline>,
    stall_timeout: Duration,
}

pub struct ResponseFuture<F> {
    inner: F,
    is_head: bool,
    stall_timeout: Duration,
}

impl<S> Respond<S> {
    pub fn new(inner: S, pipeline: Arc<Pipeline>, stall_timeout: Duration) -> Self {
        Self { inner, pipeline, stall_timeout }
    }
}

impl<S> Service<Inbound> for Respond<S>
where
    S: Service<Recorded, Response = Response<Reply>, Error = Box<Refused>, Future: Unpin>,
{
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = ResponseFuture<S::Future>;

    /// Always ready, as the listener requires: a limit is answered with a refusal, not waited for.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, Inbound { request, peer }: Inbound) -> Self::Future {
        let is_head = request.method() == Method::HEAD;
        let record = self.pipeline.begin(&peer, request.headers());
        let inner = self.inner.call(Recorded { request, peer, record });
        ResponseFuture { inner, is_head, stall_timeout: self.stall_timeout }
    }
}

impl<F> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<Reply>, Box<Refused>>> + Unpin,
{
    type Output = Result<Response<Reply>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let refused = match ready!(Pin::new(&mut self.inner).poll(cx)) {
            Ok(reply) => return Poll::Ready(Ok(reply)),
            Err(refused) => refused,
        };
        let Refused { refusal, mut record, is_resumed_watch } = *refused;
        let status = reply::refusal(&refusal, is_resumed_watch, record.cluster());
        record.note(|entry| entry.set_response_bytes(status.body().len() as u64));
        record.refused(refusal.failure, status.status());
        Poll::Ready(Ok(status.map(|body| {
            let body = if self.is_head { None } else { Some(body) };
            Reply::own(body, self.stall_timeout)
        })))
    }
}
