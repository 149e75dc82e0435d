//! A pointer is deleted only on lasting evidence, and within the budget.

use lab::Interceptor;
use lab::fixtures::*;

use super::*;

const HELD: &str = "fleetgate_publish_held_back{change=\"deletion\"";

/// Waits until the publisher has asked the proxy about a pointer, and has kept it for this reason.
async fn kept_since(replica: &Server, cause: &str) {
    eventually(cause, async || {
        let log = replica.process.log();
        let is_said =
            log.lines().any(|line| line.contains("it is not deleted") && line.contains(cause));
        if is_said { Ok(()) } else { Err(log) }
    })
    .await;
}

#[tokio::test]
async fn no_fault_changes_a_pointer() {
    let mut setting = Setting::new("argocd").await;
    let id = setting.cluster("c", json!({"env": "prod"})).await;
    let replica = setting.publisher.start().await;
    let made = setting.pointer("argocd", &id).await;
    let ns = setting.tenant.ns.clone();

    setting.tenant.delete(&object("v1", "Secret", &ns, "c-kubeconfig")).await;
    setting.proxy.in_state(&id, "invalid").await;

    // The watch says DELETED, a new one is empty, and the cluster gets 403.
    setting.tenant.delete(&setting.grant).await;
    kept_since(&replica, "403").await;
    setting.tenant.apply(&setting.grant).await;
    in_state(&replica, "current", 1).await;

    // The cluster gets UnknownCluster, from a source that is off, or is on only elsewhere.
    for capi in [json!(null), json!({"namespaces": ["elsewhere"]})] {
        setting.proxy.set(&json!({"sources": {"capi": capi}}));
        setting.proxy.restart().await;
        let asked = "fleetgate_errors_total{reason=\"UnknownCluster\"}";
        setting.proxy.metric_when(asked, |count| count >= 2.0).await;
    }
    kept_since(&replica, "there is no cluster").await;

    setting.proxy.stop().await;
    eventually("unreadiness", async || replica.admin("/readyz").await.success().err().ok_or(()))
        .await;
    assert_eq!(setting.management.stored(&made).await, made);
    assert_eq!(writes(&replica).await, 1.0);
}

#[tokio::test]
async fn a_source_that_has_not_synced_is_no_evidence() {
    let mut setting = Setting::new("argocd").await;
    let id = setting.cluster("c", json!({})).await;
    let replica = setting.publisher.start().await;
    let made = setting.pointer("argocd", &id).await;

    let interceptor = Interceptor::before(setting.management).await;
    interceptor.set(|call| {
        if call.path.contains("cluster.x-k8s.io") {
            lab::Action::Fail(403)
        } else {
            lab::Action::Pass
        }
    });
    setting.proxy.folder().write("management", interceptor.server.kubeconfig().to_string());
    setting.proxy.set(&json!({"management": {"syncTimeout": "1s"}}));
    setting.proxy.restart().await;
    setting
        .proxy
        .metric_when("fleetgate_errors_total{reason=\"NotReady\"}", |count| count >= 3.0)
        .await;
    in_state(&replica, "stale", 1).await;
    assert_eq!(setting.management.stored(&made).await, made);

    // The other sources are still published.
    let other = setting.tenant.enrol("other", &"").await;
    setting.pointer("argocd", &other).await;
}

#[tokio::test]
async fn a_pointer_stays_until_the_evidence_has_lasted_and_its_labels_follow_meanwhile() {
    let mut setting = Setting::new("argocd").await;
    setting.retarget("argocd", &json!({"labelSelector": "env=prod"}));
    let replica = setting.publisher.set(&json!({"prune": {"after": "1h"}})).start().await;
    let gone = setting.cluster("gone", json!({"env": "prod"})).await;
    let retired = setting.cluster("retired", json!({"env": "prod"})).await;
    let made = setting.pointer("argocd", &gone).await;
    in_state(&replica, "current", 2).await;

    setting.remove_cluster("gone").await;
    setting.cluster("retired", json!({"env": "retired"})).await;
    in_state(&replica, "pruning", 2).await;
    setting.has_labels("argocd", &retired, json!({"env": "retired"})).await;
    setting.cluster("gone", json!({"env": "prod"})).await;
    in_state(&replica, "current", 1).await;
    assert_eq!(setting.management.stored(&made).await, made);
    replica.stop().await;

    // What went while no publisher ran is found too.
    setting.remove_cluster("gone").await;
    let _replica = setting.publisher.set(&json!({"prune": {"after": "1s"}})).start().await;
    for id in [gone, retired] {
        setting.pointer_when("argocd", &id, Value::is_null).await;
    }
}

