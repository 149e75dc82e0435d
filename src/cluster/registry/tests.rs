use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;
use tokio::time::{Instant, advance, sleep};

use super::*;
use crate::cluster::spec::{ClusterSpec, Fault, Resolution};
use crate::model::{State, WarningReason};
use crate::testing::fixtures::{self, kubeconfig_of};

const SECOND: Duration = Duration::from_secs(1);

fn spec(tokens: &[&str]) -> ClusterSpec {
    fixtures::spec(&Vec::from_iter(
        tokens.iter().map(|token| kubeconfig_of("https://api.example", token)),
    ))
}

fn unusable() -> ClusterSpec {
    fixtures::spec(&["{{ oops".into()])
}

fn cluster(tokens: &[&str]) -> Arc<Cluster> {
    let settings = json!({"upstream": {"refreshWait": "7s", "keepLastGoodFor": "100s"}});
    fixtures::cluster(&fixtures::config(&settings), spec(tokens))
}

/// The position of the generation that a request gets, or why it gets none, and how long it waited.
async fn choice(
    cluster: &Cluster,
    tried: &[Arc<Generation>],
) -> (Result<usize, Failure>, Duration) {
    let began = Instant::now();
    let chosen = cluster.generation(tried, (!tried.is_empty()).then_some(began)).await;
    let position =
        |chosen| cluster.generations().iter().position(|g| Arc::ptr_eq(g, &chosen)).unwrap();
    (chosen.map(position).map_err(|refusal| refusal.failure), began.elapsed())
}

#[tokio::test(start_paused = true)]
async fn a_request_gets_the_best_generation_that_is_neither_rejected_nor_tried() {
    let cluster = cluster(&["best", "spare"]);
    let best = cluster.generations().remove(0);
    assert_eq!(choice(&cluster, &[]).await, (Ok(0), Duration::ZERO));
    assert_eq!(choice(&cluster, std::slice::from_ref(&best)).await, (Ok(1), Duration::ZERO));

    // One 401 does not reject a credential.
    cluster.report_401(&best);
    assert_eq!(choice(&cluster, &[]).await.0, Ok(0));
    cluster.set_accepted(&best, false);
    assert_eq!(choice(&cluster, &[]).await.0, Ok(1));
    cluster.set_accepted(&best, true);
    assert_eq!(choice(&cluster, &[]).await.0, Ok(0));
    assert_eq!(cluster.counters.rotations.load(Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn after_a_rejection_requests_wait_for_the_rest_of_refresh_wait_and_then_fail_at_once() {
    let cluster = cluster(&["old"]);
    cluster.set_accepted(&cluster.generations()[0], false);
    advance(2 * SECOND).await;
    assert_eq!(choice(&cluster, &[]).await, (Err(Failure::CredentialRejected), 5 * SECOND));
    assert_eq!(choice(&cluster, &[]).await, (Err(Failure::CredentialRejected), Duration::ZERO));

    // The same Secret again changes nothing.
    cluster.update(spec(&["old"]));
    assert_eq!(choice(&cluster, &[]).await.0, Err(Failure::CredentialRejected));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_gets_a_new_credential_at_once_on_the_same_pool() {
    let cluster = cluster(&["old"]);
    let old = cluster.generations();
    let rotate = async {
        sleep(3 * SECOND).await;
        cluster.update(spec(&["new"]));
    };
    assert_eq!(tokio::join!(choice(&cluster, &old), rotate).0, (Ok(0), 3 * SECOND));
    assert!(Arc::ptr_eq(&old[0].pool, &cluster.generations()[0].pool));
    assert_eq!(old[0].pool.retired_at(), None);

    cluster.update(fixtures::spec(&[kubeconfig_of("https://moved.example", "new")]));
    assert_eq!(old[0].pool.retired_at(), Some(Instant::now()));
}

#[tokio::test(start_paused = true)]
async fn the_last_good_version_serves_until_its_time_is_up_however_often_the_secret_changes() {
    let cluster = cluster(&["good"]);
    assert_eq!(cluster.update(unusable()), Some(Instant::now() + 100 * SECOND));
    advance(99 * SECOND).await;
    assert_eq!(cluster.update(unusable()), None);
    cluster.expire_last_good();
    assert_eq!(choice(&cluster, &[]).await.0, Ok(0));
    assert_eq!(cluster.status().warnings[0].reason, WarningReason::LastGoodSecret);

    advance(SECOND).await;
    cluster.expire_last_good();
    assert_eq!(choice(&cluster, &[]).await, (Err(Failure::InvalidCluster), Duration::ZERO));
    assert_eq!(cluster.status().state, State::Invalid);
    assert!(cluster.revocation(None).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_repair_cancels_the_expiry_and_a_withdrawal_has_no_last_good_version() {
    let cluster = cluster(&["good"]);
    cluster.update(unusable());
    cluster.update(spec(&["repaired"]));
    advance(200 * SECOND).await;
    cluster.expire_last_good();
    assert_eq!(choice(&cluster, &[]).await.0, Ok(0));

    let resolution = Resolution::new(Some("a/c"), Err(Fault::withdrawn("it does not exist")));
    assert_eq!(cluster.update(ClusterSpec { resolution, ..spec(&["good"]) }), None);
    assert_eq!(choice(&cluster, &[]).await.0, Err(Failure::InvalidCluster));
}
