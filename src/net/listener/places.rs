//! A limited number of places for connections on which nobody has authenticated yet.
//!
//! When all are taken a newcomer waits, and addresses take turns. A connection makes way only once
//! it has had more time than any honest one needs. An address with several such connections is then
//! distrusted, and gets so little time that a flood from there passes quickly. So do all addresses,
//! during a flood from many.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{self, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use crate::net::budget::Budget;

/// How long a connection is safe from eviction. It allows for a client that has thousands of
/// handshakes under way.
const GRACE: EvictionGrace =
    EvictionGrace { usual: Duration::from_secs(3), held_up: Duration::from_secs(10) };
const DISTRUSTED_GRACE: EvictionGrace =
    EvictionGrace { usual: Duration::from_millis(750), held_up: Duration::from_secs(3) };
/// How long evictions are remembered after the last.
const DISTRUST: Duration = Duration::from_secs(10);
/// The evictions after which one address is distrusted, and those of other addresses after which all are.
const EVICTIONS_OF_ONE: u32 = 8;
const EVICTIONS_OF_MANY: u32 = 64;
/// How often the first waiter looks for a connection whose grace has run out.
const RETRY: Duration = Duration::from_millis(20);

struct EvictionGrace {
    usual: Duration,
    /// For a connection that is waiting for the proxy.
    held_up: Duration,
}

#[derive(Default)]
struct Evictions(Option<(u32, Instant)>);

pub struct Places {
    budget: Arc<Budget>,
    free: Arc<Semaphore>,
    /// The queue of each address's first waiter. Whoever holds this makes room.
    queue: sync::Mutex<()>,
    addresses: Mutex<HashMap<IpAddr, FromAddress>>,
    /// From addresses that were not distrusted by themselves.
    evictions: Mutex<Evictions>,
}

/// The connections from one address, for as long as there are any.
#[derive(Default)]
struct FromAddress {
    /// Each [`Place`] refers to this, and waits its turn on it.
    queue: Arc<sync::Mutex<()>>,
    /// Those that are seated and not evicted, oldest first.
    seated: BTreeMap<u64, (Instant, Arc<Occupant>)>,
    next_key: u64,
    evictions: Evictions,
}

/// What a seated connection and its [`Places`] tell each other.
#[derive(Default)]
pub struct Occupant {
    is_held_up: AtomicBool,
    is_evicted: AtomicBool,
    task: AtomicWaker,
}

pub struct Place {
    pub occupant: Arc<Occupant>,
    places: Arc<Places>,
    address: IpAddr,
    queue: Arc<sync::Mutex<()>>,
    seat: Option<(u64, OwnedSemaphorePermit)>,
}

impl Places {
    pub fn new(budget: &Arc<Budget>, count: usize) -> Arc<Self> {
        let (free, (queue, addresses, evictions)) =
            (Semaphore::new(count.max(1)).into(), Default::default());
        Arc::new(Self { budget: budget.clone(), free, queue, addresses, evictions })
    }

    /// Waits for a place for a connection from `peer`.
    pub async fn take(self: &Arc<Self>, peer: IpAddr) -> Place {
        let address = match peer.to_canonical() {
            // One IPv6 host has a whole /64 to itself.
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        };
        let queue = self.addresses.lock().entry(address).or_default().queue.clone();
        let mut place =
            Place { occupant: Arc::default(), places: self.clone(), address, queue, seat: None };
        let permit = {
            let _first_of_address = place.queue.lock().await;
            let _first = self.queue.lock().await;
            loop {
                if self.free.available_permits() == 0 {
                    self.evict_one();
                }
                if let Ok(Ok(permit)) = timeout(RETRY, self.free.clone().acquire_owned()).await {
                    break permit;
                }
            }
        };
        let mut addresses = self.addresses.lock();
        let from = addresses.entry(address).or_default();
        from.next_key += 1;
        from.seated.insert(from.next_key, (Instant::now(), place.occupant.clone()));
        place.seat = Some((from.next_key, permit));
        place
    }

    /// Evicts a connection whose grace has run out, from the address that has the most places.
    fn evict_one(&self) {
        let (mut addresses, now) = (self.addresses.lock(), Instant::now());
        let mut evictions = self.evictions.lock();
        let distrusts_all = evictions.count(now) >= EVICTIONS_OF_MANY;
        let overdue = addresses
            .values_mut()
            .filter_map(|from| Some((from.overdue(distrusts_all, now)?, from)));
        if let Some((key, from)) = overdue.max_by_key(|(_, from)| from.seated.len())
            && let Some((_, occupant)) = from.seated.remove(&key)
        {
            if from.evictions.add(now) <= EVICTIONS_OF_ONE {
                evictions.add(now);
            }
            self.budget.count_eviction();
            occupant.is_evicted.store(true, Relaxed);
            occupant.task.wake();
        }
    }
}

impl Evictions {
    fn count(&self, now: Instant) -> u32 {
        self.0.filter(|(_, last)| now - *last < DISTRUST).map_or(0, |(count, _)| count)
    }

