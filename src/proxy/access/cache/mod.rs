//! Remembered reviews: bounded, with misses merged, renewed ahead of time, and kept through an
//! outage of the management cluster.
//!
//! An expired answer stands in only while the management cluster is at fault. A review that merely
//! waits for its turn extends nothing, since a caller can keep its own queue busy.
//!
//! A connection keeps copies of the answers that let it in, each with a [`Validity`]. Using one
//! writes nothing that threads share.

use std::hash::Hash;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::RwLock;
use quick_cache::{Equivalent, Weighter};
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};

use super::request::ApiRequest;
use super::review::{SentAt, Unavailable};
use crate::metrics::CacheCounters;

/// How long the management cluster has to answer before an expired answer stands in.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a review's failure is reused before the review is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The age of the oldest answer that a write takes, so that a lost grant soon stops a caller's writes.
const RECENT: Duration = Duration::from_secs(2);
/// The part of an answer's life after which it is renewed, so that a busy caller never waits.
const RENEW_AFTER: f32 = 0.8;
/// The longest that a connection uses its copy of an answer. The limit makes it look a busy answer
/// up in the cache often enough to keep that from being evicted.
pub const COPY_LASTS: Duration = Duration::from_secs(1);

pub struct Cache<K, V> {
    slots: quick_cache::sync::Cache<K, Arc<Slot<V>>, BySize>,
    /// An entry counts as at least this large, which enforces the limit on their number.
    least_size: usize,
    stale_for: Duration,
    pub counters: CacheCounters,
    /// Grows whenever an answer that let a request in is taken back, which voids every copy.
    revision: Arc<AtomicU64>,
}

/// How long a copy of an answer may be used in place of the cache.
#[derive(Clone, Copy)]
pub struct Validity {
    revision: u64,
    /// The end for each [`Purpose`].
    until: [Instant; 2],
}

/// The runtime and the state of the reviewer behind a cache.
pub struct Backend<'a> {
    pub runtime: &'a Handle,
    /// Whether a review of this kind has just failed, and none has been answered since.
    pub is_failing: &'a (dyn Fn() -> bool + Sync),
}

/// A review's result, and how long it holds.
pub struct Verdict<V> {
    pub value: V,
    /// Whether it lets a request in. Only such an answer must be recent for a write.
    pub is_permissive: bool,
    pub fresh_for: Duration,
    /// A limit on the answer's life that holds even in an outage.
    pub at_most: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Age {
    Fresh,
    /// Past its lifetime, and used because the management cluster gave no new one.
    Stale,
}

/// What an answer is wanted for, which decides how old it may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Read,
    Write,
}

#[derive(Clone)]
struct BySize;

struct Slot<V> {
    size: usize,
    state: RwLock<SlotState<V>>,
}

struct SlotState<V> {
    answer: Option<CachedAnswer<V>>,
    /// The review in flight, or a failed one with the time until which its failure is reused.
    review: Option<(Arc<Review<V>>, Option<Instant>)>,
}

struct Review<V> {
    sent_at: SentAt,
    outcome: SetOnce<Result<V, Unavailable>>,
}

#[derive(Clone)]
struct CachedAnswer<V> {
    value: V,
    is_permissive: bool,
    for_reads: Life,
    for_writes: Life,
    usable_until: Instant,
}

#[derive(Clone, Copy)]
struct Life {
    renew_at: Instant,
    fresh_until: Instant,
}

