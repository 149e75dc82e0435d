//! What is left of a cluster's time in a query. Only waiting for the cluster uses it up.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::model::{Failure, Refusal};

#[derive(Clone)]
pub struct TimeBudget {
    pub left: Duration,
    /// What a refusal calls the limit.
    pub name: &'static str,
}

impl TimeBudget {
    pub async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let name = self.name;
        let late = || {
            Failure::Unreachable
                .because(format!("the cluster did not answer in full within {name}"))
        };
        // `timeout` polls the work before the clock, so a cluster that is always ready with another
        // page would never be late without this check.
        if self.left.is_zero() {
            return Err(late());
        }
        let began = Instant::now();
        let outcome = timeout(self.left, work).await;
        self.left = self.left.saturating_sub(began.elapsed());
        outcome.map_err(|_| late())
    }
}
