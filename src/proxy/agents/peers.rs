//! Keeps a hop open to each other replica.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;
use tracing::{debug, info, warn};

use super::KEEPALIVE;
use super::proof::{Binding, HopEnd};
use crate::config::PeerAddress;
use crate::net::budget::Account;
use crate::net::listener::Workers;
use crate::net::reverse::{self, Link, TunnelRoutes, WebSocket};
use crate::net::tls::{self, ServingCertificate, Trust, Verifier};
use crate::net::upstream::{AddressPolicy, resolve};
use crate::net::wire::{NotUpgraded, Socket};
use crate::util::digest::Digest;

/// How often the names are looked up, and a replica with no hop is dialled.
const ROUND: Duration = Duration::from_secs(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A random number, by which a replica knows when it has dialled itself.
const INSTANCE: HeaderName = HeaderName::from_static("fleetgate-replica");
/// The port of the dialler's own listener.
const PORT: HeaderName = HeaderName::from_static("fleetgate-replica-port");

pub struct Peers {
    names: Vec<PeerAddress>,
    pub(super) routes: Arc<TunnelRoutes>,
    certificate: Arc<ServingCertificate>,
    tls: TlsConnector,
    instance: HeaderValue,
    port: u16,
    /// Replicas that have just dialled this one. They are dialled back, since DNS may not list a
    /// new replica until after it has agents.
    newcomers: Mutex<HashSet<SocketAddr>>,
    has_newcomer: Notify,
    next_warning: Mutex<Instant>,
}

impl Peers {
    pub fn new(
        names: Vec<PeerAddress>,
        routes: Arc<TunnelRoutes>,
        certificate: Arc<ServingCertificate>,
        port: u16,
    ) -> Result<Arc<Self>, tls::Error> {
        Ok(Arc::new(Self {
            names,
            routes,
            certificate,
            tls: tls::client_config(Verifier::new(Trust::Anything, "")?, None)?.into(),
            instance: fastrand::u64(..).into(),
            port,
            newcomers: Mutex::default(),
            has_newcomer: Notify::new(),
            next_warning: Mutex::new(Instant::now()),
        }))
    }

    /// A hop outlives its replica's entry in DNS, since that replica may still be draining.
    pub async fn link_forever(self: Arc<Self>, workers: Workers) {
        let mut hops = HashMap::<SocketAddr, JoinHandle<()>>::new();
        loop {
            let (addresses, failure) = self.addresses().await;
            hops.retain(|_, hop| !hop.is_finished());
            let state = &self.routes.peers;
            state.unlinked.lock().retain(|address, _| addresses.contains(address));
            // Until the first look-up has worked, every replica counts as not yet tried.
            let is_new = !state.has_tried.initialized() || state.failed_look_up.lock().is_some();
            let mut attempts = Vec::new();
            for address in addresses {
                hops.entry(address).or_insert_with(|| {
                    let (tried, attempt) = oneshot::channel();
                    attempts.push(attempt);
                    if is_new {
                        state.unlinked.lock().insert(address, "it has not answered yet".into());
                    }
                    workers.spawn(self.clone().keep_hop(address, tried))
                });
            }
            *state.failed_look_up.lock() = failure;
            if !state.has_tried.initialized() {
                let _ = timeout(ROUND, join_all(attempts)).await;
                let _ = state.has_tried.set(());
            }
            let _ = timeout(ROUND, self.has_newcomer.notified()).await;
        }
    }

    /// Checks a dialler's proof. Returns the key that it holds, and the headers for the reply.
    pub(super) fn greet(
        &self,
        headers: &HeaderMap,
        binding: &Binding,
        from: SocketAddr,
    ) -> Option<(Digest, HeaderMap)> {
        let secret = binding.verify(HopEnd::Dialler, &self.certificate.secrets(), headers)?;
        let port = headers.get(PORT)?.to_str().ok()?.parse().ok()?;
        self.newcomers.lock().insert((from.ip().to_canonical(), port).into());
        self.has_newcomer.notify_one();
        let mut reply = binding.prove(HopEnd::Listener, &[secret]);
        reply.insert(INSTANCE, self.instance.clone());
        Some((secret, reply))
    }

    /// Resolves when `secret` is neither the current key nor the previous one.
    pub(super) async fn outdated(&self, secret: Digest) -> io::Error {
        while self.certificate.secrets().contains(&secret) {
            sleep(ROUND).await;
        }
        io::Error::other("the key that it showed has been replaced twice")
    }

    /// The replicas to link to, and why a name could not be looked up.
    async fn addresses(&self) -> (Vec<SocketAddr>, Option<String>) {
        let mut addresses = Vec::from_iter(self.newcomers.lock().drain());
        let mut failure = None;
        for PeerAddress { host, port } in &self.names {
            match timeout(ROUND, resolve(host, *port)).await.unwrap_or_else(|late| Err(late.into()))
            {
                Ok(found) => addresses.extend(found),
                Err(error) => {
                    failure = Some(format!("cannot look up the peers at {host}: {error}"))
                }
            }
        }
        failure.iter().for_each(|cause| self.warn(cause));
        addresses.retain(|address| AddressPolicy::OWN.judge(address.ip()).is_ok());
        (addresses, failure)
    }

    /// Logs a fault at most once a minute, since it comes again in each round.
    fn warn(&self, cause: &str) {
        let mut next = self.next_warning.lock();
        if *next <= Instant::now() {
            *next = Instant::now() + Duration::from_mins(1);
            warn!(%cause, "cannot reach all of agents.peers");
        }
    }

    /// `tried` is dropped once the hop is in use, or has failed.
    async fn keep_hop(self: Arc<Self>, address: SocketAddr, tried: oneshot::Sender<()>) {
        let dialled = timeout(DIAL_TIMEOUT, self.dial(address)).await;
        let linked = match dialled.unwrap_or_else(|late| Err(late.into())) {
            Ok(hop) => {
                hop.map(|(socket, secret)| (Link::new(socket, Account::unlimited()), secret))
            }
            Err(error) => return self.note_failure(address, &error),
        };
        let _listed = linked.as_ref().map(|((link, _), _)| self.routes.add_hop(link.clone()));
        self.routes.peers.unlinked.lock().remove(&address);
        drop(tried);
        let Some(((_, connection), secret)) = linked else {
            // The address is this replica's own, so it is never dialled again.
            return std::future::pending().await;
        };
        info!(peer = %address, "linked to a replica");
        let cause = tokio::select! {
            cause = connection => cause,
            error = self.outdated(secret) => error.to_string(),
        };
        info!(peer = %address, cause, "no longer linked to a replica");
    }

    fn note_failure(&self, address: SocketAddr, error: &io::Error) {
        let cause = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(NotUpgraded(StatusCode::UNAUTHORIZED)) => {
                Some("it shares no key with this replica, or lists no peers".into())
            }
            // A replica that is stopping sends its agents away, and one that does not listen has none.
            Some(NotUpgraded(StatusCode::SERVICE_UNAVAILABLE)) => None,
            _ if error.kind() == io::ErrorKind::ConnectionRefused => None,
            _ => Some(tls::explain(error)),
        };
        let mut unlinked = self.routes.peers.unlinked.lock();
        if let Some(cause) = cause {
            self.warn(&format!("{address}: {cause}"));
            unlinked.insert(address, cause);
        } else {
            debug!(peer = %address, %error, "a hop failed");
            unlinked.remove(&address);
        }
    }

    /// Returns the tunnel and the key that the replica holds, or `None` if it is this replica.
    async fn dial(&self, address: SocketAddr) -> io::Result<Option<(WebSocket, Digest)>> {
        let socket = Socket::new(TcpStream::connect(address).await?, KEEPALIVE, KEEPALIVE)?;
        let stream = self.tls.connect(address.ip().into(), socket).await?;
        let binding = Binding::of(stream.get_ref().1)?;
        let secrets = self.certificate.secrets();
        let mut headers = binding.prove(HopEnd::Dialler, &secrets);
        headers.insert(PORT, self.port.into());
        let reply = reverse::request(Box::new(stream), &address.to_string(), "", headers).await?;
        let secret = binding.verify(HopEnd::Listener, &secrets, reply.headers());
        let secret = secret.ok_or(io::Error::other("it does not hold the listener's key"))?;
        let is_other = reply.headers().get(INSTANCE) != Some(&self.instance);
        Ok(is_other.then(|| (reply.into_body(), secret)))
    }
}
