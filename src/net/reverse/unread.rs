//! Reads from a source of chunks, which both ends of a connection in a tunnel are.

use std::task::{Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::ReadBuf;

/// What a reader had no room for.
#[derive(Default)]
pub struct UnreadChunk(Bytes);

impl UnreadChunk {
    pub fn poll_read<E>(
        &mut self,
        buf: &mut ReadBuf<'_>,
        next_chunk: impl FnOnce() -> Poll<Option<Result<Bytes, E>>>,
    ) -> Poll<Result<(), E>> {
        if self.0.is_empty() {
            // Free the last chunk before its window and its charge are given back.
            self.0 = Bytes::new();
            self.0 = ready!(next_chunk()).transpose()?.unwrap_or_default();
        }
        let count = self.0.len().min(buf.remaining());
        buf.put_slice(&self.0[..count]);
        self.0.advance(count);
        Poll::Ready(Ok(()))
    }
}
