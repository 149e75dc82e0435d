//! Every request in flight, so that any of them can be ended from outside.
//!
//! Each data thread has a table of its own, and sweeps and rechecks it itself. Another thread takes a
//! table's lock only at shutdown.

mod pace;
mod quotas;
mod recheck;
mod sweep;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::future::poll_fn;
use std::hash::RandomState;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::{ClusterView, Generation};
use crate::config::{Config, IdentityMode};
use crate::metrics::{Counted, Tally, Traffic};
use crate::model::{ClusterId, Failure, Refusal};
use crate::net::budget::{Account, Budget};
use crate::net::upstream::Pool;
use crate::net::wire::{Interrupt, Order};
use crate::proxy::access::{Access, ApiRequest, Grant, GrantTarget};
use crate::util::per_thread::PerThread;
use quotas::{CallerOnCluster, QuotaPermit, Quotas};

/// A GOAWAY must arrive before a watch ends, or the next watch is sent on the dying connection.
const GOAWAY_LEAD: Duration = Duration::from_millis(250);

pub struct InFlightTables {
    tables: PerThread<Mutex<Table>>,
    quotas: Quotas,
    /// When the drain begins, and the period to spread it over.
    drain: SetOnce<(Instant, Duration)>,
    /// Gives each watch a fixed, random turn within any period that watches are spread over.
    turns: RandomState,
    stall_timeout: Duration,
    response_timeout: Duration,
    retire_over: Duration,
    recheck_interval: Duration,
    /// How long a stream may wait to be checked again while reviews work.
    recheck_deadline: Duration,
    stale_answers_for: Duration,
}

#[derive(Default)]
struct Table {
    requests: Slab<Arc<InFlight>>,
    /// The task that waits in [`InFlightTables::all_ended`].
    when_empty: Option<Waker>,
}

/// The part of an admitted request that its own task shares with the sweep.
pub struct InFlight {
    pub grant: Grant,
    pub cluster: Arc<ClusterView>,
    /// As whom the request reaches the cluster.
    pub mode: IdentityMode,
    pub interrupt: Arc<Interrupt>,
    pub began: Instant,
    record: Arc<CallerOnCluster>,
    /// The bytes of each body so far, for the audit line.
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
    /// Set once the cluster has answered. It holds the generation that was used, or `None` if that
    /// was `cluster.first_choice`.
    answered_with: OnceLock<Option<Arc<Generation>>>,
    /// The cluster's revision when the sweep last found no reason in it to end the request, or zero.
    swept_revision: AtomicU64,
    /// Zero while waiting for the cluster. Otherwise, one more than the sweeps for which the
    /// caller has left the last chunk unread.
    unread_for: AtomicU32,
    checked: Moment,
    /// When the management cluster last confirmed the caller and its grant.
    confirmed: Moment,
    ended: OnceLock<Box<(Instant, Refusal)>>,
}

/// A time in a stream's life, in half seconds from its start. It is smaller than an `Instant`,
/// which matters since there are many streams.
#[derive(Default)]
struct Moment(AtomicU32);

/// Holds a request's quotas and its place in the table, until it is dropped.
pub struct Admission {
    pub open: Arc<InFlight>,
    table: &'static Mutex<Table>,
    key: usize,
    _permit: QuotaPermit,
    /// Keeps a stream in the open-stream gauges of its cluster and of its caller. `None` for a
    /// request that is not a stream.
    _counted: Option<[Counted; 2]>,
}

impl InFlightTables {
    pub fn new(config: &Config, budget: Arc<Budget>, traffic: Arc<Traffic>) -> Self {
        let recheck_interval = config.authorization.recheck_interval.get();
        Self {
            tables: PerThread::default(),
            quotas: Quotas::new(&config.limits, budget, traffic),
            drain: SetOnce::new(),
            turns: RandomState::new(),
            stall_timeout: config.timeouts.stall.get(),
            response_timeout: config.upstream.response_timeout.get(),
            retire_over: config.upstream.retire_over.get(),
            recheck_interval,
            // Allow six timeouts. A recheck reviews the token and then the grant, and each review
            // may wait in its user's queue, in the shared queue, and for the answer.
            recheck_deadline: recheck_interval + 6 * config.management.timeout.get(),
            stale_answers_for: config.management.stale_answers_for.get(),
        }
    }

    /// Checks the request's quotas, and enters it in the calling thread's table.
    pub fn enter(
        &'static self,
        grant: Grant,
        id: &ClusterId,
        cluster: Arc<ClusterView>,
    ) -> Result<Admission, Refusal> {
        grant.check_conditions(&cluster.seen_spec)?;
        let began = Instant::now();
        let permit = self.quotas.take(&grant, id, began)?;
        let record = permit.record.clone();
        let count = || [cluster.counters.count_stream(), record.tally.count_stream()];
        let counted = grant.request().is_stream().then(count);
        let open = Arc::new(InFlight {
            mode: cluster.seen_spec.modes.of(grant.caller().identity()),
            grant,
            cluster,
            interrupt: Arc::default(),
            began,
            record,
            request_bytes: AtomicU64::new(0),
            response_bytes: AtomicU64::new(0),
            answered_with: OnceLock::new(),
            swept_revision: AtomicU64::new(0),
            unread_for: AtomicU32::new(0),
            checked: Moment::default(),
            confirmed: Moment::default(),
            ended: OnceLock::new(),
        });
        let table = self.tables.own();
        let key = table.lock().requests.insert(open.clone());
        Ok(Admission { open, table, key, _permit: permit, _counted: counted })
    }

