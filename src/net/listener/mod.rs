//! The proxy listener: TCP, TLS, and HTTP/2 or 1.1, in front of a [`Handler`].

mod account;
mod activity;
mod batch;
mod entrance;
mod frames;
mod http1;
mod http2;
mod meter;
mod nap;
mod outbox;
mod places;
mod stream;
mod unreadable;
mod workers;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, Request, Response};
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug, debug_span, warn};

pub use account::{ConnectionAccount, UnderReview};
pub use entrance::{Arrival, Entrance};
pub use http2::STREAM_WINDOW as BODY_WINDOW;
pub use nap::Unanswered;
#[cfg(test)]
pub use outbox::Piece;
pub use workers::{DATA_THREAD, Workers};

use crate::config::{Limits, Timeouts};
use crate::metrics::Gauge;
use crate::net::budget::Budget;
use crate::net::tls::{ALPN_H2, CallerAcceptor};
use crate::net::wire::{Broken, Incoming, Interrupt, Socket};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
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
    pub tls: CallerAcceptor,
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
        let entrance = Entrance::new(&this.budget, this.budget.for_callers);
        let start = |arrival: Arrival| {
            let (span, this) = (debug_span!("connection", peer = %arrival.address), this.clone());
            let tracked = this.connections.token();
            let serving = async move {
                let _held = (tracked, this.open_connections.count());
                if let Err(error) = this.seat_and_serve(arrival).await {
                    debug!(%error, "a caller's connection failed");
                }
            };
            workers.spawn(serving.instrument(span));
        };
        while let Some((stream, address)) = this.closing.run_until_cancelled(accept(&socket)).await
        {
            if let Ok(arrival) = entrance.let_in(stream, address).await {
                start(arrival);
            }
        }
        // Serve the connections that the kernel has already accepted, since closing the socket
        // would reset them.
        if let Ok(socket) = socket.into_std() {
            let waiting = std::iter::from_fn(|| socket.accept().ok());
            for (stream, address) in waiting.take(this.budget.for_callers.lobby) {
                if stream.set_nonblocking(true).is_ok() {
                    start(entrance.let_in_at_once(stream, address));
                }
            }
        }
        // Start the drain only now, so that a caller who is sent away cannot reconnect to this
        // replica.
        this.connections.close();
        this.draining.cancel();
    }

    async fn seat_and_serve(&self, arrival: Arrival) -> io::Result<()> {
        let address = arrival.address;
        // Each part is boxed, so that a connection holds only the one that it is in.
        let (stream, place) = Box::pin(arrival.take_place(self.timeouts.handshake.get())).await?;
        let account = Arc::new(ConnectionAccount::new(self.budget.anonymous_connection(), place));
        let mut serving = Box::pin(self.serve(stream, address, account.clone()));
        let outcome = account.unless_evicted(serving.as_mut()).await;
        account.close();
        outcome
    }

    async fn serve(
        &self,
        stream: TcpStream,
        address: SocketAddr,
        account: Arc<ConnectionAccount>,
    ) -> io::Result<()> {
        let socket = Socket::new(stream, KEEPALIVE, KEEPALIVE)?;
        socket.give_up_after(Some(self.timeouts.stall.get()))?;
        let handshake = Box::pin(self.tls.accept(socket));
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
