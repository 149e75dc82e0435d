//! One replica writes at a time.

use super::*;

const LEADER: &str = "fleetgate_publish_leader";

#[tokio::test]
async fn a_standby_writes_nothing_until_the_leader_has_stopped_or_fallen_silent() {
    let mut setting = Setting::new("secret").await;
    // The second could never outwait this Lease, so the first must release it.
    let first = setting.publisher.set(&json!({"lease": {"duration": "1h"}})).start().await;
    let second = setting.publisher.set(&json!({"lease": {"duration": "3s"}})).start().await;
    setting.pointer("secret", &setting.cluster("a", json!({})).await).await;
    assert_eq!((second.metric(LEADER).await, writes(&second).await), (0.0, 0.0));

    first.stop().await;
    setting.pointer("secret", &setting.cluster("b", json!({})).await).await;

    second.process.freeze();
    let third = setting.publisher.set(&json!({"lease": {"duration": "15s"}})).start().await;
    third.metric_when(LEADER, |leads| leads == 1.0).await;
    second.process.thaw();
    second.metric_when(LEADER, |leads| leads == 0.0).await;
    let before = writes(&second).await;
    setting.pointer("secret", &setting.cluster("c", json!({})).await).await;
    in_state(&second, "current", 0).await;
    assert_eq!(writes(&second).await, before);
}

#[tokio::test]
async fn without_the_lease_it_is_unready_and_says_why() {
    let setting = Setting::new("secret").await;
    setting.confine_publisher(&json!([])).await;
    let replica = setting.publisher.spawn().await;
    lab::until("the cause", async || replica.process.log().contains("cannot get resource")).await;
    let answer = replica.admin("/readyz").await;
    assert_eq!(answer.code, 503);
    assert_contains(answer.text(), "Lease");
}
