//! Leaving a sick API server for another of the same cluster.
//!
//! Behind a balancer, only a connection itself can tell which server it leads to. So one that is in
//! doubt is asked for `/readyz`. If that fails, the connection is left only once a new one has passed
//! the same test. Where the whole cluster is sick, nothing is closed and no watch ends.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;
use smart_default::SmartDefault;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::open::NewConnection;
use super::shard::{Shard, Vacancy};
use super::{Lane, Pool};
use crate::metrics::Gauge;
use crate::model::names;
use crate::net::budget::Opener;
use crate::net::http2::{Http2Connection, SessionHandle, StreamPermit};
use crate::net::request::{Head, HeaderField, SendError};
use crate::net::upstream::exchange::SentRequest;
use crate::net::upstream::http1::{Http1Connection, Http1Cost};
use crate::util::backoff::Backoff;

/// The pause between two checks of a connection, and between two searches that find no ready server.
const REST: Duration = Duration::from_secs(5);
/// The longest pause between checks of a sick connection that cannot be replaced.
const LONGEST_REST: Duration = Duration::from_secs(30);
/// How long a good probe waits for such connections to be checked again.
const RECHECK: Duration = Duration::from_secs(1);
/// The dials of one search, since a balancer may go on choosing the sick server.
const DIALS: usize = 3;
/// The searches at a time for the connections of watches and logs, which may be hundreds.
const SEARCHES: usize = 4;
/// A connection that delivers this much during a check is slow, and not sick.
const BUSY: u64 = 32 << 10;
const MAX_REPLY: usize = 16 << 10;

#[derive(SmartDefault)]
pub struct Recovery {
    /// The address of the probe's last dial.
    pub probed: Mutex<Option<SocketAddr>>,
    /// The headers of the credential that was last probed. A server may refuse anonymous checks.
    credential: Mutex<Vec<HeaderField>>,
    #[default(Semaphore::new(SEARCHES))]
    searches: Semaphore,
    failed_search: Mutex<Option<Instant>>,
    /// When all connections were last put in doubt, and when one over HTTP/1.1 was last checked.
    doubted_all: Mutex<Option<Instant>>,
    checked_http1: Mutex<Option<Instant>>,
    /// The callers' connections that are sick and have no replacement.
    stranded: Gauge,
    check_stranded: Notify,
}

/// An HTTP/2 connection whose server is in doubt.
#[derive(Clone)]
pub struct Suspect {
    pub pool: Weak<Pool>,
    pub session: SessionHandle,
    pub lane: Lane,
    pub address: Option<SocketAddr>,
}

impl Suspect {
    pub fn start_check(&self) {
        tokio::spawn(self.clone().check());
    }

    async fn check(self) {
        let (mut stranded, mut pauses) = (None, Backoff::new(REST, LONGEST_REST));
        while let Some(pool) = self.pool.upgrade().filter(|pool| pool.retired_at().is_none())
            && self.is_sick(&pool).await
        {
            pool.endpoint.avoid(self.address);
            if let Some(replacement) = Box::pin(pool.search(self.lane)).await {
                // Ask again before ending watches, since the one server may just have recovered.
                if self.lane != Lane::Watch || self.is_sick(&pool).await {
                    return self.leave(&pool, replacement);
                }
                break;
            }
            stranded.get_or_insert_with(|| pool.recovery.stranded.count());
            let _ = timeout(pauses.step().max(REST), pool.recovery.check_stranded.notified()).await;
        }
        drop(stranded);
        sleep(REST).await;
        self.session.end_check();
    }

    async fn is_sick(&self, pool: &Arc<Pool>) -> bool {
        let Some(permit) = self.session.permit_for_check() else { return false };
        pool.is_sick(&self.session, permit).await == Some(true)
    }

    fn leave(&self, pool: &Pool, replacement: Http2Connection) {
        const WHY: &str = "its API server is not ready, and another is";
        info!(server = %pool.endpoint.server, "left an API server that is not ready for one that is");
        pool.shards.get_or_default().lock().add(self.lane, replacement);
        self.session.retire();
        match self.lane {
            // A sick server's watches fall silent. They can resume on the other.
            Lane::Watch => self.session.cut(WHY),
            Lane::Short => self.session.give_up_reads(WHY),
            _ => {}
        }
        pool.doubt_all();
    }
}

impl Pool {
    /// Keeps the probe's credential for checks. This and the next two are for the probes' thread.
    pub fn begin_probe(&self, credential: &[HeaderField]) {
        *self.recovery.credential.lock() = credential.into();
        // If a caller's dial has failed, the probe's old connection no longer shows what callers get.
        if self.outage.lock().is_some() {
            self.shards.get_or_default().lock().close_idle();
        }
    }

