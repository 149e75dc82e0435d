//! The connections to one endpoint.
//!
//! Each thread has a shard of its own, so a request and its connection run on the same thread and
//! no lock is contended. Connections are opened when a request finds no free stream.

mod open;
mod pending_dial;
mod recovery;
mod shard;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::time::{Instant, sleep, timeout_at};

use super::endpoint::Endpoint;
use super::exchange::SentRequest;
use super::http1::Http1Cost;
use crate::config::Upstream;
use crate::metrics::Gauge;
use crate::net::budget::{Account, OverBudget};
use crate::net::http2::{KnownLink, Window, WindowKind};
use crate::net::request::{DialError, Head, SendError};
use pending_dial::PendingDial;
use recovery::Recovery;
use shard::{Shard, Vacancy};

/// The requests that one connection to kube-apiserver takes, which is assumed until a server has sent
/// its settings.
const USUAL_STREAMS: usize = 99;
/// After a failed dial, requests fail at once for this long. client-go tries a refused watch again
/// after a second, and that try must lead to a new dial.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// After a failed dial, requests wait only this long for the next one.
const REDIAL_WAIT: Duration = Duration::from_millis(500);
/// A failed dial is forgotten after this long. While a cluster is down, its probe's dials renew it.
const OUTAGE_MEMORY: Duration = Duration::from_secs(30);
/// How many new connections a request waits for, only to find each full or closed, before it gives
/// up.
const MAX_WAITS: usize = 16;
/// How long a request waits when the cluster may have no more connections, and how often it looks.
const LIMIT_WAIT: Duration = Duration::from_secs(1);
const LIMIT_RETRY: Duration = Duration::from_millis(20);

pub struct Pool {
    endpoint: Arc<Endpoint>,
    settings: Arc<Upstream>,
    shards: ThreadLocal<Arc<Mutex<Shard>>>,
    /// How many requests may wait for one new connection.
    expected_streams: AtomicUsize,
    /// Whether the server chose HTTP/1.1 the last time that it was offered HTTP/2.
    is_http1: AtomicBool,
    /// Whether a connection has ended before its server sent settings, and none has had them since.
    missed_settings: Arc<AtomicBool>,
    /// The last dial's failure, until one succeeds on any thread.
    outage: Mutex<Option<(Instant, DialError)>>,
    upload_failed_at: Mutex<Option<Instant>>,
    recovery: Recovery,
    link: Arc<KnownLink>,
    retired_at: OnceLock<Instant>,
    open_connections: Gauge,
    /// The account that pays for the connections themselves.
    account: Arc<Account>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Short,
    /// The proxy's own checks, which may connect even when callers have used up the cluster's limit.
    Probe,
    /// Watches get connections of their own, which the churn of short calls cannot disturb.
    Watch,
    /// Followed logs and proxy subresources. A workload decides how their bytes are framed, and
    /// enough tiny frames close a connection.
    Workload,
    /// A new HTTP/1.1 connection that is never used again: for an upgrade, whether or not it
    /// happens, and for a request that might bring a shared connection down.
    Dedicated,
    /// HTTP/1.1 for a large body, which over HTTP/2 would take a round trip for each 256 KiB of the API
    /// server's window. It only saves time, so a request that cannot have it goes as a short one.
    Upload,
}

impl Lane {
    fn is_http1_only(self) -> bool {
        matches!(self, Self::Dedicated | Self::Upload)
    }
}

