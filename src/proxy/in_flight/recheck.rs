//! Checking the caller and the grant of each open stream again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, stream};
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{InFlight, Streams};
use crate::cluster::registry::Cluster;
use crate::proxy::access::{Access, Grant, Recheck};
use crate::util::digest::Digest;

const CONCURRENT_PER_USER: usize = 32;

/// Decides whether an open stream may go on. Tests replace it.
pub trait Authority: Sync {
    fn recheck(&self, grant: &Grant, cluster: &Cluster) -> impl Future<Output = Recheck> + Send;
    fn are_reviews_failing(&self) -> bool;
}

impl Authority for Access {
    fn recheck(&self, grant: &Grant, cluster: &Cluster) -> impl Future<Output = Recheck> + Send {
        self.recheck(grant, cluster)
    }

    fn are_reviews_failing(&self) -> bool {
        self.are_reviews_failing()
    }
}

impl Streams {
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
                    self.admission.prune();
                    for (user, streams) in self.by_user() {
                        if in_round.insert(user) {
                            rounds.push(self.recheck_all(user, streams, authority));
                        }
                    }
                }
            }
        }
    }

    fn by_user(&self) -> HashMap<Digest, Vec<Arc<InFlight>>> {
        let mut by_user = HashMap::<_, Vec<_>>::new();
        for open in self.snapshot() {
            by_user.entry(*open.grant.caller().account()).or_default().push(open);
        }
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
            consume_budget().await;
            if open.ended.get().is_none() {
                self.record(&open, authority.recheck(&open.grant, &open.cluster).await);
            }
        };
        stream::iter(streams).for_each_concurrent(CONCURRENT_PER_USER, recheck).await;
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
    }
}
