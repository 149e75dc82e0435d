//! Every request in flight, so that any of them can be ended from outside.

mod quotas;
mod recheck;
mod sweep;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use thread_local::ThreadLocal;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use recheck::Authority;

use crate::cluster::registry::Cluster;
use crate::config::{Config, IdentityMode};
use crate::metrics::{Counted, Tally, Traffic};
use crate::model::Refusal;
use crate::net::budget::{Account, Budget, Charge, Need};
use crate::net::upstream::Pool;
use crate::net::wire::{Interrupt, Order};
use crate::proxy::access::Grant;
use crate::proxy::audit;
use quotas::{Admission, Permit};

/// A GOAWAY must arrive before a watch ends, or the next watch is sent on the dying connection.
const GOAWAY_LEAD: Duration = Duration::from_millis(250);

pub struct Streams {
    /// A table for each data thread, which only that thread and the sweep lock.
    tables: ThreadLocal<Arc<Mutex<Table>>>,
    admission: Admission,
    /// When the drain begins, and the period to spread it over.
    drain: SetOnce<(Instant, Duration)>,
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
    /// The task that waits in [`Streams::all_ended`].
    when_empty: Option<Waker>,
}

/// A request in flight, as its own task and the sweep both see it.
pub struct InFlight {
    pub grant: Grant,
    pub cluster: Arc<Cluster>,
    /// As whom the request reaches the cluster.
    pub mode: IdentityMode,
    pub interrupt: Arc<Interrupt>,
    pub began: Instant,
    pub tally: Arc<Tally>,
    /// The bytes of each body so far, for the audit line.
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
    /// The pool that the request went through, once the cluster has answered.
    pool: OnceLock<Arc<Pool>>,
    /// Zero while waiting for the cluster. Otherwise, one more than the sweeps for which the
    /// caller has left the last chunk unread.
    unread_for: AtomicU32,
    checked: Moment,
    /// When the management cluster last confirmed the caller and its grant.
    confirmed: Moment,
    ended: OnceLock<Box<(Instant, Refusal)>>,
}

/// A time in a stream's life, in half seconds from its start, since there are many streams.
#[derive(Default)]
struct Moment(AtomicU32);

/// Holds a request's quota, memory, audit entry and place in the table until its reply's body ends.
pub struct Guard {
    open: Arc<InFlight>,
    table: Arc<Mutex<Table>>,
    key: usize,
    _permit: Permit,
    /// The memory of the request's head and body, on the account of its caller on its cluster.
    pub charge: Charge,
    /// A stream's places in the counts of its cluster and of its caller.
    _counted: Option<[Counted; 2]>,
    _upload: Option<AbortOnDropHandle<()>>,
    audit: Option<Box<audit::AuditEntry>>,
}

impl Streams {
    pub fn new(config: &Config, budget: Arc<Budget>, traffic: Arc<Traffic>) -> Self {
        let recheck_interval = config.authorization.recheck_interval.get();
        Self {
            tables: ThreadLocal::new(),
            admission: Admission::new(&config.limits, budget, traffic),
            drain: SetOnce::new(),
            stall_timeout: config.timeouts.stall.get(),
            response_timeout: config.upstream.response_timeout.get(),
            retire_over: config.upstream.retire_over.get(),
            recheck_interval,
            // A token's review and a grant's may each wait in two queues, and then for the answer.
            recheck_deadline: recheck_interval + 6 * config.management.timeout.get(),
            stale_answers_for: config.management.stale_answers_for.get(),
        }
    }

