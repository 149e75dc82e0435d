//! The example controllers of multicluster-runtime and of the Cluster Inventory API.

use lab::fixtures::*;
use serde_json::{Value, json};

use crate::setting::*;

const CONSUMER: &str = "fleet/consumer";

/// A setting with the cluster `secret/team-a/prod`, which the consumer may read.
async fn with_a_cluster(crds: &str) -> Setting {
    let setting = Setting::new(crds, &["fleet"]).await;
    setting
        .management
        .apply(&labelled_secret(TEAM, "prod", &setting.managed.admin().kubeconfig()))
        .await;
    let binding =
        "create rolebinding consumer --clusterrole fleetgate-view --serviceaccount fleet:consumer";
    setting.kubectl.run(&format!("-n {TEAM} {binding}")).await.ok();
    setting
}

async fn forwarded(setting: &Setting) -> usize {
    let report = setting.proxy.admin("/callers/secret/team-a/prod").await.ok().json();
    report["total"]["requests"].as_u64().unwrap() as usize
}

#[tokio::test]
async fn multicluster_runtime_follows_a_cluster_on_and_off() {
    let setting = with_a_cluster("").await;
    let Setting { management, managed, proxy, .. } = &setting;
    let label = labels(&json!({"sigs.k8s.io/multicluster-runtime-kubeconfig": "true"}));
    let original =
        merged(secret("fleet", "prod", &[("kubeconfig", &managed.admin().kubeconfig())]), &label);
    management.apply(&original).await;
    let consumer =
        setting.run("multicluster-runtime-example", CONSUMER, "--namespace=fleet", &[]).await;
    let sees = async |name: &str, cluster: &str| {
        managed.apply(&deployed(name, 1)).await;
        consumer.says(&format!(r#""name": "{name}", "cluster": "{cluster}""#)).await;
    };
    sees("first", "prod").await;
    let uids = has(managed, &["first"], 1).await;

    management.delete(&original).await;
    let (_files, publisher) =
        setting.publish(&json!({"form": "multicluster-runtime", "intoNamespace": "fleet"})).await;
    let pointers = setting
        .list_when("/api/v1/secrets?labelSelector=fleetgate.dev/target", |all| all.len() == 1)
        .await;
    let pointer = pointers[0]["metadata"]["name"].as_str().unwrap();
    sees("second", pointer).await;
    proxy.metric_when("fleetgate_open_streams", |streams| streams == 1.0).await;

    publisher.stop().await;
    management.delete(&object("v1", "Secret", "fleet", pointer)).await;
    management.apply(&original).await;
    sees("third", "prod").await;
    proxy.metric_when("fleetgate_open_streams", |streams| streams == 0.0).await;
    assert_eq!(has(managed, &["first"], 1).await, uids);
}

#[tokio::test]
async fn a_consumer_of_cluster_profiles_moves_on_and_off() {
    let setting = with_a_cluster("clusterprofile").await;
    let Setting { management, managed, kubectl, .. } = &setting;
    let spec = json!({"spec": {"containers": [{"name": "c", "image": "none"}]}});
    let pod = managed.apply(&merged(object("v1", "Pod", "default", "shop-front"), &spec)).await;

    // Another manager's profile, whose provider gives the cluster's own credential.
    let admin = managed.admin();
    let original = object("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "fleet", "prod");
    management
        .apply(&merged(original, &json!({"spec": {"clusterManager": {"name": "other"}}})))
        .await;
    let cluster = json!({"server": admin.url(), "certificate-authority-data": base64(&admin.ca)});
    let status = json!({"status": {"accessProviders": [{"name": "other", "cluster": cluster}]}});
    kubectl
        .run(&format!(
            "-n fleet patch clusterprofile prod --subresource=status --type=merge -p {status}"
        ))
        .await
        .ok();
    let provider = |name, file: &str| {
        let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": BINARY, "args": ["token", "--file", file]});
        json!({"name": name, "execConfig": plugin})
    };
    let credential = kubectl.home.write("credential", admin.token.unwrap());
    let providers =
        json!({"providers": [provider("fleetgate", TOKEN_FILE), provider("other", &credential)]});
    let providers = kubectl.home.write("providers.json", providers.to_string());

    let _publisher =
        setting.publish(&json!({"form": "clusterprofile", "intoNamespace": "fleet"})).await;
    let path =
        "/apis/multicluster.x-k8s.io/v1alpha1/clusterprofiles?labelSelector=fleetgate.dev/target";
    let is_healthy = |it: &Value| it["status"]["conditions"][0]["status"] == "True";
    let pointers = setting.list_when(path, |all| all.first().is_some_and(is_healthy)).await;
    let pointer = pointers[0]["metadata"]["name"].as_str().unwrap();
    for profile in ["prod", pointer, "prod"] {
        let before = forwarded(&setting).await;
        let flags = format!(
            "--namespace=fleet --clusterprofile={profile} --clusterprofile-provider-file={providers}"
        );
        let consumer = setting.run("clusterprofile-example", CONSUMER, &flags, &[]).await;
        consumer.says("[controller-runtime] pod: default/shop-front").await;
        assert_eq!(forwarded(&setting).await > before, profile == pointer);
    }
    assert_eq!(managed.stored(&pod).await["metadata"]["uid"], pod["metadata"]["uid"]);
}
