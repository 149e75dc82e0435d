//! When a credential is renewed: early, with jitter, and one attempt at a time.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::minter::{MintFailure, MintReason};
use crate::cluster::credential::{Minted, jwt_claims};
use crate::cluster::spec::Candidate;
use crate::util::backoff::{Backoff, jitter};

const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_mins(1);
/// The shortest wait before a stored token is renewed. Each write starts a new job, so this bounds
/// how fast a Secret is rewritten.
const SHORTEST_FOR_STORED: Duration = Duration::from_secs(10);

/// `rest` is the time until the first attempt, and `within` is `credentials.renewWithin`.
pub async fn run<F: Future<Output = Result<Minted, MintFailure>>>(
    mint: impl Fn(MintReason) -> F,
    mut rest: Duration,
    within: Duration,
    force: &Notify,
    report: impl Fn(Result<Minted, String>),
) {
    let mut retries = Backoff::new(SHORTEST, LONGEST_RETRY);
    loop {
        let began = Instant::now();
        let mut reason = MintReason::Due;
        if !rest.is_zero() && timeout(rest, force.notified()).await.is_ok() {
            reason = MintReason::Rejected;
            sleep_until(began + SHORTEST.min(rest)).await;
        }
        let minted = loop {
            match mint(reason).await {
                Ok(minted) => break minted,
                Err(failed) => {
                    report(Err(failed.why));
                    sleep(retries.step().max(failed.retry_after)).await;
                }
            }
        };
        retries.reset();
        rest = rest_after(Timestamp::now(), minted.expires_at, within).max(SHORTEST);
        report(Ok(minted));
    }
}

/// The wait before a stored token is renewed. It counts from the token's issue, so a restart does
/// not change it.
pub fn stored_rest(candidate: &Candidate, within: Duration) -> Duration {
    let Some(token) = candidate.credential.bearer_token() else { return Duration::ZERO };
    let issued =
        jwt_claims(token).and_then(|claims| Timestamp::from_second(claims["iat"].as_i64()?).ok());
    let issued = issued.unwrap_or_else(Timestamp::now);
    let now = Timestamp::now();
    let age = Duration::try_from(now.duration_since(issued)).unwrap_or_default();
    let rest = rest_after(issued, candidate.credential.expires_at, within).saturating_sub(age);
    rest.max(jitter(SHORTEST_FOR_STORED.min(within)))
}

/// The wait before a renewal: from a half to five eighths of the credential's life, which leaves
/// time for an outage of its issuer.
fn rest_after(issued: Timestamp, expires_at: Option<Timestamp>, within: Duration) -> Duration {
    let life = |at: Timestamp| Duration::try_from(at.duration_since(issued)).unwrap_or_default();
    jitter(expires_at.map_or(within, |at| within.min(life(at) / 8 * 5)))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use jiff::SignedDuration;

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    /// The second and occasion of each attempt in the first hour, with a 401 at each of `rejections`.
    /// `outcome` gives an attempt's result by its number. Each token lasts for 20 minutes.
    async fn attempts(
        first_rest: Duration,
        rejections: &[u64],
        outcome: impl Fn(usize) -> Result<(), MintFailure>,
    ) -> Vec<(u64, MintReason)> {
        let began = Instant::now();
        let force = Notify::new();
        let attempts = RefCell::new(Vec::new());
        let mint = |reason| {
            let number = attempts.borrow().len();
            attempts.borrow_mut().push((began.elapsed().as_secs(), reason));
            let expiry = Timestamp::now() + SignedDuration::from_mins(20);
            let minted = Minted::new(Some("token"), None, Some(expiry)).unwrap();
            std::future::ready(outcome(number).map(|()| minted))
        };
        let reject = async {
            for second in rejections {
                sleep_until(began + Duration::from_secs(*second)).await;
                force.notify_waiters();
            }
        };
        let _ = tokio::join!(timeout(HOUR, run(mint, first_rest, 12 * HOUR, &force, drop)), reject);
        attempts.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn a_credential_is_minted_at_once_unless_one_is_stored_and_again_after_half_its_life() {
        let all = attempts(Duration::ZERO, &[], |_| Ok(())).await;
        assert_eq!((all[0], all.len() >= 5), ((0, MintReason::Due), true));
        assert!(all.windows(2).all(|pair| (599..=751).contains(&(pair[1].0 - pair[0].0))));
        assert_eq!(attempts(HOUR / 2, &[], |_| Ok(())).await[0].0, 1800);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_are_retried_ever_more_slowly_and_no_sooner_than_the_service_asks() {
        let all = attempts(Duration::ZERO, &[], |_| Err("down".into())).await;
        let pauses = Vec::from_iter(all.windows(2).map(|pair| pair[1].0 - pair[0].0));
        assert!(pauses[0] == 0 && pauses[8..].iter().all(|pause| (47..=61).contains(pause)));

        let throttled = || MintFailure { why: "429".into(), retry_after: Duration::from_secs(200) };
        let all = attempts(Duration::ZERO, &[], |n| if n == 0 { Err(throttled()) } else { Ok(()) });
        assert_eq!(all.await[1].0, 200);
    }

    #[tokio::test(start_paused = true)]
    async fn a_rejection_renews_at_once_and_its_retries_are_for_a_rejection_too() {
        let fails_once = |n| if n == 1 { Err("down".into()) } else { Ok(()) };
        let all = attempts(Duration::ZERO, &[100, 110], fails_once).await;
        let rejected = |second| (second, MintReason::Rejected);
        assert_eq!(all[1..4], [rejected(100), rejected(100), rejected(110)]);
        assert_eq!(all[4].1, MintReason::Due);
    }

    #[test]
    fn renewal_is_early_spread_out_and_never_later_than_the_setting() {
        let rests = |life: Option<i64>, within| {
            let end = life.map(|life| Timestamp::from_second(life).unwrap());
            let rest =
                |_| rest_after(Timestamp::UNIX_EPOCH, end, Duration::from_secs(within)).as_secs();
            let all = Vec::from_iter((0..500).map(rest));
            (*all.iter().min().unwrap(), *all.iter().max().unwrap())
        };
        assert!(matches!(rests(Some(800), 3600), (400..430, 470..=500)));
        assert!(matches!(rests(Some(86_400), 100), (80..85, 95..=100)));
        assert!(matches!(rests(None, 100), (80..85, 95..=100)));
        assert_eq!(rests(Some(-1), 100), (0, 0));
    }
}