impl<K, V> Cache<K, V>
where
    K: Clone + Eq + Hash,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(
        entries: NonZeroU32,
        bytes: usize,
        stale_for: Duration,
        counters: CacheCounters,
    ) -> Self {
        let entries = entries.get() as usize;
        let expected = entries.min(bytes >> 10);
        Self {
            slots: quick_cache::sync::Cache::with_weighter(expected, bytes as u64, BySize),
            least_size: bytes / entries,
            stale_for,
            counters,
            revision: Arc::default(),
        }
    }

    /// The cached answer, unless it is due for renewal.
    pub fn peek(
        &self,
        key: &(impl Equivalent<K> + Hash),
        purpose: Purpose,
        now: Instant,
    ) -> Option<V> {
        let value = self.find(key, |answer| now < answer.life(purpose).renew_at)?;
        self.counters.count_hit();
        Some(value)
    }

    /// The longest validity of a copy. Take it before the answer that is copied, so that no
    /// revocation can fall between the two.
    pub fn longest_validity(&self, now: Instant) -> Validity {
        Validity { revision: self.revision.load(Acquire), until: [now + COPY_LASTS; 2] }
    }

    /// Shortens `longest` to when the answer for `key` is due for renewal.
    pub fn validity(
        &self,
        key: &(impl Equivalent<K> + Hash),
        longest: Validity,
    ) -> Option<Validity> {
        let slot = self.slots.get(key)?;
        let state = slot.state.read();
        let CachedAnswer { for_reads, for_writes, .. } = state.answer.as_ref()?;
        let [read, write] = longest.until;
        Some(Validity {
            until: [read.min(for_reads.renew_at), write.min(for_writes.renew_at)],
            ..longest
        })
    }

    pub fn is_valid(&self, validity: &Validity, purpose: Purpose, now: Instant) -> bool {
        now < validity.until[purpose as usize] && validity.revision == self.revision.load(Acquire)
    }

    pub fn void_copies(&self) {
        self.revision.fetch_add(1, Release);
    }

    /// The last answer, even if only an outage would let it be used.
    pub fn last_answer(&self, key: &(impl Equivalent<K> + Hash)) -> Option<V> {
        self.find(key, |answer| Instant::now() < answer.usable_until)
    }

    /// The answer for `key`, from the cache or a review. `ask` gets the previous answer, and is
    /// called only if no review of `key` is under way. `size` is the memory of the key and its
    /// answer.
    pub async fn get<F>(
        &self,
        key: K,
        size: usize,
        purpose: Purpose,
        backend: Backend<'_>,
        ask: impl FnOnce(Option<&V>, SentAt) -> F,
    ) -> Result<(V, Age), Unavailable>
    where
        F: Future<Output = Result<Verdict<V>, Unavailable>> + Send + 'static,
    {
        let empty = || {
            let state = RwLock::new(SlotState { answer: None, review: None });
            Ok(Arc::new(Slot { size: size.max(self.least_size), state }))
        };
        let Ok::<_, std::convert::Infallible>(slot) = self.slots.get_or_insert_with(&key, empty);
        let now = Instant::now();
        let (answer, review) = {
            let mut state = slot.state.write();
            let review = match (&state.answer, &state.review) {
                (Some(answer), _) if now < answer.life(purpose).renew_at => {
                    return Ok((answer.value.clone(), Age::Fresh));
                }
                (_, Some((review, until))) if until.is_none_or(|until| now < until) => {
                    review.clone()
                }
                (answer, _) => {
                    self.counters.misses.inc();
                    let review =
                        Arc::new(Review { sent_at: SentAt::default(), outcome: SetOnce::new() });
                    let asking =
                        ask(answer.as_ref().map(|answer| &answer.value), review.sent_at.clone());
                    // Run the review in its own task, so that a caller who leaves does not cancel
                    // it for the others.
                    backend.runtime.spawn(record(
                        asking,
                        slot.clone(),
                        review.clone(),
                        self.stale_for,
                        self.revision.clone(),
                    ));
                    state.review = Some((review.clone(), None));
                    review
                }
            };
            (state.answer.clone(), review)
        };
        if let Some(answer) = answer.filter(|answer| now < answer.usable_until) {
            if now < answer.life(purpose).fresh_until {
                self.counters.count_hit();
                return Ok((answer.value, Age::Fresh));
            }
            if review.meets_outage(backend.is_failing).await && Instant::now() < answer.usable_until
            {
                self.counters.stale.inc();
                return Ok((answer.value, Age::Stale));
            }
        }
        review.outcome.wait().await.clone().map(|value| (value, Age::Fresh))
    }

    fn find(
        &self,
        key: &(impl Equivalent<K> + Hash),
        good: impl Fn(&CachedAnswer<V>) -> bool,
    ) -> Option<V> {
        let slot = self.slots.get(key)?;
        let state = slot.state.read();
        state.answer.as_ref().filter(|answer| good(answer)).map(|answer| answer.value.clone())
    }
}

impl Purpose {
    pub fn of(request: &ApiRequest) -> Self {
        if request.is_write() { Self::Write } else { Self::Read }
    }
}

impl<V> CachedAnswer<V> {
    fn life(&self, purpose: Purpose) -> Life {
        match purpose {
            Purpose::Read => self.for_reads,
            Purpose::Write => self.for_writes,
        }
    }
}

impl<V> Review<V> {
    /// Waits until it is known whether the management cluster is failing to answer this review.
    async fn meets_outage(&self, is_failing: &(dyn Fn() -> bool + Sync)) -> bool {
        let overdue = async {
            if !is_failing() {
                sleep_until(*self.sent_at.wait().await + PATIENCE).await;
            }
        };
        tokio::select! {
            biased;
            outcome = self.outcome.wait() => match outcome {
                Ok(_) => false,
                // A full queue counts as an outage only if reviews are failing, since those fill
                // the queues too.
                Err(Unavailable::Busy) => is_failing(),
                Err(_) => true,
            },
            () = overdue => true,
        }
    }
}

impl<K, V> Weighter<K, Arc<Slot<V>>> for BySize {
    fn weight(&self, _: &K, slot: &Arc<Slot<V>>) -> u64 {
        slot.size as u64
    }
}

async fn record<V: Clone>(
    asking: impl Future<Output = Result<Verdict<V>, Unavailable>>,
    slot: Arc<Slot<V>>,
    review: Arc<Review<V>>,
    stale_for: Duration,
    revision: Arc<AtomicU64>,
) {
    let outcome = asking.await;
    let now = Instant::now();
    let mut state = slot.state.write();
    match &outcome {
        &Ok(Verdict { ref value, is_permissive, fresh_for, at_most }) => {
            let after = |span: Duration| now + span.min(at_most.unwrap_or(span));
            let life = |span: Duration| Life {
                renew_at: after(span.mul_f32(RENEW_AFTER)),
                fresh_until: after(span),
            };
            if !is_permissive && state.answer.as_ref().is_some_and(|last| last.is_permissive) {
                revision.fetch_add(1, Release);
            }
            state.review = None;
            state.answer = Some(CachedAnswer {
                value: value.clone(),
                is_permissive,
                for_reads: life(fresh_for),
                for_writes: life(if is_permissive { fresh_for.min(RECENT) } else { fresh_for }),
                usable_until: after(fresh_for + stale_for),
            });
        }
        Err(_) => state.review = Some((review.clone(), Some(now + RETRY_PAUSE))),
    }
    let _ = review.outcome.set(outcome.map(|verdict| verdict.value));
}

#[cfg(test)]
mod tests;
