//! A change that removes every add-on from ten clusters.

use super::*;
use crate::runaway::*;

const ADD_ONS: [&str; 2] = ["generated", "from-chart"];

impl Argo {
    /// Commits the versions `v1` to `v4`, and `empty`, which has no object.
    async fn commit_all(&self) {
        for version in 1..=4 {
            self.commit(version).await;
        }
        self.repository.write("generated/README", "");
        std::fs::remove_file(self.repository.join("generated/map.json")).unwrap();
        self.repository.write("chart/templates/map.yaml", "");
        self.tag("empty").await;
    }

    /// Asks for a folder of manifests and a chart in every cluster with this `env`.
    async fn deploy_add_ons(&self, tag: &str, env: &str) {
        let spec = json!({
            "project": "default",
            "sources": [self.source("generated", tag), self.source("chart", tag)],
            "destination": {"server": "{{server}}", "namespace": "default"},
            "syncPolicy": {"automated": {"prune": true, "allowEmpty": true}},
        });
        let set = json!({
            "generators": [{"clusters": {"selector": {"matchLabels": {"env": env}}}}],
            "template": {"metadata": {"name": "on-{{nameNormalized}}"}, "spec": spec},
        });
        self.setting.management.apply(&argo_object("ApplicationSet", "add-ons", &set)).await;
    }

    async fn has_synced_add_ons(&self, tag: &str) {
        let is_synced = |it: &Value| {
            let sync = &it["status"]["sync"];
            sync["status"] == "Synced"
                && sync["comparedTo"]["sources"][0]["targetRevision"] == tag
                && it["operation"].is_null()
        };
        self.setting
            .list_when(APPLICATIONS, |all| all.len() == CLUSTERS && all.iter().all(is_synced))
            .await;
    }
}

#[tokio::test]
async fn a_budget_of_two_saves_eight_of_ten_clusters_and_all_recover() {
    let (mut argo, clusters) = (Argo::start().await, clusters(CLUSTERS).await);
    let second = argo.setting.brake().await;
    let setting = &argo.setting;
    argo.commit_all().await;
    for (number, cluster) in clusters.iter().enumerate() {
        let secret = labelled_secret(TEAM, &format!("c{number}"), &cluster.admin().kubeconfig());
        setting.management.apply(&merged(secret, &labels(&json!({"env": "prod"})))).await;
    }
    let _publisher = setting.publish(&json!({"form": "argocd", "intoNamespace": NAMESPACE})).await;
    let upgrade = async |version| {
        argo.deploy_add_ons(&format!("v{version}"), "prod").await;
        let uids = all_have(&clusters, &ADD_ONS, version).await;
        argo.has_synced_add_ons(&format!("v{version}")).await;
        uids
    };
    upgrade(1).await;
    upgrade(2).await;
    setting.assert_nothing_was_counted().await;

    for (version, change, tag, env) in
        [(2, "an emptied repository", "empty", "prod"), (3, "a mistyped selector", "v3", "prdo")]
    {
        let before = all_have(&clusters, &ADD_ONS, version).await;
        let refused = refusals([&setting.proxy, &second]).await;
        argo.deploy_add_ons(tag, env).await;
        setting.until_stopped([&setting.proxy, &second], &refused).await;

        // The manual's steps.
        argo.deploy_add_ons(&format!("v{version}"), "prod").await;
        for application in setting.list_when(APPLICATIONS, |_| true).await {
            let patch = if application["metadata"]["deletionTimestamp"].is_string() {
                json!({"metadata": {"finalizers": null}})
            } else if application["status"]["operationState"]["phase"] == "Running" {
                // This is what `argocd app terminate-op` does.
                json!({"status": {"operationState": {"phase": "Terminating"}}})
            } else {
                continue;
            };
            let name = application["metadata"]["name"].as_str().unwrap();
            setting
                .kubectl
                .run(&format!("-n {NAMESPACE} patch application {name} --type merge -p {patch}"))
                .await;
        }
        argo.has_synced_add_ons(&format!("v{version}")).await;
        setting.unlock().await;

        assert_within_budget(change, &before, &upgrade(version + 1).await);
        setting.assert_unlocked().await;
    }
}

#[tokio::test]
async fn directly_the_same_changes_empty_all_ten_clusters() {
    let (argo, clusters) = (Argo::start().await, clusters(CLUSTERS).await);
    argo.commit_all().await;
    for (number, cluster) in clusters.iter().enumerate() {
        argo.add_cluster(&format!("c{number}"), cluster).await;
    }
    for (change, tag, env) in
        [("an emptied repository", "empty", "prod"), ("a mistyped selector", "v1", "prdo")]
    {
        argo.deploy_add_ons("v1", "prod").await;
        all_have(&clusters, &ADD_ONS, 1).await;
        argo.has_synced_add_ons("v1").await;
        argo.deploy_add_ons(tag, env).await;
        until_all_is_lost(change, &clusters, &ADD_ONS).await;
    }
}