impl Pool {
    pub fn new(
        endpoint: Arc<Endpoint>,
        settings: Arc<Upstream>,
        open_connections: Gauge,
        account: Arc<Account>,
    ) -> Self {
        Self {
            endpoint,
            settings,
            shards: ThreadLocal::new(),
            expected_streams: AtomicUsize::new(USUAL_STREAMS),
            is_http1: AtomicBool::new(false),
            missed_settings: Arc::default(),
            outage: Mutex::new(None),
            upload_failed_at: Mutex::new(None),
            recovery: Recovery::default(),
            link: Arc::default(),
            retired_at: OnceLock::new(),
            open_connections,
            account,
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn link(&self) -> &KnownLink {
        &self.link
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Sends a request's head on a free or new connection. `account` pays for what the request
    /// holds.
    pub async fn send(
        self: &Arc<Self>,
        lane: Lane,
        head: &Head<'_>,
        account: &Arc<Account>,
    ) -> Result<SentRequest, SendError> {
        let shard = self.shards.get_or_default();
        let free = shard.lock().permit(lane);
        let vacancy = match free {
            Some(permit) => Vacancy::Stream(permit),
            // Boxed, so that a warm request does not carry this future's size.
            None => return Box::pin(self.send_when_possible(shard, lane, head, account)).await,
        };
        self.send_through(vacancy, None, lane, head, account)
    }

    /// Lets each connection close as soon as its streams are done.
    pub fn retire(&self) {
        self.retired_at.get_or_init(Instant::now);
        self.shards.iter().for_each(|shard| shard.lock().clear());
    }

    pub fn retired_at(&self) -> Option<Instant> {
        self.retired_at.get().copied()
    }

    /// Sends on a new connection. It waits briefly if the cluster or the caller is at its limit of
    /// connections.
    async fn send_when_possible(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        head: &Head<'_>,
        account: &Arc<Account>,
    ) -> Result<SentRequest, SendError> {
        let (mut lane, give_up_at) = (lane, Instant::now() + LIMIT_WAIT);
        if lane == Lane::Upload {
            if let Some(sent) = self.try_upload(shard, head, account).await {
                return Ok(sent);
            }
            lane = Lane::Short;
        }
        loop {
            match self.send_once(shard, lane, head, account).await {
                Err(SendError::OverBudget(
                    OverBudget::ClusterConnections | OverBudget::Descriptors,
                )) if Instant::now() < give_up_at => sleep(LIMIT_RETRY).await,
                outcome => return outcome,
            }
        }
    }

    async fn send_once(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        head: &Head<'_>,
        account: &Arc<Account>,
    ) -> Result<SentRequest, SendError> {
        // Claim an exclusive connection before dialling, so that a refusal costs no dial.
        let is_exclusive = self.speaks_http1(lane);
        let cost = if is_exclusive { Some(http1_cost(lane, account)?) } else { None };
        let free = shard.lock().take(lane, is_exclusive);
        let vacancy = match free {
            Some(vacancy) => vacancy,
            None => self.wait_for_vacancy(shard, lane, account).await?,
        };
        self.send_through(vacancy, cost, lane, head, account)
    }

    fn speaks_http1(&self, lane: Lane) -> bool {
        lane.is_http1_only() || self.is_http1.load(Relaxed)
    }

    fn send_through(
        self: &Arc<Self>,
        vacancy: Vacancy,
        paid: Option<Http1Cost>,
        lane: Lane,
        head: &Head<'_>,
        account: &Arc<Account>,
    ) -> Result<SentRequest, SendError> {
        let authority = &self.endpoint.server.authority;
        match vacancy {
            Vacancy::Stream(permit) => {
                let kind = match lane {
                    Lane::Watch if head.lists_first => WindowKind::ListingWatch,
                    Lane::Watch => WindowKind::Watch,
                    Lane::Probe => WindowKind::Fixed,
                    Lane::Workload => WindowKind::Workload,
                    _ => WindowKind::Reply,
                };
                SentRequest::over_http2(
                    permit,
                    head,
                    authority.as_str(),
                    Window::new(kind, account)?,
                )
            }
            Vacancy::Connection(connection) => {
                let cost = paid.map_or_else(|| http1_cost(lane, account), Ok)?;
                let reuse = (lane != Lane::Dedicated && self.retired_at().is_none()).then(|| {
                    let (pool, shard) =
                        (Arc::downgrade(self), self.shards.get_or_default().clone());
                    move |idle| pool.upgrade().map_or((), |pool| pool.put_back(shard, idle, lane))
                });
                let sent = connection.send(head, authority, cost, reuse)?;
                Ok(if lane == Lane::Probe { sent.measuring(self.link.clone()) } else { sent })
            }
        }
    }

    async fn wait_for_vacancy(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        account: &Arc<Account>,
    ) -> Result<Vacancy, SendError> {
        for _ in 0..MAX_WAITS {
            let outage = self.outage.lock().clone().filter(|(at, _)| at.elapsed() < OUTAGE_MEMORY);
            let share = match &outage {
                Some((at, error)) if at.elapsed() < REDIAL_PAUSE => {
                    return Err(error.clone().into());
                }
                // During an outage, all requests share one dial, which finds out whether the
                // cluster is back.
                Some(_) => usize::MAX,
                None if lane.is_http1_only() => 1,
                None => self.expected_streams.load(Relaxed),
            };
            // Other threads and lanes may hold idle connections that use up the limit.
            let pending_dial =
                self.pending_dial(shard, lane, share, account).inspect_err(|_| {
                    if !matches!(lane, Lane::Probe | Lane::Upload) {
                        self.shards.iter().for_each(|shard| shard.lock().close_idle());
                    }
                })?;
            match outage {
                Some((_, error)) => {
                    timeout_at(pending_dial.began + REDIAL_WAIT, pending_dial.outcome())
                        .await
                        .unwrap_or(Err(error))
                }
                None => pending_dial.outcome().await,
            }?;
            let any_free = || shard.lock().take(lane, self.speaks_http1(lane));
            if let Some(vacancy) = pending_dial.take().or_else(any_free) {
                return Ok(vacancy);
            }
        }
        Err(SendError::Unsendable("new connections keep closing"))
    }

    /// Joins a dial that has fewer than `share` requests waiting for it, or starts one.
    fn pending_dial(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        share: usize,
        account: &Arc<Account>,
    ) -> Result<Arc<PendingDial>, OverBudget> {
        let mut locked = shard.lock();
        if let Some(joined) =
            locked.pending_dials.iter().find(|pending_dial| pending_dial.join(lane, share))
        {
            return Ok(joined.clone());
        }
        let pending_dial =
            PendingDial::start(self.clone(), shard, lane, self.dial_permit(lane, account)?);
        locked.pending_dials.push(pending_dial.clone());
        Ok(pending_dial)
    }
}

fn http1_cost(lane: Lane, account: &Arc<Account>) -> Result<Http1Cost, OverBudget> {
    match lane {
        Lane::Probe => Ok(Http1Cost::FREE),
        _ => Http1Cost::new(account),
    }
}