    /// Returns the new count.
    fn add(&mut self, now: Instant) -> u32 {
        let count = self.count(now).saturating_add(1);
        self.0 = Some((count, now));
        count
    }
}

impl FromAddress {
    fn overdue(&self, distrusts_all: bool, now: Instant) -> Option<u64> {
        let is_distrusted = distrusts_all || self.evictions.count(now) >= EVICTIONS_OF_ONE;
        let grace = if is_distrusted { DISTRUSTED_GRACE } else { GRACE };
        let mut old = self.seated.iter().take_while(|(_, (since, _))| now - *since >= grace.usual);
        let found = old.find(|(_, (since, it))| !it.is_held_up() || now - *since >= grace.held_up);
        found.map(|(key, _)| *key)
    }
}

impl Occupant {
    /// Says whether the connection is waiting for the proxy, as for a review.
    pub(super) fn set_held_up(&self, is_held_up: bool) {
        self.is_held_up.store(is_held_up, Relaxed);
        if !is_held_up {
            self.task.wake();
        }
    }

    pub(super) fn is_held_up(&self) -> bool {
        self.is_held_up.load(Relaxed)
    }

    /// `cx` is also woken when the connection is no longer held up.
    pub(super) fn poll_evicted(&self, cx: &Context<'_>) -> Poll<io::Error> {
        self.task.register(cx.waker());
        if !self.is_evicted.load(Relaxed) {
            return Poll::Pending;
        }
        Poll::Ready(io::Error::other("it did not authenticate in time"))
    }

    pub async fn unless_evicted<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = io::Result<T>>>,
    ) -> io::Result<T> {
        poll_fn(|cx| match self.poll_evicted(cx) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
            Poll::Pending => work.as_mut().poll(cx),
        })
        .await
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut addresses = self.places.addresses.lock();
        let Some(from) = addresses.get_mut(&self.address) else { return };
        if let Some((key, _)) = &self.seat {
            from.seated.remove(key);
        }
        // Let go of the queue under the lock, so that the last place of an address knows that it is.
        drop(std::mem::take(&mut self.queue));
        if Arc::strong_count(&from.queue) == 1 {
            addresses.remove(&self.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use serde_json::json;
    use tokio::task::JoinHandle;
    use tokio::time::sleep;

    use super::*;
    use crate::testing::fixtures;

    fn three_places() -> Arc<Places> {
        Places::new(&fixtures::budget(&fixtures::config(&json!({}))), 3)
    }

    /// A connection that stays for `stay`, unless it is evicted. Gives the time at which it got its
    /// place, and whether it was evicted.
    fn visit(places: &Arc<Places>, peer: &str, stay: Duration) -> JoinHandle<(Instant, bool)> {
        let (places, peer) = (places.clone(), peer.parse().unwrap());
        tokio::spawn(async move {
            let place = places.take(peer).await;
            let seated_at = Instant::now();
            (seated_at, timeout(stay, poll_fn(|cx| place.occupant.poll_evicted(cx))).await.is_ok())
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_of_slow_but_honest_connections_waits_and_loses_none() {
        let places = three_places();
        let crowd = (0..300).map(|_| visit(&places, "192.0.2.1", Duration::from_secs(2)));
        assert!(join_all(crowd).await.into_iter().all(|visit| !visit.unwrap().1));
        assert!(places.addresses.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_passes_quickly_and_another_address_goes_ahead_of_it() {
        let (places, began) = (three_places(), Instant::now());
        for host in 0..60 {
            visit(&places, &format!("2001:db8::{host}"), Duration::from_hours(1));
        }
        let behind = visit(&places, "2001:db8::ffff", Duration::ZERO);
        let other = visit(&places, "192.0.2.1", Duration::from_secs(2));

        let (seated_at, was_evicted) = other.await.unwrap();
        assert_eq!((seated_at - began, was_evicted), (GRACE.usual, false));
        let most = GRACE.usual * 4 + DISTRUSTED_GRACE.usual * 60 / 3;
        assert!(behind.await.unwrap().0 - began < most);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_from_many_addresses_passes_quickly_too() {
        let (places, began) = (three_places(), Instant::now());
        let flood =
            (0..240).map(|host| visit(&places, &format!("192.0.2.{host}"), Duration::from_mins(5)));
        let last = Vec::from_iter(flood).pop().unwrap().await.unwrap().0;
        assert!(last - began < (GRACE.usual * 72 + DISTRUSTED_GRACE.usual * 180) / 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_waits_for_the_proxy_has_longer() {
        let (places, began) = (three_places(), Instant::now());
        let mut seated = Vec::new();
        for _ in 0..3 {
            seated.push(places.take([192, 0, 2, 1].into()).await);
            seated.last().unwrap().occupant.set_held_up(true);
            sleep(RETRY).await;
        }
        visit(&places, "192.0.2.2", Duration::ZERO);
        poll_fn(|cx| seated[0].occupant.poll_evicted(cx)).await;
        assert_eq!((began.elapsed(), places.budget.evictions()), (GRACE.held_up, 1));
    }
}
