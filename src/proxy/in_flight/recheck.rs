//! Checking the caller and the grant of each open stream again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, stream};
use tokio::task::yield_now;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::pace::Pace;
use super::{InFlight, InFlightTables};
use crate::proxy::access::{Authority, Recheck};
use crate::util::digest::Digest;

const CONCURRENT_PER_USER: usize = 32;
/// The streams of one user that are checked before the thread turns to its sockets again.
const SLICE: usize = 8;

impl InFlightTables {
    /// Rechecks every stream at each interval. Each user has its own rounds, so one whose reviews
    /// are slow delays no other.
    pub(super) async fn recheck_forever(&self, authority: &impl Authority) {
        let mut ticks = interval_at(Instant::now() + self.recheck_interval, self.recheck_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut rounds = FuturesUnordered::new();
        let mut in_round = HashSet::new();
        loop {
            tokio::select! {
                Some(user) = rounds.next() => drop(in_round.remove(&user)),
                _ = ticks.tick() => {
                    self.quotas.forget_unused_records();
                    for (user, streams) in self.by_user().await {
                        if in_round.insert(user) {
                            rounds.push(self.recheck_all(user, streams, authority));
                        }
                    }
                }
            }
        }
    }

    async fn by_user(&self) -> HashMap<Digest, Vec<Arc<InFlight>>> {
        let mut by_user = HashMap::<_, Vec<_>>::new();
        self.walk(|open| {
            by_user.entry(*open.grant.caller().user_key()).or_default().push(open.clone())
        })
        .await;
        by_user
    }

    /// Rechecks one user's streams, and returns `user` to say whose round has ended.
    async fn recheck_all(
        &self,
        user: Digest,
        streams: Vec<Arc<InFlight>>,
        authority: &impl Authority,
    ) -> Digest {
        let recheck = |open: Arc<InFlight>| async move {
            if open.ended.get().is_none() {
                self.record(&open, authority.recheck(&open.grant, &open.cluster).await);
            }
        };
        let pace = Pace::new(streams.len(), self.recheck_interval / 2);
        let paced = stream::iter(streams).enumerate().then(|(index, open)| async move {
            if index % SLICE == 0 && index >= pace.due() {
                yield_now().await;
            }
            open
        });
        paced.for_each_concurrent(CONCURRENT_PER_USER, recheck).await;
        user
    }

    fn record(&self, open: &InFlight, outcome: Recheck) {
        let now = Instant::now();
        match outcome {
            // Not counted as a check, so the sweep ends the stream if this goes on.
            Recheck::Postponed => return,
            Recheck::Confirmed => open.confirmed.set(open, now),
            Recheck::Stale => {}
            // In an outage, keep the stream for `staleAnswersFor`, even if the cache has evicted
            // its answer.
            Recheck::Unanswered(_) if now < open.confirmed.get(open) + self.stale_answers_for => {}
            Recheck::Unanswered(why) | Recheck::Refused(why) => open.end(why),
        }
        open.checked.set(open, now);
        // The grant may now rest on other conditions, which the sweep has not seen.
        open.swept_revision.store(0, Relaxed);
    }
}
