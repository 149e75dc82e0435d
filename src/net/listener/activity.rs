//! When a caller's connection should close.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::config::Timeouts;
use crate::metrics::{Counted, Gauge};
use crate::util::backoff::jitter;

/// How long an idle peer has to acknowledge that its connection is closing.
const FAREWELL: Duration = Duration::from_secs(2);
const CHECKS_PER_TIMEOUT: u32 = 4;

#[derive(Default)]
pub struct Activity {
    open: Gauge,
    began: AtomicBool,
    was_idle: AtomicBool,
    is_ageless: AtomicBool,
}

impl Activity {
    /// Counts a request until the result is dropped.
    pub fn begin(&self) -> Counted {
        self.began.store(true, Relaxed);
        self.open.count()
    }

    pub fn open(&self) -> usize {
        self.open.get()
    }

    /// Resolves when the connection should take no more requests.
    pub async fn expired(&self, timeouts: &Timeouts, draining: &CancellationToken) {
        let life = async {
            let mut idle = pin!(self.idle(timeouts));
            match timeout(jitter(timeouts.max_connection_age.get()), &mut idle).await {
                Err(_) if self.is_ageless.load(Relaxed) => idle.await,
                outcome => return outcome,
            }
            Ok(())
        };
        // Wait on a child token, which has its own lock, since every connection polls this at each
        // wake-up.
        let end = draining.child_token().run_until_cancelled(life).await;
        self.was_idle.store(matches!(end, Some(Ok(()))), Relaxed);
    }

    /// Exempts the connection from `timeouts.maxConnectionAge`.
    pub fn never_age(&self) {
        self.is_ageless.store(true, Relaxed);
    }

    pub fn was_idle(&self) -> bool {
        self.was_idle.load(Relaxed)
    }

    /// Resolves if a closing connection lingers with nothing to serve.
    pub async fn abandoned(&self, timeouts: &Timeouts) {
        // Give a connection that was busy longer, since the end of a reply may be in transit.
        let patience = if self.was_idle() { FAREWELL } else { timeouts.stall.get() };
        while !self.stays_quiet(patience).await {}
    }

    /// Resolves once no request has been open for too long. Headers that trickle in do not count as
    /// a request, so this bounds them too.
    async fn idle(&self, timeouts: &Timeouts) {
        if self.stays_quiet(timeouts.headers.get()).await {
            return;
        }
        let mut quiet_checks = 0;
        while quiet_checks < CHECKS_PER_TIMEOUT {
            let is_quiet = self.stays_quiet(timeouts.idle.get() / CHECKS_PER_TIMEOUT).await;
            quiet_checks = if is_quiet { quiet_checks + 1 } else { 0 };
        }
    }

    async fn stays_quiet(&self, period: Duration) -> bool {
        let was_busy = self.open.get() > 0;
        sleep(period).await;
        !(self.began.swap(false, Relaxed) || was_busy)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// The second at which the connection expires, and whether that was for idleness. It has a
    /// request open for the first `busy_for` seconds.
    async fn expiry(timeouts: serde_json::Value, busy_for: Option<u64>) -> (u64, bool) {
        let timeouts = serde_json::from_value(timeouts).unwrap();
        let activity = Activity::default();
        if let Some(seconds) = busy_for {
            let request = activity.begin();
            tokio::spawn(async move {
                sleep(Duration::from_secs(seconds)).await;
                drop(request);
            });
        }
        let began = Instant::now();
        activity.expired(&timeouts, &CancellationToken::new()).await;
        (began.elapsed().as_secs(), activity.was_idle())
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_expires_with_no_first_request_when_idle_and_with_age() {
        let timeouts =
            || serde_json::json!({"headers": "3s", "idle": "40s", "maxConnectionAge": "1000s"});
        assert_eq!(expiry(timeouts(), None).await, (3, true));
        assert!(matches!(expiry(timeouts(), Some(100)).await, (140..=150, true)));
        assert!(matches!(expiry(timeouts(), Some(5000)).await, (800..=1000, false)));
    }
}
