//! One connection inside a tunnel, at the end that asked for it.

use std::any::Any;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;

use super::unread::UnreadChunk;
use crate::net::http2::{Receiver, Sender, SessionHandle};
use crate::net::request::SendError;

pub struct TunnelStream {
    /// Cancelled when the tunnel is about to end, and when this is dropped.
    pub draining: CancellationToken,
    pub tunnel: SessionHandle,
    input: Receiver,
    output: Sender,
    unread: UnreadChunk,
    kept: Vec<Box<dyn Any + Send>>,
}

impl TunnelStream {
    pub(super) fn new(
        tunnel: SessionHandle,
        (input, output): (Receiver, Sender),
        draining: CancellationToken,
    ) -> Self {
        Self { draining, tunnel, input, output, unread: UnreadChunk::default(), kept: Vec::new() }
    }

    /// Keeps `guard` for as long as the stream is open, whoever comes to own it.
    pub fn keeping(mut self, guard: impl Any + Send) -> Self {
        self.kept.push(Box::new(guard));
        self
    }

    fn broken(&mut self, cx: &Context<'_>) -> io::Error {
        let mut message = "its stream in the agent's tunnel was cut off".to_owned();
        if let Poll::Ready(Err(SendError::Lost(why) | SendError::Malformed(why))) =
            self.input.poll_head(cx)
        {
            message += &format!(" ({why})");
        }
        io::Error::new(io::ErrorKind::ConnectionReset, message)
    }
}

impl Drop for TunnelStream {
    fn drop(&mut self) {
        self.draining.cancel();
    }
}

impl AsyncRead for TunnelStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { unread, input, .. } = &mut *self;
        unread.poll_read(buf, || input.poll_chunk(cx)).map_err(|_| self.broken(cx))
    }
}

impl AsyncWrite for TunnelStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut rest = buf;
        let outcome = self.output.poll_send(&mut rest, false, cx);
        if rest.len() == buf.len() {
            ready!(outcome).map_err(|_| self.broken(cx))?;
        }
        Poll::Ready(Ok(buf.len() - rest.len()))
    }

    /// The tunnel's own task writes whatever has been queued.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.output.poll_send(&mut Bytes::new(), true, cx).map_err(|_| self.broken(cx))
    }
}