#[tokio::test]
async fn deletions_stay_within_a_budget_that_outlives_the_publisher() {
    let mut setting = Setting::new("sveltos").await;
    let names = ["a", "b", "c", "d", "e"];
    for name in names {
        setting.cluster(name, json!({})).await;
    }
    let replica = setting.publisher.set(&json!({"prune": {"maxPerHour": 2}})).start().await;
    in_state(&replica, "withheld", 5).await;
    for name in names {
        setting.remove_cluster(name).await;
    }
    replica.metric_when(HELD, |held| held == 3.0).await;
    // Each pointer is two objects.
    replica
        .metric_when("fleetgate_publish_writes_total{action=\"delete\"", |count| count == 4.0)
        .await;
    replica.stop().await;

    let replica = setting.publisher.start().await;
    replica.metric_when(HELD, |held| held == 3.0).await;
    assert_eq!(setting.pointers("sveltos").await.len(), 3);
    let secrets = format!("/api/v1/namespaces/{}/secrets", setting.into);
    assert_eq!(
        setting.management.admin().get(&secrets).await.json()["items"].as_array().unwrap().len(),
        3
    );
}

#[tokio::test]
async fn a_pointer_with_a_finalizer_is_never_left_terminating() {
    let setting = Setting::new("sveltos").await;
    let replica = setting.publisher.start().await;
    let id = setting.cluster("c", json!({})).await;
    let pointer = setting.pointer("sveltos", &id).await;
    setting
        .management
        .patch(&pointer, &json!({"metadata": {"finalizers": ["example.com/hold"]}}))
        .await;
    setting.remove_cluster("c").await;
    replica.metric_when(HELD, |held| held == 1.0).await;
    assert_eq!(
        setting.management.stored(&pointer).await["metadata"]["deletionTimestamp"],
        Value::Null
    );

    setting.management.patch(&pointer, &json!({"metadata": {"finalizers": null}})).await;
    setting.pointer_when("sveltos", &id, Value::is_null).await;
}

#[tokio::test]
async fn the_pointer_of_a_cluster_that_is_no_longer_trusted_stays_as_it_is() {
    let mut setting = Setting::new("argocd").await;
    let id = setting.cluster("c", json!({"env": "prod"})).await;
    let replica = setting.publisher.start().await;
    let made = setting.pointer("argocd", &id).await;
    replica.stop().await;

    let targets = [
        setting.target("argocd", &json!({"sources": ["secret"]})),
        setting.target("flux", &json!({})),
    ];
    setting.cluster("c", json!({"env": "dev"})).await;
    let replica = setting.publisher.set(&json!({"targets": targets})).start().await;
    kept_since(&replica, "no longer trusts").await;
    setting.pointer("flux", &id).await;
    assert_eq!(setting.management.stored(&made).await, made);
}

#[tokio::test]
async fn deletions_that_are_refused_neither_use_the_budget_nor_save_it_up() {
    let mut setting = Setting::new("argocd").await;
    let rule = |verbs: Value| json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]);
    setting.confine_publisher(&rule(json!(["get", "list", "watch", "create", "update"]))).await;
    let replica = setting.publisher.set(&json!({"prune": {"maxPerHour": 1}})).start().await;
    for name in ["a", "b", "c"] {
        setting.pointer("argocd", &setting.cluster(name, json!({})).await).await;
        setting.remove_cluster(name).await;
    }
    in_state(&replica, "failed", 3).await;

    setting.confine_publisher(&rule(json!(["delete"]))).await;
    replica.metric_when(HELD, |held| held == 2.0).await;
    replica
        .metric_when("fleetgate_publish_writes_total{action=\"delete\"", |count| count == 1.0)
        .await;
}
