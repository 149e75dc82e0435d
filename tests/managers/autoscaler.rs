//! Cluster Autoscaler, with the Role of its guide. The test plays Cluster API and the kubelet.

use lab::fixtures::*;
use lab::{free_address, repository, until};
use serde_json::{Value, json};

use crate::setting::*;

const CAPI: &str = "cluster.x-k8s.io/v1beta2";

impl Setting {
    /// Makes a MachineSet that may have up to two machines, with one that is a ready node.
    async fn node_group(&self) -> Value {
        let labels = json!({"cluster.x-k8s.io/cluster-name": "prod-1"});
        let machine_spec = json!({
            "clusterName": "prod-1", "bootstrap": {"dataSecretName": "none"},
            "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "LabMachine", "name": "none"},
        });
        let size = "cluster.x-k8s.io/cluster-api-autoscaler-node-group";
        let set = json!({
            "metadata": {"annotations": {format!("{size}-min-size"): "1", format!("{size}-max-size"): "2"}},
            "spec": {"clusterName": "prod-1", "replicas": 1, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": machine_spec}},
        });
        let set =
            self.management.apply(&merged(object(CAPI, "MachineSet", TEAM, "workers"), &set)).await;
        self.add_node(&set, "first").await;
        set
    }

    async fn add_node(&self, set: &Value, name: &str) {
        let id = format!("lab://{name}");
        let owner = json!({"apiVersion": CAPI, "kind": "MachineSet", "name": "workers", "uid": set["metadata"]["uid"]});
        let machine = merged(
            set["spec"]["template"].clone(),
            &json!({"metadata": {"ownerReferences": [owner]}, "spec": {"providerID": id}}),
        );
        self.management.apply(&merged(object(CAPI, "Machine", TEAM, name), &machine)).await;
        let status = json!({"status": {"nodeRef": {"name": name}}});
        self.kubectl
            .run(&format!(
                "-n {TEAM} patch machine {name} --subresource=status --type=merge -p {status}"
            ))
            .await
            .ok();
        let room = json!({"cpu": "4", "memory": "8Gi", "pods": "110"});
        let node = json!({
            "metadata": {"annotations": {"cluster.x-k8s.io/machine": name, "cluster.x-k8s.io/cluster-namespace": TEAM}},
            "spec": {"providerID": id},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        let node = merged(object("v1", "Node", "", name), &node);
        self.managed.create(&self.managed.admin(), &node).await;
        self.managed.patch(&node, &json!({"spec": {"taints": null}})).await;
    }
}

/// A pod that takes most of a node.
fn pod(name: &str, node: Option<&str>) -> Value {
    let container = json!({"name": "c", "image": "none", "resources": {"requests": {"cpu": "3"}}});
    merged(
        object("v1", "Pod", "default", name),
        &json!({"spec": {"nodeName": node, "containers": [container]}}),
    )
}

#[tokio::test]
async fn it_scales_up_and_down_across_a_rotation_and_exits_only_when_the_proxy_is_gone() {
    let setting = Setting::new("autoscaler", &[]).await;
    let Setting { management, managed, proxy, kubectl, .. } = &setting;
    let (first, first_account) = managed.admin_account().await;
    management.apply(&eks_secret(TEAM, "prod-1", &first.kubeconfig())).await;
    management.apply(&capi_cluster(TEAM, "prod-1")).await;
    let guide = std::fs::read_to_string(repository().join("docs/guides/cluster-api.md")).unwrap();
    kubectl
        .feed("apply -f -", guide.split("```").nth(1).unwrap().trim_start_matches("yaml"))
        .await
        .ok();
    kubectl.run("-n team-a create rolebinding autoscaler --role autoscaler --serviceaccount team-a:autoscaler").await.ok();
    let set = setting.node_group().await;
    managed.apply(&pod("running", Some("first"))).await;
    let id = "capi/team-a/prod-1";
    proxy.healthy(id).await;

    let token = management.token(TEAM, "autoscaler", &json!({})).await;
    let through = kubectl.home.write("through", proxy.client(&token, id).kubeconfig().to_string());
    let flags = format!(
        "--cloud-provider=clusterapi --kubeconfig={through} --cloud-config={} --clusterapi-cloud-config-authoritative \
         --address={} --scan-interval=1s --scale-down-unneeded-time=1s --scale-down-delay-after-add=1s \
         --unremovable-node-recheck-timeout=1s",
        kubectl.kubeconfig,
        free_address()
    );
    let autoscaler = setting.run("cluster-autoscaler", "team-a/autoscaler", &flags, &[]).await;
    let has_replicas = async |count: usize| {
        until("the autoscaler", async || {
            management.stored(&set).await["spec"]["replicas"] == count
        })
        .await;
    };
    let waiting = managed.apply(&pod("waiting", None)).await;
    let unschedulable = json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}});
    let patch = managed.admin().call("PATCH", "/api/v1/namespaces/default/pods/waiting/status");
    patch
        .header("content-type", "application/merge-patch+json")
        .body(unschedulable.to_string())
        .await
        .ok();
    has_replicas(2).await;

    management
        .apply(&eks_secret(TEAM, "prod-1", &managed.admin_account().await.0.kubeconfig()))
        .await;
    managed.delete(&first_account).await;
    until("the old token to be refused", async || first.get("/api").await.code == 401).await;
    setting.add_node(&set, "second").await;
    managed.delete(&waiting).await;
    has_replicas(1).await;
    assert_eq!(proxy.metric(r#"fleetgate_errors_total{reason="Forbidden"}"#).await, 0.0);

    autoscaler.process.assert_running();
    proxy.process.kill();
    assert!(!autoscaler.process.exit().await.success());
    autoscaler.says("lost master").await;
}
