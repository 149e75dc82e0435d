//! For how long, without a break, the proxy has said that a pointer should go.

use std::time::Duration;

use tokio::time::Instant;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Evidence {
    /// When the present run of positive answers began.
    since: Option<Instant>,
    /// `None` until the proxy has first been asked.
    pub next_check: Option<Instant>,
}

impl Evidence {
    pub fn is_check_due(&self) -> bool {
        self.next_check.is_none_or(|at| at <= Instant::now())
    }

    /// Takes an answer that has just come, and returns whether the evidence has now lasted `after`.
    /// An answer that is not positive, such as a 403 or no answer at all, starts the time again.
    pub fn observe(&mut self, is_positive: bool, after: Duration) -> bool {
        let now = Instant::now();
        self.since = is_positive.then(|| self.since.unwrap_or(now));
        let enough_at = self.since.map(|since| since + after);
        let usual = now + check_interval(after);
        self.next_check = Some(enough_at.filter(|at| *at > now).map_or(usual, |at| at.min(usual)));
        enough_at.is_some_and(|at| at <= now)
    }
}

/// How often to ask about a pointer that may have to go, or whose change is held back.
pub fn check_interval(after: Duration) -> Duration {
    (after / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep_until;

    use super::*;

    /// Gives an answer whenever one is due, and returns the minutes until the evidence had lasted.
    async fn minutes_until_enough(
        after: Duration,
        mut answers: impl Iterator<Item = bool>,
    ) -> Option<f64> {
        let began = Instant::now();
        let mut evidence = Evidence::default();
        while !evidence.observe(answers.next()?, after) {
            assert!(!evidence.is_check_due());
            sleep_until(evidence.next_check?).await;
        }
        Some(began.elapsed().as_secs_f64() / 60.0)
    }

    #[tokio::test(start_paused = true)]
    async fn evidence_must_last_without_a_break() {
        let ten_minutes = Duration::from_mins(10);
        let always = std::iter::repeat(true);
        assert_eq!(minutes_until_enough(ten_minutes, always.clone()).await, Some(10.0));
        assert_eq!(
            minutes_until_enough(Duration::from_secs(630), always.clone()).await,
            Some(10.5)
        );
        assert_eq!(minutes_until_enough(Duration::ZERO, always).await, Some(0.0));
        let one_break = (0..).map(|minute| minute != 9);
        assert_eq!(minutes_until_enough(ten_minutes, one_break).await, Some(20.0));
        let flapping = (0..1000).map(|minute| minute % 10 != 9);
        assert_eq!(minutes_until_enough(ten_minutes, flapping).await, None);
        assert_eq!(minutes_until_enough(Duration::ZERO, [false; 9].into_iter()).await, None);
    }
}
