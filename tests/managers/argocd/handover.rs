//! `fleetgate handover argocd`.

use super::*;

const DEPLOYED: [&str; 2] = ["generated", "from-chart"];

impl Argo {
    fn spec(&self, destination: &Value) -> Value {
        json!({"project": "default", "destination": destination, "syncPolicy": {"automated": {"prune": true}}})
    }

    /// The fields that ask for a version, in the ApplicationSet and in the Application.
    fn versions(&self, version: usize) -> [Value; 2] {
        let tag = &format!("v{version}");
        let chart = merged(self.source("chart", tag), &json!({"helm": {"releaseName": "chart"}}));
        [
            json!({"template": {"spec": {"sources": [self.source("generated", tag), chart]}}}),
            json!({"source": self.source("plain", tag)}),
        ]
    }
}

#[tokio::test]
async fn five_clusters_move_on_and_back_with_every_uid_kept_though_the_command_is_killed_at_each_step()
 {
    let (argo, clusters) = (Argo::start().await, clusters(5).await);
    let setting @ Setting { management, .. } = &argo.setting;
    for (number, cluster) in clusters.iter().enumerate() {
        argo.add_cluster(&format!("c{number}"), cluster).await;
    }
    for version in 1..=3 {
        argo.commit(version).await;
    }
    let [of_set, of_plain] = argo.versions(1);
    let set = json!({
        "generators": [{"clusters": {"selector": {"matchLabels": {"env": "prod"}}}}],
        "template": {"metadata": {"name": "on-{{nameNormalized}}"}, "spec": argo.spec(&json!({"server": "{{server}}", "namespace": "default"}))},
    });
    let set =
        management.apply(&argo_object("ApplicationSet", "generated", &merged(set, &of_set))).await;
    let plain = merged(argo.spec(&json!({"name": "c0", "namespace": "default"})), &of_plain);
    let plain = management.apply(&argo_object("Application", "plain", &plain)).await;
    let deployed = async |version| {
        (
            all_have(&clusters, &DEPLOYED, version).await,
            has(&clusters[0], &["plain"], version).await,
        )
    };
    let uids = deployed(1).await;
    let _publisher = setting.publish(&json!({"form": "argocd", "intoNamespace": NAMESPACE})).await;
    setting
        .list_when("/api/v1/secrets?labelSelector=fleetgate.dev/target", |all| all.len() == 5)
        .await;

    for (arguments, version) in [("argocd", 2), ("argocd --back --parallel 2", 3)] {
        setting.mend(arguments).await;
        setting.hand_over_with_kills(arguments, 5).await;
        let before = setting.forwarded_writes().await;
        for (object, spec) in [&set, &plain].into_iter().zip(argo.versions(version)) {
            management.patch(object, &json!({"spec": spec})).await;
        }
        assert_eq!(deployed(version).await, uids);
        let forwarded = setting.forwarded_writes().await - before;
        assert!(if version == 2 { forwarded >= 10 } else { forwarded == 0 }, "{forwarded}");
    }
}
