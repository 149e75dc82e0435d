//! The listener for agents, and the hops between replicas.
//!
//! This listener faces the internet. A connection holds one of a few anonymous places until it has
//! shown a token or a replica's proof, and every wrong one gets the same empty 401.

mod hop;
mod peers;
mod proof;
mod roster;
mod tunnel;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use prometheus::IntCounter;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug, debug_span};

pub use peers::Peers;
pub use roster::Roster;

use crate::cluster::registry::Registry;
use crate::net::budget::Budget;
use crate::net::listener::{self, Arrival, Entrance, Workers};
use crate::net::reverse::{self, WebSocket};
use crate::net::wire::Socket;
use proof::Binding;

/// The time for the hello, and then for the rest of TLS and the request together.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// A peer that takes nothing for this long is dropped, even if it keeps sending.
const LONGEST_STALL: Duration = Duration::from_secs(30);

pub struct AgentListener {
    pub tls: TlsAcceptor,
    pub registry: Arc<Registry>,
    pub budget: Arc<Budget>,
    pub roster: Arc<Roster>,
    /// `None` if `agents.peers` is empty, and then no hop is accepted.
    pub peers: Option<Arc<Peers>>,
    pub refusals: IntCounter,
    /// Cancelled at SIGTERM.
    pub stopping: CancellationToken,
    /// Cancelled to stop accepting connections, and to send the agents to other replicas.
    pub closing: CancellationToken,
    /// The period over which they are sent.
    pub drain: Duration,
    /// What a shutdown waits for: tunnels that have yet to move, and other replicas' connections.
    pub unfinished: TaskTracker,
}

enum Visitor {
    Agent(tunnel::AdmittedAgent),
    Replica(hop::AdmittedReplica),
}

impl AgentListener {
    /// Hands each connection to the least busy worker, until `closing`.
    pub async fn run(self, socket: TcpListener, workers: Workers) {
        let this = Arc::new(self);
        let entrance = Entrance::new(&this.budget, this.budget.for_agents);
        while let Some((stream, address)) =
            this.closing.run_until_cancelled(listener::accept(&socket)).await
        {
            if let Ok(arrival) = entrance.let_in(stream, address).await {
                let serving = this.clone().serve(arrival);
                workers.spawn(serving.instrument(debug_span!("tunnel", peer = %address)));
            }
        }
    }

    async fn serve(self: Arc<Self>, arrival: Arrival) {
        // Each part is boxed, so that a connection holds only the one that it is in.
        let greeted = Box::pin(async {
            let address = arrival.address;
            let (stream, place) = arrival.take_place(HANDSHAKE_TIMEOUT).await?;
            let greeting =
                async { timeout(HANDSHAKE_TIMEOUT, Box::pin(self.greet(stream, address))).await? };
            place.occupant.unless_evicted(pin!(greeting)).await
        })
        .await;
        let outcome = match greeted {
            Ok((socket, Visitor::Agent(agent))) => {
                return Box::pin(self.keep_tunnel(socket, agent)).await;
            }
            Ok((socket, Visitor::Replica(hop))) => Box::pin(self.serve_hop(socket, hop)).await,
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            debug!(%error, "a connection to the agents' listener failed");
        }
    }

    async fn greet(
        &self,
        stream: TcpStream,
        address: SocketAddr,
    ) -> io::Result<(WebSocket, Visitor)> {
        let socket = Socket::new(stream, KEEPALIVE, KEEPALIVE)?;
        socket.give_up_after(Some(LONGEST_STALL))?;
        let stream = self.tls.accept(socket).await?;
        let binding = Binding::of(stream.get_ref().1)?;
        let admit = |headers: &HeaderMap| {
            let verdict = self.admit(headers, &binding, address);
            if matches!(verdict, Err(StatusCode::UNAUTHORIZED)) {
                self.refusals.inc();
            }
            verdict
        };
        reverse::accept(Box::new(stream), || self.is_healthy(), admit).await
    }

    fn is_healthy(&self) -> bool {
        let is_linked =
            self.peers.as_ref().is_none_or(|peers| peers.routes.peers.why_not_ready().is_none());
        is_linked && self.registry.is_synced() && !self.stopping.is_cancelled()
    }

    /// A proof and a token are checked apart, so that neither can stand in for the other.
    fn admit(
        &self,
        headers: &HeaderMap,
        binding: &Binding,
        address: SocketAddr,
    ) -> Result<(Visitor, HeaderMap), StatusCode> {
        if self.closing.is_cancelled() {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        if headers.contains_key(proof::HEADER) {
            let (replica, reply) = self.admit_replica(headers, binding, address)?;
            return Ok((Visitor::Replica(replica), reply));
        }
        Ok((Visitor::Agent(self.admit_agent(headers, address)?), HeaderMap::new()))
    }
}
