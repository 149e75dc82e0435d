//! Spreads a long round over many turns of its thread, so that it delays no request.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy)]
pub struct Pace {
    began: Instant,
    steps: usize,
    period: Duration,
}

impl Pace {
    pub fn new(steps: usize, period: Duration) -> Self {
        Self { began: Instant::now(), steps, period }
    }

    /// How many steps must be done by now, for the round to end within its period. A busy thread has
    /// few turns, and so does more in each.
    pub fn due(self) -> usize {
        (self.steps as f64 * self.began.elapsed().div_duration_f64(self.period)) as usize
    }
}
