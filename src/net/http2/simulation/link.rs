//! The far end of an in-memory socket whose near end `h2` holds.

use std::pin::Pin;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWrite, DuplexStream, duplex};

use super::context;

pub struct Link(DuplexStream);

impl Link {
    pub fn new() -> (Self, DuplexStream) {
        let (far, near) = duplex(usize::MAX);
        (Self(far), near)
    }

    /// Does nothing once `h2` has closed its end.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = Pin::new(&mut self.0).poll_write(&mut context(), bytes);
    }

    /// Takes up to `most` of the bytes that `h2` has written.
    pub fn read(&mut self, most: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = (&mut self.0).take(most as u64).read_to_end(&mut bytes).now_or_never();
        bytes
    }
}