    /// Has the probe dial again, and the callers' connections checked, since its server is sick.
    pub fn leave_probed_server(&self) {
        self.shards.get_or_default().lock().clear();
        self.endpoint.avoid(*self.recovery.probed.lock());
        self.doubt_all();
    }

    /// Closes the probe's connection if sockets are short.
    pub fn end_probe(&self) {
        if !self.endpoint.is_through_agent() && !self.account.may_keep_idle_socket(Opener::Probe) {
            self.shards.get_or_default().lock().close_idle();
        }
    }

    /// Whether some callers are left with a sick server, even after another check of it.
    pub async fn has_stranded_callers(&self) -> bool {
        if self.recovery.stranded.get() > 0 {
            self.recovery.check_stranded.notify_waiters();
            sleep(RECHECK).await;
        }
        self.recovery.stranded.get() > 0
    }

    /// Takes back a connection over HTTP/1.1, unless its server turns out to be sick.
    pub(super) fn put_back(
        self: Arc<Self>,
        shard: Arc<Mutex<Shard>>,
        connection: Http1Connection,
        lane: Lane,
    ) {
        if !connection.is_in_doubt
            || lane == Lane::Probe
            || !is_rested(&self.recovery.checked_http1)
        {
            return shard.lock().put_back(connection);
        }
        tokio::spawn(async move {
            let (address, (back, returned)) = (connection.address, oneshot::channel());
            let reuse = Some(|connection| drop(back.send(connection)));
            let authority = &self.endpoint.server.authority;
            if self.ask(|head| connection.send(head, authority, Http1Cost::FREE, reuse)).await
                == Some(true)
            {
                self.endpoint.avoid(address);
                self.shards.iter().for_each(|shard| shard.lock().close_idle());
            } else if let Ok(connection) = returned.await {
                shard.lock().put_back(connection);
            }
        });
    }

    /// Has every connection checked, since others may lead to the sick server too.
    fn doubt_all(&self) {
        if is_rested(&self.recovery.doubted_all) {
            self.shards.iter().for_each(|shard| shard.lock().doubt_all());
        }
    }

    /// A new connection to a server that is ready.
    async fn search(self: &Arc<Self>, lane: Lane) -> Option<Http2Connection> {
        let Recovery { searches, failed_search, .. } = &self.recovery;
        let _turn = if lane == Lane::Short { None } else { searches.acquire().await.ok() };
        if failed_search.lock().is_some_and(|at| at.elapsed() < REST) {
            return None;
        }
        for _ in 0..DIALS {
            let permit = self.dial_permit(lane, &self.account).ok()?;
            let opened = self.open(self.shards.get_or_default(), permit).await;
            if let Ok((NewConnection::Http2(connection, permit), address)) = opened {
                if self.is_sick(&connection, permit).await == Some(false) {
                    return Some(connection);
                }
                self.endpoint.avoid(address);
            }
        }
        *failed_search.lock() = Some(Instant::now());
        None
    }

    async fn is_sick(
        self: &Arc<Self>,
        session: &SessionHandle,
        permit: StreamPermit,
    ) -> Option<bool> {
        let (before, began) = (session.received(), Instant::now());
        let stream = Vacancy::Stream(permit);
        let is_sick = self
            .ask(|head| self.send_through(stream, None, Lane::Probe, head, &self.account))
            .await;
        let is_late = began.elapsed() >= self.settings.ping_timeout.get();
        is_sick.filter(|_| !is_late || session.received() - before < BUSY)
    }

    /// Whether `/readyz` fails or hangs. `None` if the connection broke.
    async fn ask(
        &self,
        send: impl FnOnce(&Head<'_>) -> Result<SentRequest, SendError>,
    ) -> Option<bool> {
        let headers = HeaderMap::from_iter([(USER_AGENT, HeaderValue::from_static(names::AGENT))]);
        let sent = send(&Head {
            base_path: &self.endpoint.server.base_path,
            credential: &self.recovery.credential.lock().clone(),
            ..Head::new(&Method::GET, "/readyz", &headers)
        });
        let answered = async {
            let mut reply = sent.ok()?.await.ok()?;
            reply.body_mut().read_up_to(MAX_REPLY).await.ok()?;
            Some(reply.status().is_server_error())
        };
        timeout(self.settings.ping_timeout.get(), answered).await.unwrap_or(Some(true))
    }
}

/// Whether [`REST`] has passed since the last time that this said yes.
fn is_rested(last: &Mutex<Option<Instant>>) -> bool {
    let mut last = last.lock();
    let is_rested = last.is_none_or(|at| at.elapsed() >= REST);
    if is_rested {
        *last = Some(Instant::now());
    }
    is_rested
}
