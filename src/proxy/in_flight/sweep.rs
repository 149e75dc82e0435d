//! The sweep: a periodic pass over a thread's requests that ends those which are revoked, stalled,
//! late or draining, so that a request sets no timer of its own.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::pace::Pace;
use super::{InFlight, InFlightTables};
use crate::model::{Failure, Refusal, Verb};
use crate::net::wire::Order;
use crate::proxy::access::Authority;
use crate::proxy::locked;

const SWEEP: Duration = Duration::from_millis(500);
/// How long a stream has to end cleanly before it is reset.
const FINISH_GRACE: Duration = Duration::from_secs(2);
/// How long a write that was admitted before a lock may go on without an answer.
const WRITE_GRACE: Duration = Duration::from_secs(1);
/// The requests that are looked at before the thread turns to its sockets again.
const SLICE: usize = 64;

impl InFlightTables {
    /// Sweeps and rechecks the calling thread's streams for ever.
    pub async fn supervise(&self, authority: &impl Authority) {
        let sweeps = async {
            // When reviews were last seen to be failing.
            let mut outage_at = Instant::now();
            let mut ticks = interval_at(Instant::now() + SWEEP, SWEEP);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let now = Instant::now();
                if authority.are_reviews_failing() {
                    outage_at = now;
                }
                self.walk(|open| self.sweep(open, now, outage_at)).await;
            }
        };
        tokio::join!(sweeps, self.recheck_forever(authority));
    }

    /// Visits the calling thread's requests in slices, so that a large table delays no request.
    pub(super) async fn walk(&self, mut visit: impl FnMut(&Arc<InFlight>)) {
        let table = self.tables.own();
        let size = table.lock().requests.capacity();
        let pace = Pace::new(size, SWEEP / 2);
        let mut done = 0;
        while done < size && !table.lock().requests.is_empty() {
            let slice = done..pace.due().max(done + SLICE).min(size);
            done = slice.end;
            {
                let requests = &table.lock().requests;
                slice.filter_map(|key| requests.get(key)).for_each(&mut visit);
            }
            yield_now().await;
        }
    }

    fn sweep(&self, open: &InFlight, now: Instant, outage_at: Instant) {
        let tick = |sweeps: u32| (sweeps > 0).then(|| sweeps.saturating_add(1));
        let unread_for = open.unread_for.fetch_update(Relaxed, Relaxed, tick).unwrap_or(0);
        let is_stalled = SWEEP * unread_for.saturating_sub(1) >= self.stall_timeout;
        match open.ended.get() {
            Some(ended) if now >= ended.0 + FINISH_GRACE => open.interrupt.give(Order::Abort),
            _ if is_stalled => open.interrupt.give(Order::Abort),
            Some(_) => {}
            None => {
                let why =
                    ended_by_cluster(open).or_else(|| self.ended_by_time(open, now, outage_at));
                why.into_iter().for_each(|why| open.end(why));
            }
        }
    }

    fn ended_by_time(&self, open: &InFlight, now: Instant, outage_at: Instant) -> Option<Refusal> {
        // End a stream whose check is overdue, or a caller could put it off by keeping its own
        // reviews slow.
        if now >= open.checked.get(open).max(outage_at) + self.recheck_deadline {
            let why = "this caller has more reviews waiting than can be answered in time";
            return Some(Failure::AuthUnavailable.because(why));
        }
        let Some(pool) = open.pool() else {
            // A proxied request has no deadline, since a workload may take an upload or hold a long
            // poll for any time.
            if now < open.began + self.response_timeout || open.api().is_proxied() {
                return None;
            }
            let id = &open.cluster.id;
            let why = format!("cluster {id} did not answer within upstream.responseTimeout");
            return Some(Failure::Unreachable.because(why));
        };
        // A drain or a retired pool ends only watches, since no other stream can resume.
        if open.api().verb != Verb::Watch {
            return None;
        }
        let turn = || self.turns.hash_one(std::ptr::from_ref(open)) as f64 / u64::MAX as f64;
        let is_due = |(start, period): (Instant, Duration)| now >= start + period.mul_f64(turn());
        if self.drain.get().copied().is_some_and(is_due) {
            return Some(Failure::NotReady.because("fleetgate is shutting down"));
        }
        let is_retired = pool.retired_at().is_some_and(|start| is_due((start, self.retire_over)));
        is_retired.then(|| Failure::Unreachable.because("the cluster's endpoint was replaced"))
    }
}

/// Why the state of its cluster ends a request, if it does. Most checks are skipped until the
/// cluster's revision changes or the request is rechecked.
fn ended_by_cluster(open: &InFlight) -> Option<Refusal> {
    let (cluster, revision) = (&open.cluster, open.cluster.revision());
    if let Err(why) = cluster.check_served() {
        return Some(why);
    }
    if open.swept_revision.load(Relaxed) == revision {
        return None;
    }
    if open.api().verb == Verb::Watch && cluster.replaced_at() > Some(open.began) {
        return Some(cluster.foreign_version());
    }
    let (pool, spec) = (open.pool(), cluster.spec());
    if let Some(why) = cluster.revocation(pool).or_else(|| open.grant.check_conditions(&spec).err())
    {
        return Some(why);
    }
    // A write that is answered, or is about to be, is left to tell its caller the outcome.
    let is_finishing = open.api().is_write()
        && !open.api().is_stream()
        && (pool.is_some() || open.began.elapsed() < WRITE_GRACE);
    let lock = locked::denial(&cluster.locks(), &cluster.id, open.grant.caller(), open.api());
    if let Ok(Some(why)) = lock
        && !is_finishing
    {
        return Some(why);
    }
    if open.api().is_stream() && open.mode != spec.modes.of(open.grant.caller().identity()) {
        let why = "the cluster's labels have changed as whom this caller reaches it";
        return Some(Failure::NotReady.because(why));
    }
    // Whether the request is revoked depends on its pool, so skip this revision in later sweeps
    // only if the pool is already known.
    if pool.is_some() {
        open.swept_revision.store(revision, Relaxed);
    }
    None
}