    /// Checks the request's quotas and memory, and enters it in the table. `size` is its head and
    /// body.
    pub fn admit(
        &self,
        grant: Grant,
        cluster: Arc<Cluster>,
        size: usize,
        now: Instant,
    ) -> Result<Guard, Refusal> {
        // Read the mode before the conditions, one of which may be that very mode.
        let mode = cluster.mode_for(grant.caller().identity());
        grant.check_conditions(&cluster)?;
        let permit = self.admission.admit(&grant, now)?;
        let charge = permit.memory().charge(size, Need::NewWork)?;
        let tally = permit.tally().clone();
        tally.count_request();
        let count = || [cluster.counters.streams.count(), tally.count_stream()];
        let counted = grant.request().is_stream().then(count);
        let open = Arc::new(InFlight {
            grant,
            cluster,
            mode,
            interrupt: Arc::default(),
            began: now,
            tally,
            request_bytes: AtomicU64::new(0),
            response_bytes: AtomicU64::new(0),
            pool: OnceLock::new(),
            unread_for: AtomicU32::new(0),
            checked: Moment::default(),
            confirmed: Moment::default(),
            ended: OnceLock::new(),
        });
        let table = self.tables.get_or_default().clone();
        let key = table.lock().requests.insert(open.clone());
        Ok(Guard {
            open,
            table,
            key,
            _permit: permit,
            charge,
            _counted: counted,
            _upload: None,
            audit: None,
        })
    }

    /// Ends the watches, spread over `period` so that they do not all come back at once.
    pub fn drain(&self, period: Duration) {
        let _ = self.drain.set((Instant::now() + GOAWAY_LEAD, period));
    }

    /// Ends every request that is still in flight.
    pub fn end_all(&self, why: &Refusal) {
        self.snapshot().iter().for_each(|open| open.end(why.clone()));
    }

    /// Resolves when the first watches of a drain are due to end.
    pub async fn draining(&self) {
        sleep_until(self.drain.wait().await.0).await;
    }

    /// Resolves when no request is in flight.
    pub async fn all_ended(&self) {
        poll_fn(|cx| {
            for table in &self.tables {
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

    pub fn count(&self) -> usize {
        self.tables.iter().map(|table| table.lock().requests.len()).sum()
    }

    fn snapshot(&self) -> Vec<Arc<InFlight>> {
        let mut all = Vec::new();
        for table in &self.tables {
            all.extend(table.lock().requests.iter().map(|(_, open)| open.clone()));
        }
        all
    }
}

impl InFlight {
    pub fn count_request_bytes(&self, bytes: usize) {
        self.request_bytes.fetch_add(bytes as u64, Relaxed);
        self.tally.count_request_bytes(bytes as u64);
    }

    pub fn count_response_bytes(&self, bytes: usize) {
        self.response_bytes.fetch_add(bytes as u64, Relaxed);
        self.tally.count_response_bytes(bytes as u64);
    }

    pub fn request_bytes(&self) -> u64 {
        self.request_bytes.load(Relaxed)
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

    /// The refusal for a request that has had its order to finish.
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

impl Guard {
    pub fn account(&self) -> &Arc<Account> {
        self.charge.account()
    }

    pub fn open(&self) -> &Arc<InFlight> {
        &self.open
    }

    pub fn answered(&mut self, pool: Arc<Pool>, upload: Option<AbortOnDropHandle<()>>) {
        self.open.pool.get_or_init(|| pool);
        self._upload = upload;
    }

    /// Takes the audit line along, to log it with the bodies' sizes when the reply ends.
    pub fn log_at_end(&mut self, audit: Option<Box<audit::AuditEntry>>) {
        self.audit = audit;
    }

    pub fn note_reply_chunk(&mut self, chunk: &[u8]) {
        self.open.count_response_bytes(chunk.len());
        if let Some(entry) = &mut self.audit {
            entry.see_reply_chunk(chunk);
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(entry) = &mut self.audit {
            entry.set_request_bytes(self.open.request_bytes());
            entry.set_response_bytes(self.open.response_bytes.load(Relaxed));
        }
        let mut table = self.table.lock();
        table.requests.try_remove(self.key);
        if table.requests.is_empty()
            && let Some(waiter) = table.when_empty.take()
        {
            waiter.wake();
        }
    }
}
