//! A TCP socket tuned for TLS.

use std::any::Any;
use std::cell::Cell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::net::budget::Descriptor;

/// The read-ahead for a reader that may pause, and so leave the buffer full.
const READ_AHEAD: usize = 32 << 10;
const EAGER_READ_AHEAD: usize = 128 << 10;

thread_local! {
    /// One empty buffer of each size. The allocator would otherwise set up and tear down a page for
    /// every read.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static EAGER_SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A socket, or a connection that runs inside another.
pub trait Io: Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A socket that reads ahead for rustls, which takes only 4 KiB at a time. The buffer exists only
/// while it holds something, so an idle connection costs nothing.
pub struct Socket {
    stream: TcpStream,
    ahead: Vec<u8>,
    taken: usize,
    is_eager: bool,
    _descriptor: Option<Descriptor>,
}

impl Socket {
    /// After `quiet`, the kernel probes the peer every `interval`, and gives up after three. That
    /// is all that finds a dead HTTP/1.1 connection or tunnel, since they have no PING.
    pub fn new(stream: TcpStream, quiet: Duration, interval: Duration) -> io::Result<Self> {
        let [quiet, interval] = [quiet, interval]
            .map(|span| span.clamp(Duration::from_secs(1), Duration::from_hours(2)));
        let keepalive =
            TcpKeepalive::new().with_time(quiet).with_interval(interval).with_retries(3);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, ahead: Vec::new(), taken: 0, is_eager: false, _descriptor: None })
    }

    /// Keeps `descriptor` for as long as the socket is open, whoever comes to own it.
    pub fn counted_by(self, descriptor: Descriptor) -> Self {
        Self { _descriptor: Some(descriptor), ..self }
    }

    /// Reads more at a time, for a reader that never pauses.
    pub fn read_eagerly(&mut self) {
        self.is_eager = true;
    }

    /// Has the kernel close the connection once the peer has accepted nothing for this long. With
    /// `None`, a peer that is alive may pause for ever.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn give_up_after(&self, stall: Option<Duration>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        SockRef::from(&self.stream)
            .set_tcp_user_timeout(stall.map(|stall| stall.min(Duration::from_hours(24))))?;
        Ok(())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let (spare, size) =
            if this.is_eager { (&EAGER_SPARE, EAGER_READ_AHEAD) } else { (&SPARE, READ_AHEAD) };
        if this.ahead.is_empty() {
            ready!(this.stream.poll_read_ready(cx))?;
            let mut ahead = spare.take();
            ahead.clear();
            ahead.reserve_exact(size);
            ready!(tokio_util::io::poll_read_buf(Pin::new(&mut this.stream), cx, &mut ahead))?;
            this.ahead = ahead;
            this.taken = 0;
        }
        let unread = &this.ahead[this.taken..];
        let count = unread.len().min(buf.remaining());
        buf.put_slice(&unread[..count]);
        this.taken += count;
        if this.taken == this.ahead.len() {
            spare.set(std::mem::take(&mut this.ahead));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
