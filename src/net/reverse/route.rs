//! Which tunnels lead to a cluster.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use http::HeaderMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Link, OpenError, PeerState, ROTATION_HEADER, TunnelStream};
use crate::model::{AgentStatus, ClusterId};
use crate::net::budget::Account;
use crate::util::race::first_success;

/// How long one tunnel has before the next is tried beside it. It may have died unnoticed.
const HEAD_START: Duration = Duration::from_secs(1);

/// A replica's routes, and its hops to other replicas.
pub struct TunnelRoutes {
    routes: DashMap<ClusterId, Weak<TunnelRoute>>,
    hops: Links,
    pub peers: PeerState,
}

/// The way to one cluster. It lasts for as long as any version of the cluster's spec refers to it.
pub struct TunnelRoute {
    pub cluster: ClusterId,
    routes: Arc<TunnelRoutes>,
    tunnels: Links,
    /// The TLS failures since the last new tunnel. Each one rotates the order of the links.
    rotation: AtomicUsize,
    presence: Mutex<Presence>,
    changed: Notify,
}

struct Presence {
    /// The last attempt to open a connection found no tunnel, here or elsewhere.
    is_absent: bool,
    last_seen: Timestamp,
    /// Why its agent was last turned away, unless one has connected since.
    refusal: Option<&'static str>,
}

/// Links, the oldest first.
#[derive(Clone, Default)]
struct Links(Arc<Mutex<Vec<Arc<Link>>>>);

/// Keeps a link in use until it is dropped.
pub struct Listed {
    links: Links,
    link: Arc<Link>,
}

/// Keeps a tunnel in use until it is dropped.
pub struct Tunnel {
    listed: Option<Listed>,
    seen: SeenOnDrop,
}

/// Notes, when it is dropped, that an agent was there until then.
struct SeenOnDrop(Arc<TunnelRoute>);

impl TunnelRoutes {
    pub fn new(has_peers: bool) -> Arc<Self> {
        Arc::new(Self {
            routes: DashMap::new(),
            hops: Links::default(),
            peers: PeerState::new(has_peers),
        })
    }

    pub fn to(self: &Arc<Self>, cluster: &ClusterId) -> Arc<TunnelRoute> {
        let mut entry = self.routes.entry(cluster.clone()).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let route = Arc::new(TunnelRoute {
                cluster: cluster.clone(),
                routes: self.clone(),
                tunnels: Links::default(),
                rotation: AtomicUsize::new(0),
                presence: Mutex::new(Presence {
                    is_absent: true,
                    last_seen: Timestamp::now(),
                    refusal: None,
                }),
                changed: Notify::new(),
            });
            *entry = Arc::downgrade(&route);
            route
        })
    }

    pub fn add_hop(&self, link: Arc<Link>) -> Listed {
        self.hops.add(link)
    }

    pub fn hops(&self) -> usize {
        self.hops.0.lock().len()
    }
}

impl TunnelRoute {
    pub fn note_refusal(&self, cause: &'static str) {
        self.presence.lock().refusal = Some(cause);
    }

    pub fn add_tunnel(self: &Arc<Self>, link: Arc<Link>) -> Tunnel {
        let listed = Some(self.tunnels.add(link));
        self.rotation.store(0, Relaxed);
        self.presence.lock().refusal = None;
        self.set_absent(false);
        Tunnel { listed, seen: SeenOnDrop(self.clone()) }
    }

    /// Has the next connection start with another link. One agent that leads to the wrong server
    /// then does not hide a second that leads to the right one.
    pub fn prefer_another(&self) {
        self.rotation.fetch_add(1, Relaxed);
    }

    /// Opens a connection through a tunnel of this replica, or else through one of another.
    pub async fn open(self: &Arc<Self>, account: &Arc<Account>) -> io::Result<TunnelStream> {
        if self.status().tunnels == 0 {
            self.routes.peers.has_tried.wait().await;
        }
        let links = [self.tunnels.newest_first(), self.routes.hops.newest_first()].concat();
        let outcome = self.open_through(links, self.rotation.load(Relaxed), account).await;
        self.set_absent(matches!(outcome, Err(OpenError::Absent)));
        match outcome {
            Ok(stream) => Ok(stream.keeping(SeenOnDrop(self.clone()))),
            Err(OpenError::Failed(cause)) => Err(io::Error::other(format!("it says: {cause}"))),
            Err(OpenError::Absent) => {
                let Presence { last_seen, refusal, .. } = *self.presence.lock();
                let causes = [
                    Some(format!("no agent has been connected since {last_seen:.0}")),
                    refusal.map(|cause| format!("its agent was turned away: {cause}")),
                    self.routes.peers.fault(),
                ];
                Err(io::Error::other(Vec::from_iter(causes.into_iter().flatten()).join(", and ")))
            }
        }
    }

    /// Opens a connection for another replica. It never takes a second hop. That replica chooses the
    /// rotation, since only it sees whether TLS fails.
    pub async fn open_here(
        &self,
        request: &HeaderMap,
        account: &Arc<Account>,
    ) -> Result<TunnelStream, OpenError> {
        let rotation = request.get(ROTATION_HEADER).and_then(|n| n.to_str().ok()?.parse().ok());
        self.open_through(self.tunnels.newest_first(), rotation.unwrap_or(0), account).await
    }

    pub fn status(&self) -> AgentStatus {
        let tunnels = self.tunnels.0.lock().len();
        let presence = self.presence.lock();
        let absent_since = (tunnels == 0 && presence.is_absent).then_some(presence.last_seen);
        AgentStatus { tunnels, absent_since }
    }

    /// Resolves when an agent may have come or gone. Only the cluster's probe waits for this.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    async fn open_through(
        &self,
        mut links: Vec<Arc<Link>>,
        rotation: usize,
        account: &Arc<Account>,
    ) -> Result<TunnelStream, OpenError> {
        // `rotation` first rotates these links. The quotient goes to the replica behind a hop,
        // which rotates its own tunnels by one each time that all these links have been first.
        let count = links.len().max(1);
        links.rotate_left(rotation % count);
        let attempts: Vec<_> = links
            .into_iter()
            .map(|link| link.open(&self.cluster, rotation / count, account))
            .collect();
        first_success(attempts.into_iter(), HEAD_START).await.map_err(|failures| {
            let mut telling = failures.into_iter().filter(|failure| *failure != OpenError::Absent);
            telling.next().unwrap_or(OpenError::Absent)
        })
    }

    fn set_absent(&self, is_absent: bool) {
        if std::mem::replace(&mut self.presence.lock().is_absent, is_absent) != is_absent {
            self.changed.notify_one();
        }
    }
}

impl Links {
    fn add(&self, link: Arc<Link>) -> Listed {
        self.0.lock().push(link.clone());
        Listed { links: self.clone(), link }
    }

    /// The links, newest first, since an agent that has reconnected may have left a dead tunnel
    /// behind.
    fn newest_first(&self) -> Vec<Arc<Link>> {
        self.0.lock().iter().rev().cloned().collect()
    }
}

impl Drop for TunnelRoute {
    fn drop(&mut self) {
        self.routes.routes.remove_if(&self.cluster, |_, route| route.strong_count() == 0);
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.links.0.lock().retain(|link| !Arc::ptr_eq(link, &self.link));
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.listed = None;
        let route = &self.seen.0;
        // With hops, only the probe can find out whether another replica has a tunnel.
        route.presence.lock().is_absent |= route.routes.hops() == 0;
        route.changed.notify_one();
    }
}

impl Drop for SeenOnDrop {
    fn drop(&mut self) {
        self.0.presence.lock().last_seen = Timestamp::now();
    }
}
