//! The connections to one endpoint.
//!
//! Each thread has a shard of its own, so a request and its connection run on the same thread and
//! no lock is contended. Connections are opened when a request finds no free stream.

mod opening;
mod shard;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::time::{Instant, timeout_at};

use super::dial::DialError;
use super::endpoint::Endpoint;
use super::exchange::{Exchange, Head, SendError};
use crate::config::Upstream;
use crate::metrics::Gauge;
use opening::Opening;
use shard::{Place, Shard};

/// What kube-apiserver allows, and so the guess until the server has spoken.
const USUAL_STREAMS: usize = 100;
/// After a failed dial, requests fail at once for this long. It is well under the second after
/// which watches come back.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// While the last dial stands failed, requests wait only this long into the next one.
const REDIAL_WAIT: Duration = Duration::from_millis(500);
/// A failed dial says nothing after this long. While a cluster is down, its probe renews it.
const OUTAGE_MEMORY: Duration = Duration::from_secs(30);
/// New connections that a request may see filled or closed before it gives up.
const MAX_WAITS: usize = 16;

pub struct Pool {
    endpoint: Arc<Endpoint>,
    settings: Arc<Upstream>,
    shards: ThreadLocal<Arc<Mutex<Shard>>>,
    /// How many requests may wait for one new connection.
    expected_streams: AtomicUsize,
    /// The last dial's failure, until one succeeds on any thread.
    outage: Mutex<Option<(Instant, DialError)>>,
    retired_at: OnceLock<Instant>,
    open_connections: Gauge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Short,
    /// Watches get connections of their own, which the churn of short calls cannot disturb.
    Watch,
    /// Followed logs and proxy subresources. A workload decides how their bytes are framed, and
    /// enough tiny frames close a connection.
    Workload,
    /// A new HTTP/1.1 connection that is never used again: for an upgrade, whether or not it
    /// happens, and for a request that might bring a shared connection down.
    Alone,
}

impl Pool {
    pub fn new(endpoint: Arc<Endpoint>, settings: Arc<Upstream>, open_connections: Gauge) -> Self {
        Self {
            endpoint,
            settings,
            shards: ThreadLocal::new(),
            expected_streams: AtomicUsize::new(USUAL_STREAMS),
            outage: Mutex::new(None),
            retired_at: OnceLock::new(),
            open_connections,
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn send(
        self: &Arc<Self>,
        lane: Lane,
        head: &Head<'_>,
    ) -> Result<Exchange, SendError> {
        let shard = self.shards.get_or_default();
        let free = shard.lock().take(lane);
        let place = match free {
            Some(place) => place,
            // Boxed, so that a warm request does not carry this future's size.
            None => Box::pin(self.wait_for_place(shard, lane)).await?,
        };
        let authority = &self.endpoint.server.authority;
        match place {
            Place::Stream(lease) => Exchange::over_http2(lease, head, authority.as_str()),
            Place::Connection(connection) => {
                let reuse = (lane != Lane::Alone && self.retired_at().is_none()).then(|| {
                    let shard = Arc::downgrade(shard);
                    move |idle| shard.upgrade().map_or((), |shard| shard.lock().put_back(idle))
                });
                connection.send(head, authority, reuse)
            }
        }
    }

    /// Lets each connection close as soon as its streams are done.
    pub fn retire(&self) {
        self.retired_at.get_or_init(Instant::now);
        self.shards.iter().for_each(|shard| shard.lock().clear());
    }

    pub fn retired_at(&self) -> Option<Instant> {
        self.retired_at.get().copied()
    }

    async fn wait_for_place(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
    ) -> Result<Place, SendError> {
        for _ in 0..MAX_WAITS {
            let outage = self.outage.lock().clone().filter(|(at, _)| at.elapsed() < OUTAGE_MEMORY);
            let opening = match &outage {
                Some((at, error)) if at.elapsed() < REDIAL_PAUSE => {
                    return Err(error.clone().into());
                }
                // One dial at a time finds out whether the cluster is back.
                Some(_) => self.opening(shard, lane, usize::MAX),
                None if lane == Lane::Alone => self.opening(shard, lane, 1),
                None => self.opening(shard, lane, self.expected_streams.load(Relaxed)),
            };
            match outage {
                Some((_, error)) => timeout_at(opening.began + REDIAL_WAIT, opening.outcome())
                    .await
                    .unwrap_or(Err(error)),
                None => opening.outcome().await,
            }?;
            if let Some(place) = opening.take().or_else(|| shard.lock().take(lane)) {
                return Ok(place);
            }
        }
        Err(SendError::Unsendable("new connections keep closing"))
    }

    /// Joins a dial that has fewer than `share` requests waiting for it, or starts one.
    fn opening(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        share: usize,
    ) -> Arc<Opening> {
        let mut locked = shard.lock();
        let joined = locked.openings.iter().find(|opening| opening.join(lane, share));
        joined.cloned().unwrap_or_else(|| {
            let opening = Opening::start(self.clone(), shard, lane);
            locked.openings.push(opening.clone());
            opening
        })
    }
}
