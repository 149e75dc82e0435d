//! A data thread under a heavy load of small requests naps before it waits for its sockets.
//!
//! Such a thread would otherwise wake for each request and each reply, and spend two fifths of its time
//! on system calls that carry one of them each. After a nap, one call carries several. The nap is far
//! shorter than an API server takes to answer, and a thread with a light load never takes it.

use std::cell::RefCell;
use std::time::{Duration, Instant};

const NAP: Duration = Duration::from_micros(100);
/// The load is judged anew this often.
const PERIOD: Duration = Duration::from_millis(10);
/// Below this many requests a second, a nap would seldom gather two.
const BUSY_RATE: f32 = 6000.0;
/// With fewer requests at once, their callers would send the next only after the nap.
const BUSY_AT_ONCE: u32 = 16;

thread_local! {
    static LOAD: RefCell<ThreadLoad> = RefCell::new(ThreadLoad::new(Instant::now()));
}

/// Counts a request towards its thread's load until it has its answer.
pub struct Unanswered(());

struct ThreadLoad {
    unanswered: u32,
    is_heavy: bool,
    /// When the present period began, its requests, and the most that were unanswered at once.
    began: Instant,
    requests: u32,
    peak: u32,
}

pub(super) fn take_if_busy() {
    if LOAD.with_borrow_mut(|load| load.is_heavy(Instant::now())) {
        std::thread::sleep(NAP);
    }
}

impl Unanswered {
    pub fn count() -> Self {
        LOAD.with_borrow_mut(ThreadLoad::add);
        Self(())
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        LOAD.with_borrow_mut(|load| load.unanswered = load.unanswered.saturating_sub(1));
    }
}

impl ThreadLoad {
    fn new(began: Instant) -> Self {
        Self { unanswered: 0, is_heavy: false, began, requests: 0, peak: 0 }
    }

    fn add(&mut self) {
        self.unanswered += 1;
        self.requests = self.requests.saturating_add(1);
        self.peak = self.peak.max(self.unanswered);
    }

    fn is_heavy(&mut self, now: Instant) -> bool {
        let elapsed = now - self.began;
        if elapsed >= PERIOD {
            let rate = self.requests as f32 / elapsed.as_secs_f32();
            let is_heavy = rate >= BUSY_RATE && self.peak >= BUSY_AT_ONCE;
            *self = Self { unanswered: self.unanswered, is_heavy, ..Self::new(now) };
        }
        self.is_heavy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_requests_at_once_at_a_high_rate_are_a_heavy_load() {
        let mut now = Instant::now();
        let mut load = ThreadLoad::new(now);
        let mut period = |bursts, at_once| {
            for _ in 0..bursts {
                (0..at_once).for_each(|_| load.add());
                load.unanswered = 0;
            }
            now += PERIOD;
            load.is_heavy(now)
        };
        assert!(period(5, 32));
        assert!(!period(0, 0));
        assert!(!period(300, 1));
        assert!(!period(1, 32));
    }
}
