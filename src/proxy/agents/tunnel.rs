//! An agent's tunnel, from the check of its token to its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{debug, info};

use super::AgentListener;
use super::roster::TunnelPlace;
use crate::cluster::registry::Cluster;
use crate::model::{TokenHash, names};
use crate::net::reverse::{Link, TunnelRoute, WebSocket};
use crate::util::text::excerpt;

/// How long the requests in a tunnel that has lost its place have to finish.
const LAST_CALL: Duration = Duration::from_secs(5);

pub struct AdmittedAgent {
    cluster: Arc<Cluster>,
    route: Arc<TunnelRoute>,
    token: TokenHash,
    address: SocketAddr,
    place: TunnelPlace,
}

impl AgentListener {
    pub(super) fn admit_agent(
        &self,
        headers: &HeaderMap,
        address: SocketAddr,
    ) -> Result<AdmittedAgent, StatusCode> {
        // Before the clusters have been read, a right token looks like a wrong one, so all get 503.
        if !self.registry.is_synced() {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let id = text(names::CLUSTER_HEADER).unwrap_or_default();
        let token = text(AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let token = TokenHash::of(token.ok_or(StatusCode::UNAUTHORIZED)?);
        let found =
            self.registry.get(id).and_then(|cluster| Some((route(&cluster, &token)?, cluster)));
        let Some((route, cluster)) = found else {
            debug!(cluster = excerpt(id, 400), "no such cluster lists this agent's token");
            return Err(StatusCode::UNAUTHORIZED);
        };

        let place = self.roster.admit(&cluster.id).map_err(|cause| {
            debug!(cluster = %cluster.id, cause, "turned an agent away");
            route.note_refusal(cause);
            StatusCode::TOO_MANY_REQUESTS
        })?;
        Ok(AdmittedAgent { cluster, route, token, address, place })
    }

    pub(super) async fn keep_tunnel(&self, socket: WebSocket, agent: AdmittedAgent) {
        let (link, connection) = Link::new(socket, self.budget.cluster_itself(&agent.cluster.id));
        let _tunnel = agent.route.add_tunnel(link.clone());
        info!(cluster = %agent.cluster.id, peer = %agent.address, "agent connected");
        let cause = tokio::select! {
            cause = connection => cause,
            () = make_way(&link, &agent.place) => "another cluster needed its room in the budget".into(),
            () = revoked(&agent) => "its token is no longer listed".into(),
            never = self.move_at_shutdown(&link, self.unfinished.token()) => never,
        };
        info!(cluster = %agent.cluster.id, peer = %agent.address, cause, "agent disconnected");
    }

    /// Has the agent connect to another replica before its tunnel here stops taking requests.
    /// Agents are asked at different times, so that their watches do not all come back at once.
    async fn move_at_shutdown<T>(&self, link: &Link, unmoved: TaskTrackerToken) -> T {
        self.closing.cancelled().await;
        let moved = async {
            sleep(self.drain.mul_f64(fastrand::f64() / 2.0)).await;
            link.ask_to_move().await;
        };
        // With no other replica, the tunnel stays in use for the requests that are still to come.
        if self.peers.is_some() {
            let _ = Box::pin(timeout(self.drain, moved)).await;
            link.drain();
        }
        drop(unmoved);
        std::future::pending().await
    }
}

async fn make_way(link: &Link, place: &TunnelPlace) {
    place.evicted.cancelled().await;
    link.close();
    Box::pin(sleep(LAST_CALL)).await;
}

/// The cluster's route, if its object lists `token`.
fn route(cluster: &Cluster, token: &TokenHash) -> Option<Arc<TunnelRoute>> {
    let spec = cluster.spec();
    let is_listed = spec.meta.agent.as_ref()?.admit(token) && !cluster.closed.is_cancelled();
    spec.route.clone().filter(|_| is_listed)
}

async fn revoked(agent: &AdmittedAgent) {
    loop {
        let changed = agent.cluster.changed();
        if route(&agent.cluster, &agent.token).is_none() {
            return;
        }
        changed.await;
    }
}
