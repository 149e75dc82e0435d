//! The limit on connections on which no caller has authenticated yet. Each such connection holds
//! one [`AnonymousPlace`].
//!
//! There are few, and when they are all taken the oldest connection makes way. So a flood of
//! connections that never authenticate delays a real caller, but cannot keep it out.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::account::ConnectionAccount;
use crate::net::budget::Budget;

/// How long a new connection is safe from eviction: enough for a handshake and a request.
const GRACE: Duration = Duration::from_millis(500);
/// The grace of a connection whose request waits for a review, and of an agent in its handshake,
/// which may be on a slow link.
const GRACE_UNDER_REVIEW: Duration = Duration::from_secs(3);
/// How often a new connection that finds no place looks for one whose grace has run out.
const RETRY: Duration = Duration::from_millis(20);

pub struct AnonymousPlaces {
    budget: Arc<Budget>,
    free: Arc<Semaphore>,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    /// The connections that hold a place, oldest first.
    connections: BTreeMap<u64, (Instant, Weak<ConnectionAccount>)>,
    next_key: u64,
}

pub struct AnonymousPlace {
    places: Arc<AnonymousPlaces>,
    key: u64,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AnonymousPlaces {
    pub fn for_callers(budget: &Arc<Budget>) -> Arc<Self> {
        Self::new(budget, budget.max_anonymous_connections)
    }

    /// Agents have places of their own, so that a flood from the internet delays no caller.
    pub fn for_agents(budget: &Arc<Budget>) -> Arc<Self> {
        Self::new(budget, budget.max_unchecked_agents)
    }

    fn new(budget: &Arc<Budget>, count: usize) -> Arc<Self> {
        let free = Arc::new(Semaphore::new(count));
        Arc::new(Self { budget: budget.clone(), free, taken: Mutex::default() })
    }

    /// Waits for a place for a new connection.
    pub async fn admit(self: &Arc<Self>) -> Arc<ConnectionAccount> {
        loop {
            if self.free.available_permits() == 0 {
                self.evict_oldest();
            }
            if let Ok(Ok(permit)) = timeout(RETRY, self.free.clone().acquire_owned()).await {
                return self.seat(Some(permit));
            }
        }
    }

    /// Admits a connection without a place. This is for those that the kernel had accepted when the
    /// listener closed.
    pub fn admit_at_once(self: &Arc<Self>) -> Arc<ConnectionAccount> {
        self.seat(None)
    }

    fn seat(self: &Arc<Self>, permit: Option<OwnedSemaphorePermit>) -> Arc<ConnectionAccount> {
        let mut taken = self.taken.lock();
        let key = taken.next_key;
        taken.next_key += 1;
        let place = AnonymousPlace { places: self.clone(), key, _permit: permit };
        let account = Arc::new(ConnectionAccount::new(self.budget.anonymous_connection(), place));
        taken.connections.insert(key, (Instant::now(), Arc::downgrade(&account)));
        account
    }

    fn evict_oldest(&self) {
        let mut after = 0;
        // The lock is not held between steps, since dropping a connection's account takes it.
        while let Some((key, age, account)) = self.oldest_from(after)
            && age >= GRACE
        {
            after = key + 1;
            let Some(account) = account.upgrade() else { continue };
            if age >= GRACE_UNDER_REVIEW || !account.is_under_review() {
                self.taken.lock().connections.remove(&key);
                self.budget.count_eviction();
                return account.evict();
            }
        }
    }

    fn oldest_from(&self, key: u64) -> Option<(u64, Duration, Weak<ConnectionAccount>)> {
        let taken = self.taken.lock();
        let (key, (since, account)) = taken.connections.range(key..).next()?;
        Some((*key, since.elapsed(), account.clone()))
    }
}

impl Drop for AnonymousPlace {
    fn drop(&mut self) {
        self.places.taken.lock().connections.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::config::Limits;
    use crate::net::budget::Capacity;

    /// A budget with room for three anonymous connections.
    fn places() -> (Arc<Budget>, Arc<AnonymousPlaces>) {
        let capacity = Capacity { memory: 1 << 30, descriptors: 110 };
        let budget = Arc::new(Budget::new(capacity, &Limits::default()));
        assert_eq!(budget.max_anonymous_connections, 3);
        (budget.clone(), AnonymousPlaces::for_callers(&budget))
    }

    /// A connection that stays until it is evicted.
    async fn connect(places: &Arc<AnonymousPlaces>) -> Weak<ConnectionAccount> {
        let account = places.admit().await;
        let weak = Arc::downgrade(&account);
        tokio::spawn(async move { poll_fn(|cx| account.poll_evicted(cx)).await });
        weak
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_makes_way_once_its_grace_is_over_unless_it_awaits_a_review() {
        let (_, places) = places();
        let began = Instant::now();
        let reviewed = connect(&places).await;
        let second = connect(&places).await;
        let third = connect(&places).await;
        let _review = reviewed.upgrade().unwrap().begin_review();
        assert_eq!(began.elapsed(), Duration::ZERO);

        connect(&places).await;
        assert_eq!(began.elapsed(), GRACE);
        assert_eq!([&reviewed, &second, &third].map(|c| c.strong_count() > 0), [true, false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_authenticates_gives_up_its_place_and_is_never_evicted() {
        let (budget, places) = places();
        let began = Instant::now();
        let known = connect(&places).await;
        known.upgrade().unwrap().adopt([1; 32], &budget).unwrap();
        for _ in 0..3 {
            connect(&places).await;
        }
        assert_eq!(began.elapsed(), Duration::ZERO);
        for _ in 0..30 {
            connect(&places).await;
        }
        assert_eq!((known.strong_count(), budget.evictions()), (1, 30));
    }
}
