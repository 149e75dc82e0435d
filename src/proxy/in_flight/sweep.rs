//! The rounds that end streams. They run off the data path, so a request sets no timer of its own.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Authority, InFlight, Streams};
use crate::model::{Failure, Refusal, Verb};
use crate::net::wire::Order;

const SWEEP: Duration = Duration::from_millis(500);
/// How long a stream has to end cleanly before it is reset.
const FINISH_GRACE: Duration = Duration::from_secs(2);

impl Streams {
    /// Sweeps and rechecks the open streams for ever.
    pub async fn supervise(&self, authority: &impl Authority) {
        let sweeps = async {
            let turns = RandomState::new();
            let mut reviews_failed_at = Instant::now();
            loop {
                sleep(SWEEP).await;
                let now = Instant::now();
                if authority.are_reviews_failing() {
                    reviews_failed_at = now;
                }
                for open in self.snapshot() {
                    self.sweep(&open, now, reviews_failed_at, &turns);
                }
            }
        };
        tokio::join!(sweeps, self.recheck_forever(authority));
    }

    fn sweep(
        &self,
        open: &InFlight,
        now: Instant,
        reviews_failed_at: Instant,
        turns: &RandomState,
    ) {
        let tick = |sweeps: u32| (sweeps > 0).then(|| sweeps.saturating_add(1));
        let unread_for = open.unread_for.fetch_update(Relaxed, Relaxed, tick).unwrap_or(0);
        let is_stalled = SWEEP * unread_for.saturating_sub(1) >= self.stall_timeout;
        match open.ended.get() {
            Some(ended) if now >= ended.0 + FINISH_GRACE => open.interrupt.give(Order::Abort),
            _ if is_stalled => open.interrupt.give(Order::Abort),
            Some(_) => {}
            None => {
                // Each watch has a fixed, random turn within any period that watches are spread over.
                let turn = turns.hash_one(std::ptr::from_ref(open)) as f64 / u64::MAX as f64;
                if let Some(why) = self.reason_to_end(open, now, reviews_failed_at, turn) {
                    open.end(why);
                }
            }
        }
    }

    fn reason_to_end(
        &self,
        open: &InFlight,
        now: Instant,
        reviews_failed_at: Instant,
        turn: f64,
    ) -> Option<Refusal> {
        if open.grant.request().verb == Verb::Watch && open.cluster.replaced_at() > Some(open.began)
        {
            return Some(open.cluster.foreign_version());
        }
        if let Some(why) = open.cluster.revocation(open.pool.get()) {
            return Some(why);
        }
        if let Err(why) = open.grant.check_conditions(&open.cluster) {
            return Some(why);
        }
        if open.grant.request().is_stream()
            && open.mode != open.cluster.mode_for(open.grant.caller().identity())
        {
            let why = "the cluster's labels have changed as whom this caller reaches it";
            return Some(Failure::NotReady.because(why));
        }
        // End a stream whose check is overdue, or a caller could put it off by keeping its own
        // reviews slow.
        if now >= open.checked.get(open).max(reviews_failed_at) + self.recheck_deadline {
            let why = "this caller has more reviews waiting than can be answered in time";
            return Some(Failure::AuthUnavailable.because(why));
        }
        let Some(pool) = open.pool.get() else {
            // A proxied request has no deadline, since a workload may take an upload or hold a long
            // poll for any time.
            let is_late =
                now >= open.began + self.response_timeout && !open.grant.request().is_proxied();
            if !is_late {
                return None;
            }
            let id = &open.cluster.id;
            let why = format!("cluster {id} did not answer within upstream.responseTimeout");
            return Some(Failure::Unreachable.because(why));
        };
        // A drain or a retired pool ends only watches, since no other stream can resume.
        if open.grant.request().verb != Verb::Watch {
            return None;
        }
        let is_due = |(start, period): (Instant, Duration)| now >= start + period.mul_f64(turn);
        if self.drain.get().copied().is_some_and(is_due) {
            return Some(Failure::NotReady.because("fleetgate is shutting down"));
        }
        let is_retired = pool.retired_at().is_some_and(|start| is_due((start, self.retire_over)));
        is_retired.then(|| Failure::Unreachable.because("the cluster's endpoint was replaced"))
    }
}
