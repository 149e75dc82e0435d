//! The order of a move's steps, with a manager that is slow at each.

use super::*;

#[tokio::test]
async fn each_step_waits_for_the_manager_and_a_run_that_gave_up_is_finished_by_the_next() {
    let setting = Setting::new(&[
        (CONFIG, "ClusterProfile", "Cluster"),
        (CONFIG, "ClusterSummary", "Namespaced"),
    ])
    .await;
    let management = &setting.management;
    let stored = management.apply(&profile(&json!({}))).await;
    let mut originals = Vec::new();
    for name in ["a", "b"] {
        let original =
            management.apply(&labelled(capi_cluster("team", name), &json!({"env": "prod"}))).await;
        management.apply(&summary(&stored, &original)).await;
        originals.push(original);
    }
    let _publisher = setting.publish("sveltos", "pointers").await;
    let (original, pointer) =
        (&originals[0], &setting.pointer("sveltosclusters", "capi/team/a").await);
    setting.pointer("sveltosclusters", "capi/team/b").await;
    let label =
        async |cluster| management.stored(cluster).await["metadata"]["labels"][HANDED_OVER].clone();
    let gives_up = async |flags: &str, cause: &str, at: Value| {
        // A short wait may also end before the publisher has followed, which is another cause.
        eventually(cause, async || {
            let said = setting.run(&format!("sveltos{flags} --timeout 500ms")).await.failed();
            said.contains(cause).then_some(()).ok_or(said)
        })
        .await;
        assert_eq!((label(original).await, label(&originals[1]).await), (at, Value::Null));
    };

    gives_up("", "is not ready", Value::Null).await;
    management.patch(pointer, &json!({"status": {"ready": true}})).await;
    gives_up("", "ClusterSummary team/a still exists", json!("pending")).await;
    management.delete(&summary(&stored, original)).await;
    gives_up("", "ClusterProfile x has not come to the pointer", json!("true")).await;
    let deploying = json!({"status": {"featureSummaries": [{"status": "Provisioning"}]}});
    management.apply(&merged(summary(&stored, pointer), &deploying)).await;
    gives_up("", "is not deployed", json!("true")).await;
    management.apply(&summary(&stored, pointer)).await;
    assert_contains(
        setting.run("sveltos capi/team/a").await.ok(),
        "Sveltos now uses the pointer\n1 cluster on the proxy",
    );

    // The way back has the same checks, and a label that is lost is not taken for that way.
    management.patch(&stored, &json!({"spec": {"stopMatchingBehavior": "WithdrawPolicies"}})).await;
    setting.run("sveltos capi/team/a").await.ok();
    setting.assert_refused("sveltos capi/team/a --back", &[], "would uninstall", true).await;
    management.patch(original, &json!({"metadata": {"labels": {HANDED_OVER: null}}})).await;
    let lost = setting.run("sveltos capi/team/a --back").await.stdout;
    assert_contains(
        lost,
        &format!("  kubectl -n team label clusters.cluster.x-k8s.io a {HANDED_OVER}=true"),
    );
    management.patch(original, &json!({"metadata": {"labels": {HANDED_OVER: "true"}}})).await;

    gives_up(" --back", "still exists", json!("pending")).await;
    management.delete(&summary(&stored, pointer)).await;
    gives_up(" --back", "has not come to the original", Value::Null).await;
    management.apply(&summary(&stored, original)).await;
    assert_contains(setting.run("sveltos --back").await.ok(), "2 clusters off the proxy");
}
