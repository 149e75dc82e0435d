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
