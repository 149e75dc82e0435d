//! A reply that a task of the proxy's own writes, no faster than the caller reads.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::net::wire::{Broken, Interrupt, Order};

const CHUNK: usize = 32 << 10;

/// The reading end. Dropping it cancels the task.
pub struct Produced {
    /// The reply's chunks. `None` is the clean end, and without it the reply was cut off.
    chunks: mpsc::Receiver<Option<Bytes>>,
    pub interrupt: Arc<Interrupt>,
    _task: AbortOnDropHandle<Result<(), Broken>>,
}

pub struct ReplyWriter {
    pending: Vec<u8>,
    chunks: mpsc::Sender<Option<Bytes>>,
    interrupt: Arc<Interrupt>,
    stall_timeout: Duration,
}

impl Produced {
    pub(super) fn reply<F>(
        content_type: &'static str,
        stall_timeout: Duration,
        write: impl FnOnce(ReplyWriter) -> F,
    ) -> Response<Self>
    where
        F: Future<Output = Result<(), Broken>> + Send + 'static,
    {
        let (sender, chunks) = mpsc::channel(1);
        let interrupt = Arc::<Interrupt>::default();
        let output = ReplyWriter {
            pending: Vec::new(),
            chunks: sender,
            interrupt: interrupt.clone(),
            stall_timeout,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(write(output)));
        let mut reply = Response::new(Self { chunks, interrupt, _task: task });
        let headers = reply.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        reply
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        Poll::Ready(ready!(self.chunks.poll_recv(cx)).ok_or(Broken).transpose())
    }
}

impl ReplyWriter {
    pub fn text(&mut self, text: &str) {
        self.pending.extend_from_slice(text.as_bytes());
    }

    pub async fn json(&mut self, value: &impl Serialize) -> Result<(), Broken> {
        serde_json::to_writer(&mut self.pending, value).map_err(|_| Broken)?;
        self.flush_if_full().await
    }

    pub async fn flush_if_full(&mut self) -> Result<(), Broken> {
        if self.pending.len() >= CHUNK { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<(), Broken> {
        let pending = std::mem::take(&mut self.pending);
        self.send(pending.into()).await
    }

    /// Sends `bytes` in pieces, so that a slow reader can be told from one that has stopped.
    pub async fn send(&self, mut bytes: Bytes) -> Result<(), Broken> {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(2 * CHUNK));
            self.unless_stalled(self.chunks.send(Some(chunk))).await?.map_err(|_| Broken)?;
        }
        Ok(())
    }

    /// Ends the reply. It returns only once the caller has taken it all, so that the task's memory
    /// stays charged.
    pub async fn finish(mut self, text: &str) -> Result<(), Broken> {
        self.text(text);
        self.flush().await?;
        self.unless_stalled(self.chunks.send(None)).await?.map_err(|_| Broken)?;
        self.unless_stalled(self.chunks.closed()).await
    }

    async fn unless_stalled<T>(&self, wait: impl Future<Output = T>) -> Result<T, Broken> {
        timeout(self.stall_timeout, wait).await.map_err(|_| {
            self.interrupt.give(Order::Abort);
            Broken
        })
    }
}
