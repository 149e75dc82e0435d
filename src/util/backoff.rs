//! Pauses between attempts.

use std::time::Duration;

/// Doubles from `first` to `longest`, with jitter so that a fleet does not retry in step.
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let first = first.min(longest);
        Self { first, longest, next: first }
    }

    pub fn step(&mut self) -> Duration {
        let pause = jitter(self.next);
        self.next = self.longest.min(self.next * 2);
        pause
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.step()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// Between 80% and all of `period`.
pub fn jitter(period: Duration) -> Duration {
    period.mul_f64(1.0 - fastrand::f64() / 5.0)
}
