use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{advance, sleep};

use super::*;
use crate::metrics::Metrics;
use crate::testing::fixtures;

const LIFETIME: Duration = Duration::from_secs(30);
const STALE_FOR: Duration = Duration::from_secs(300);
const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    cache: Cache<u32, u32>,
    purpose: Purpose,
    is_failing: AtomicBool,
}

/// The result of a look-up, and how long it took.
type Timed = (Result<(u32, Age), Unavailable>, Duration);

/// What becomes of a review, if one is started.
#[derive(Clone)]
struct Script {
    queued_for: Duration,
    takes: Duration,
    outcome: Result<u32, Unavailable>,
    at_most: Option<Duration>,
}

fn answering(value: u32) -> Script {
    Script { queued_for: Duration::ZERO, takes: Duration::ZERO, outcome: Ok(value), at_most: None }
}

fn down() -> Unavailable {
    Unavailable::Failed("down".into())
}

fn failing() -> Script {
    Script { outcome: Err(down()), ..answering(0) }
}

fn busy() -> Script {
    Script { queued_for: 5 * SECOND, outcome: Err(Unavailable::Busy), ..answering(0) }
}

impl Rig {
    /// A cache that has just been told that the answer is 1.
    async fn new() -> Self {
        let counters = Metrics::new(&fixtures::config(&json!({}))).unwrap().access_cache;
        let cache = Cache::new(1000.try_into().unwrap(), 1 << 20, STALE_FOR, counters);
        let rig = Self { cache, purpose: Purpose::Read, is_failing: AtomicBool::new(false) };
        rig.get(answering(1)).await.0.unwrap();
        rig
    }

    async fn get(&self, script: Script) -> Timed {
        self.get_key(0, 1, script).await
    }

    async fn get_key(&self, key: u32, size: usize, script: Script) -> Timed {
        let ask = |_: Option<&u32>, sent_at: SentAt| async move {
            sleep(script.queued_for).await;
            if script.outcome != Err(Unavailable::Busy) {
                sent_at.set(Instant::now()).unwrap();
            }
            sleep(script.takes).await;
            let value = script.outcome?;
            Ok(Verdict { value, is_permissive: true, fresh_for: LIFETIME, at_most: script.at_most })
        };
        let began = Instant::now();
        let runtime = &Handle::current();
        let backend = Backend { runtime, is_failing: &|| self.is_failing.load(Relaxed) };
        (self.cache.get(key, size, self.purpose, backend, ask).await, began.elapsed())
    }

    fn reviews(&self) -> u64 {
        self.cache.counters.misses.get()
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_renewed_early_and_nobody_waits_for_that() {
    let rig = Rig::new().await;
    advance(23 * SECOND).await;
    assert_eq!(rig.cache.peek(&0, Purpose::Read, Instant::now()), Some(1));

    advance(2 * SECOND).await;
    assert_eq!(rig.cache.peek(&0, Purpose::Read, Instant::now()), None);
    let slow = Script { takes: 2 * SECOND, ..answering(2) };
    assert_eq!(rig.get(slow).await, (Ok((1, Age::Fresh)), Duration::ZERO));
    sleep(3 * SECOND).await;
    assert_eq!((rig.cache.peek(&0, Purpose::Read, Instant::now()), rig.reviews()), (Some(2), 2));
}

#[tokio::test(start_paused = true)]
async fn misses_share_one_review_and_a_failed_one_stands_for_a_moment() {
    let rig = Rig::new().await;
    let slow = Script { takes: 3 * SECOND, ..answering(2) };
    for outcome in join_all((0..50).map(|_| rig.get_key(7, 1, slow.clone()))).await {
        assert_eq!(outcome, (Ok((2, Age::Fresh)), 3 * SECOND));
    }
    assert_eq!(rig.get_key(8, 1, failing()).await.0, Err(down()));
    assert_eq!(rig.get_key(8, 1, answering(3)).await.0, Err(down()));
    advance(RETRY_PAUSE).await;
    assert_eq!(rig.get_key(8, 1, answering(3)).await.0, Ok((3, Age::Fresh)));
    assert_eq!(rig.reviews(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_expired_answer_stands_in_through_an_outage_and_no_longer() {
    let rig = Rig::new().await;
    advance(LIFETIME).await;
    let silent = Script { takes: 5 * SECOND, ..failing() };
    assert_eq!(rig.get(silent.clone()).await, (Ok((1, Age::Stale)), PATIENCE));

    rig.is_failing.store(true, Relaxed);
    sleep(STALE_FOR - 2 * SECOND).await;
    assert_eq!(rig.get(busy()).await, (Ok((1, Age::Stale)), Duration::ZERO));
    sleep(10 * SECOND).await;
    assert_eq!(rig.get(silent).await, (Err(down()), 5 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_turn_extends_nothing() {
    let rig = Rig::new().await;
    advance(LIFETIME).await;
    assert_eq!(rig.get(busy()).await, (Err(Unavailable::Busy), 5 * SECOND));
    advance(RETRY_PAUSE).await;
    let late = Script { queued_for: 4 * SECOND, ..answering(2) };
    assert_eq!(rig.get(late).await, (Ok((2, Age::Fresh)), 4 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn not_even_an_outage_extends_an_answer_past_its_own_limit() {
    let rig = Rig::new().await;
    rig.get_key(7, 1, Script { at_most: Some(10 * SECOND), ..answering(2) }).await.0.unwrap();
    advance(10 * SECOND).await;
    assert_eq!(rig.get_key(7, 1, failing()).await.0, Err(down()));
}

#[tokio::test(start_paused = true)]
async fn the_cache_is_bounded_in_entries_and_in_bytes() {
    for (size, most) in [(1, 1000), (10 << 10, 103)] {
        let rig = Rig::new().await;
        for key in 1..3000 {
            rig.get_key(key, size, answering(1)).await.0.unwrap();
        }
        assert!((most / 2..=most).contains(&rig.cache.slots.len()), "{}", rig.cache.slots.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_waits_for_a_recent_answer_unless_there_is_an_outage() {
    let rig = Rig { purpose: Purpose::Write, ..Rig::new().await };
    assert_eq!(rig.get(answering(2)).await, (Ok((1, Age::Fresh)), Duration::ZERO));
    sleep(RECENT).await;
    assert_eq!(rig.cache.peek(&0, Purpose::Read, Instant::now()), Some(1));
    assert_eq!(rig.get(answering(2)).await.0, Ok((2, Age::Fresh)));
    sleep(RECENT).await;
    assert_eq!(rig.get(failing()).await.0, Ok((2, Age::Stale)));
}
