//! Trying several ways to one end, as RFC 8305 does with addresses.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

/// Starts the next attempt when one fails, or has had its `head_start`. Returns the first success,
/// or else every failure in the order in which they came.
pub async fn first_success<T, E>(
    mut waiting: impl Iterator<Item: Future<Output = Result<T, E>>>,
    head_start: Duration,
) -> Result<T, Vec<E>> {
    let mut running = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        running.extend(waiting.next());
        match timeout(head_start, running.next()).await {
            Ok(Some(Ok(success))) => return Ok(success),
            Ok(Some(Err(failure))) => failures.push(failure),
            Ok(None) => return Err(failures),
            Err(_slow) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn every_way_is_tried_past_those_that_fail_or_hang() {
        let attempt = async |way| match way {
            1 => Err(way),
            2 => std::future::pending().await,
            _ => Ok(way),
        };
        assert_eq!(first_success((1..=3).map(attempt), Duration::from_secs(1)).await, Ok(3));
        assert_eq!(first_success((1..=1).map(attempt), Duration::from_secs(1)).await, Err(vec![1]));
    }
}
