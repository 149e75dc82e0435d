//! The proxy listener: TCP, TLS, and HTTP/2 or 1.1, in front of a [`Handler`].

mod account;
mod activity;
mod anonymous;
mod batch;
mod frames;
mod http1;
mod http2;
mod meter;
mod outbox;
mod stream;
mod unreadable;
mod workers;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, Request, Response};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug, debug_span, warn};

pub use account::{ConnectionAccount, UnderReview};
pub use anonymous::AnonymousPlaces;
pub use http2::STREAM_WINDOW as BODY_WINDOW;
#[cfg(test)]
pub use outbox::Piece;
pub use workers::{DATA_THREAD, Workers};

use crate::config::{Limits, Timeouts};
use crate::metrics::Gauge;
use crate::net::budget::Budget;
use crate::net::tls::ALPN_H2;
use crate::net::wire::{Broken, Incoming, Interrupt, Socket};

const BACKLOG: u32 = 4096;
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Headers up to this many times the limit are read, so that the refusal can explain itself.
const HEADER_SLACK: usize = 4;
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The other end of a connection.
pub struct Peer {
    pub address: SocketAddr,
    /// The address as an `X-Forwarded-For` header.
    pub forwarded_for: Option<(HeaderName, HeaderValue)>,
    /// The client's certificate chain. The peer holds the first one's key, but the issuer is not
    /// verified yet.
    pub certificates: Option<Arc<[CertificateDer<'static>]>>,
    pub account: Arc<ConnectionAccount>,
}

pub trait InterruptibleBody:
    hyper::body::Body<Data = Bytes, Error = Broken> + Send + Unpin + 'static
{
    /// The interrupt that ends this reply, which the listener heeds even while the caller is not
    /// reading.
    fn interrupt(&self) -> Option<&Arc<Interrupt>>;

    /// About the size of the reply's headers, if they have been measured already.
    fn head_size(&self) -> Option<usize> {
        None
    }

    /// Polled while the caller's window or the connection's outbox is full. Resolves when the reply
    /// should be abandoned.
    fn poll_given_up(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// Answers the requests of one connection.
pub trait Handler: Send + Sync + 'static {
    type Body: InterruptibleBody;

    /// This must charge for the request, or refuse it, before it returns, since many more may be
    /// read before the future is first polled.
    fn call(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Response<Self::Body>>;
}

pub struct Listener<H> {
    pub handler_for: Box<dyn Fn(Arc<Peer>) -> H + Send + Sync>,
    pub tls: Arc<ServerConfig>,
    pub budget: Arc<Budget>,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub open_connections: Gauge,
    /// Cancelled to stop accepting connections.
    pub closing: CancellationToken,
    /// Cancelled once accepting has stopped, to tell each caller to take new requests elsewhere.
    pub draining: CancellationToken,
    pub connections: TaskTracker,
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Accepts the next connection, and retries after errors such as running out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

impl Peer {
    fn set_buffered(&self, bytes: usize) -> io::Result<()> {
        // Count the certificates twice, since the TLS session keeps a copy.
        let certificates = self.certificates.iter().flat_map(|chain| chain.iter());
        let kept = 2 * certificates.map(|der| der.len()).sum::<usize>();
        self.account.set_buffered(bytes + kept).map_err(io::Error::other)
    }
}

impl<H: Handler> Listener<H> {
    /// Hands each connection to the least busy worker, until `closing`.
    pub async fn run(self, socket: TcpListener, workers: Workers) {
        let this = Arc::new(self);
        let places = AnonymousPlaces::for_callers(&this.budget);
        let mut was_full = false;
        let mut has_room = || {
            let is_full = this.connections.len() >= this.limits.max_connections.get() as usize;
            if is_full && !was_full {
                warn!("at limits.maxConnections; closing new connections");
            }
            was_full = is_full;
            !is_full
        };
        let start = |stream, address, account| {
            let serving = this.clone().serve_unless_evicted(stream, address, account);
            let serving = serving.instrument(debug_span!("connection", peer = %address));
            workers.spawn(this.connections.track_future(serving));
        };
        while let Some((stream, address)) = this.closing.run_until_cancelled(accept(&socket)).await
        {
            if has_room()
                && let Ok(stream) = stream.into_std()
            {
                start(stream, address, places.admit().await);
            }
        }
        // Serve the connections that the kernel has already accepted, since closing the socket
        // would reset them.
        if let Ok(socket) = socket.into_std() {
            let waiting = std::iter::from_fn(|| socket.accept().ok());
            for (stream, address) in waiting.take(this.budget.max_anonymous_connections) {
                if has_room() && stream.set_nonblocking(true).is_ok() {
                    start(stream, address, places.admit_at_once());
                }
            }
        }
        // Start the drain only now, so that a caller who is sent away cannot reconnect to this
        // replica.
        this.connections.close();
        this.draining.cancel();
    }

    async fn serve_unless_evicted(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        address: SocketAddr,
        account: Arc<ConnectionAccount>,
    ) {
        let _counted = self.open_connections.count();
        let serving = pin!(self.serve(stream, address, account.clone()));
        if let Err(error) = account.unless_evicted(serving).await {
            debug!(%error, "a caller's connection failed");
        }
        account.close();
    }

    async fn serve(
        &self,
        stream: std::net::TcpStream,
        address: SocketAddr,
        account: Arc<ConnectionAccount>,
    ) -> io::Result<()> {
        let socket = Socket::new(TcpStream::from_std(stream)?, KEEPALIVE, KEEPALIVE)?;
        socket.give_up_after(Some(self.timeouts.stall.get()))?;
        let handshake = Box::pin(TlsAcceptor::from(self.tls.clone()).accept(socket));
        let stream = timeout(self.timeouts.handshake.get(), handshake).await??;
        let session = stream.get_ref().1;
        let ip = address.ip().to_canonical().to_string();
        let peer = Arc::new(Peer {
            address,
            forwarded_for: ip.try_into().ok().map(|ip| (FORWARDED_FOR, ip)),
            certificates: session.peer_certificates().map(Into::into),
            account,
        });
        match session.alpn_protocol() {
            Some(ALPN_H2) => Box::pin(http2::serve(self, stream, peer)).await,
            _ => Box::pin(http1::serve(self, stream, peer)).await,
        }
    }

    fn max_header_bytes(&self) -> usize {
        self.limits.max_header_size.get().saturating_mul(HEADER_SLACK)
    }
}
