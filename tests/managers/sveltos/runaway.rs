//! A change that removes every add-on from ten clusters.

use super::*;
use crate::runaway::*;

fn usual() -> Value {
    json!({"stopMatchingBehavior": "WithdrawPolicies"})
}

fn bad_changes() -> [(&'static str, Value); 2] {
    let mistyped = json!({"clusterSelector": {"matchLabels": {"env": "prdo"}}});
    [
        ("an emptied profile", merged(usual(), &json!({"policyRefs": [], "helmCharts": []}))),
        ("a mistyped selector", merged(usual(), &mistyped)),
    ]
}

#[tokio::test]
async fn a_budget_of_two_saves_eight_of_ten_clusters_and_all_recover() {
    let (mut sveltos, clusters) = (Sveltos::start().await, clusters(CLUSTERS).await);
    let second = sveltos.setting.brake().await;
    let setting = &sveltos.setting;
    for (number, cluster) in clusters.iter().enumerate() {
        let secret = labelled_secret(TEAM, &format!("c{number}"), &cluster.admin().kubeconfig());
        setting.management.apply(&merged(secret, &labels(&json!({"env": "prod"})))).await;
    }
    let _publisher =
        setting.publish(&json!({"form": "sveltos", "intoNamespace": "pointers"})).await;
    let upgrade = async |version| {
        sveltos.deploy_with(version, &usual()).await;
        let uids = all_have(&clusters, &DEPLOYED, version).await;
        sveltos.manages(&["pointers"; CLUSTERS]).await;
        uids
    };
    // Sveltos keeps two of a release's records, so the later upgrades delete some.
    for version in 1..=4 {
        upgrade(version).await;
    }
    setting.assert_nothing_was_counted().await;

    for (version, (change, spec)) in (4..).zip(bad_changes()) {
        let before = all_have(&clusters, &DEPLOYED, version).await;
        let refused = refusals([&setting.proxy, &second]).await;
        sveltos.deploy_with(version, &spec).await;
        setting.until_stopped([&setting.proxy, &second], &refused).await;

        // The manual's steps.
        sveltos.deploy_with(version, &usual()).await;
        for summary in setting.list_when(SUMMARIES, |_| true).await {
            if summary["metadata"]["deletionTimestamp"].is_string() {
                let [namespace, name] =
                    ["namespace", "name"].map(|it| summary["metadata"][it].as_str().unwrap());
                let leave = json!({"spec": {"clusterProfileSpec": {"stopMatchingBehavior": "LeavePolicies"}}});
                setting
                    .kubectl
                    .run(&format!(
                        "-n {namespace} patch clustersummary {name} --type merge -p {leave}"
                    ))
                    .await;
            }
        }
        setting
            .list_when(SUMMARIES, |all| {
                all.iter().all(|it| it["metadata"]["deletionTimestamp"].is_null())
            })
            .await;
        setting.unlock().await;
        all_have(&clusters, &DEPLOYED, version).await;
        sveltos.manages(&["pointers"; CLUSTERS]).await;

        assert_within_budget(change, &before, &upgrade(version + 1).await);
        setting.assert_unlocked().await;
    }
}

#[tokio::test]
async fn directly_the_same_changes_empty_all_ten_clusters() {
    let (sveltos, clusters) = (Sveltos::start().await, clusters(CLUSTERS).await);
    for (number, cluster) in clusters.iter().enumerate() {
        sveltos.capi_cluster(&format!("c{number}"), &cluster.admin().kubeconfig()).await;
    }
    for (change, spec) in bad_changes() {
        sveltos.deploy_with(1, &usual()).await;
        all_have(&clusters, &DEPLOYED, 1).await;
        sveltos.manages(&[TEAM; CLUSTERS]).await;
        sveltos.deploy_with(1, &spec).await;
        until_all_is_lost(change, &clusters, &DEPLOYED).await;
    }
}
