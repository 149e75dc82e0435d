//! Waiting on conditions.

use std::fmt::Debug;
use std::time::Duration;

/// The deadline of every wait. It is generous, since only a failing test reaches it.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(25);

/// Polls until `check` is `Ok`, and panics with its last error if it never is.
pub async fn eventually<T, E: Debug>(
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match within(what, check()).await {
            Ok(value) => return value,
            Err(last) if tokio::time::Instant::now() > deadline => {
                panic!("gave up waiting for {what}; last seen: {last:#?}")
            }
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}

pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually(what, async || check().await.then_some(()).ok_or(false)).await;
}

/// Awaits `future`, and panics after [`PATIENCE`] so that a hang fails the test.
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