    /// Ends the watches, spread over `period` so that they do not all come back at once.
    pub fn drain(&self, period: Duration) {
        let _ = self.drain.set((Instant::now() + GOAWAY_LEAD, period));
    }

    /// Ends every request that is still in flight.
    pub fn end_all(&self, why: &Refusal) {
        for table in self.tables.all() {
            table.lock().requests.iter().for_each(|(_, open)| open.end(why.clone()));
        }
    }

    /// Resolves when the first watches of a drain are due to end.
    pub async fn draining(&self) {
        sleep_until(self.drain.wait().await.0).await;
    }

    /// Resolves when no request is in flight.
    pub async fn all_ended(&self) {
        poll_fn(|cx| {
            for table in self.tables.all() {
                let mut table = table.lock();
                if !table.requests.is_empty() {
                    table.when_empty = Some(cx.waker().clone());
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        })
        .await;
    }

    /// Forgets, at intervals, what all threads share and none uses.
    pub async fn prune_forever(&self) {
        loop {
            sleep(self.recheck_interval).await;
            self.quotas.prune();
        }
    }

    pub fn count(&self) -> usize {
        self.tables.all().map(|table| table.lock().requests.len()).sum()
    }
}

impl InFlight {
    pub fn api(&self) -> &ApiRequest {
        self.grant.request()
    }

    /// The account of the request's caller on its cluster.
    pub fn account(&self) -> &Arc<Account> {
        &self.record.account
    }

    pub fn tally(&self) -> &Tally {
        &self.record.tally
    }

    /// As whom the request reaches the cluster, if not as the stored credential.
    pub fn acts_as(&self) -> Result<Option<&Impersonation>, Refusal> {
        let requested = self.api().acts_as.as_ref();
        if self.mode == IdentityMode::Credential {
            return Ok(requested);
        }
        let why = match (requested, self.grant.caller().impersonation()) {
            (None, Some(caller)) => return Ok(Some(caller)),
            (None, None) => "whose user or group name cannot be sent in a header",
            (Some(_), _) => "so Impersonate-* headers are refused",
        };
        let id = &self.cluster.id;
        Err(Failure::Forbidden.because(format!("cluster {id} is used as the caller, {why}")))
    }

    /// The refusal that the caller would get for `other` on the same cluster. The error is a review
    /// that gave no answer.
    pub async fn denial(
        &self,
        access: &Access,
        other: &ApiRequest,
    ) -> Result<Option<Refusal>, Refusal> {
        let spec = self.cluster.spec();
        Refusal::denial(access.check(self.grant.caller(), GrantTarget::of(&spec), other).await)
    }

    /// Records the generation that the cluster answered. It is borrowed if it is
    /// `self.cluster.first_choice`, which need not be stored again.
    pub fn set_answered(&self, generation: Cow<'_, Arc<Generation>>) {
        self.answered_with.get_or_init(|| match generation {
            Cow::Borrowed(_) => None,
            Cow::Owned(other) => Some(other),
        });
    }

    /// The pool that the request went through, once the cluster has answered.
    fn pool(&self) -> Option<&Arc<Pool>> {
        let generation = self.answered_with.get()?.as_ref().or(self.cluster.first_choice.as_ref());
        generation.map(|generation| &generation.pool)
    }

    pub fn count_request_bytes(&self, bytes: usize) {
        self.request_bytes.fetch_add(bytes as u64, Relaxed);
        self.tally().count_request_bytes(bytes as u64);
    }

    pub fn count_response_bytes(&self, bytes: usize) {
        self.response_bytes.fetch_add(bytes as u64, Relaxed);
        self.tally().count_response_bytes(bytes as u64);
    }

    /// The bytes so far of the request's body, and of the reply's.
    pub fn body_sizes(&self) -> (u64, u64) {
        (self.request_bytes.load(Relaxed), self.response_bytes.load(Relaxed))
    }

    pub fn set_waiting_for_caller(&self, waiting: bool) {
        self.unread_for.store(waiting.into(), Relaxed);
    }

    /// Runs a step that comes before the reply, unless the request is ended from outside first.
    pub async fn unless_ended<T>(
        &self,
        mut step: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        poll_fn(|cx| match step.as_mut().poll(cx) {
            Poll::Pending => self.interrupt.poll(Order::Finish, cx).map(|()| Err(self.why_ended())),
            outcome => outcome,
        })
        .await
    }

    /// Why the request was ended from outside, if it was.
    pub fn ended_for(&self) -> Option<&Refusal> {
        self.ended.get().map(|ended| &ended.1)
    }

    /// The refusal for a request whose interrupt has been given [`Order::Finish`].
    pub fn why_ended(&self) -> Refusal {
        self.ended_for().cloned().unwrap_or_else(|| self.cluster.refusal())
    }

    pub fn end(&self, why: Refusal) {
        tracing::debug!(cluster = %self.cluster.id, why = why.message, "ending a stream");
        self.ended.get_or_init(|| Box::new((Instant::now(), why)));
        self.interrupt.give(Order::Finish);
    }
}

impl Moment {
    const UNIT: Duration = Duration::from_millis(500);

    fn set(&self, open: &InFlight, now: Instant) {
        self.0.store((now - open.began).div_duration_f64(Self::UNIT) as u32, Relaxed);
    }

    fn get(&self, open: &InFlight) -> Instant {
        open.began + Self::UNIT * self.0.load(Relaxed)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        table.requests.try_remove(self.key);
        if table.requests.is_empty()
            && let Some(waiter) = table.when_empty.take()
        {
            waiter.wake();
        }
    }
}
