//! Serving another replica, which has no tunnel to a cluster, from this replica's tunnels.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::proof::Binding;
use super::{AgentListener, Peers};
use crate::cluster::registry::Registry;
use crate::model::names;
use crate::net::budget::{Budget, Need, costs};
use crate::net::reverse::{Exit, OpenError, Opened, Outlet, WebSocket};
use crate::util::digest::Digest;

/// The most connections of one replica through this one. Each cluster has its own limit too.
const MAX_CONNECTIONS: u32 = 1 << 20;

pub struct AdmittedReplica {
    peers: Arc<Peers>,
    /// The key that the replica has shown that it holds.
    secret: Digest,
}

struct OwnTunnels {
    registry: Arc<Registry>,
    budget: Arc<Budget>,
}

impl AgentListener {
    pub(super) fn admit_replica(
        &self,
        headers: &HeaderMap,
        binding: &Binding,
        address: SocketAddr,
    ) -> Result<(AdmittedReplica, HeaderMap), StatusCode> {
        let peers = self.peers.clone().ok_or(StatusCode::UNAUTHORIZED)?;
        let (secret, reply) =
            peers.greet(headers, binding, address).ok_or(StatusCode::UNAUTHORIZED)?;
        Ok((AdmittedReplica { peers, secret }, reply))
    }

    pub(super) async fn serve_hop(
        &self,
        socket: WebSocket,
        replica: AdmittedReplica,
    ) -> io::Result<()> {
        let outlet = OwnTunnels { registry: self.registry.clone(), budget: self.budget.clone() };
        let exit = Exit::start(socket, MAX_CONNECTIONS).await?;
        tokio::select! {
            outcome = exit.serve(outlet, &self.unfinished) => outcome,
            error = replica.peers.outdated(replica.secret) => Err(error),
        }
    }
}

impl Outlet for OwnTunnels {
    const MAY_BE_FAR: bool = false;

    async fn open(&self, request: &HeaderMap) -> Result<Opened, OpenError> {
        let id = request.get(names::CLUSTER_HEADER).and_then(|id| id.to_str().ok());
        let route = id.and_then(|id| self.registry.get(id)?.spec().route.clone());
        let route = route.ok_or(OpenError::Absent)?;
        let account = self.budget.cluster_itself(&route.cluster);
        let stream = route.open_here(request, &account).await?;
        let charge = account.charge(costs::HOP_CONNECTION, Need::OpenConnection).map_err(|_| {
            OpenError::Failed("the replica with the tunnel is short of limits.memoryBudget".into())
        })?;
        let draining = stream.draining.clone();
        Ok(Opened { io: Box::new(stream.keeping(charge)), account, draining })
    }
}
