//! The binary as a pod of the chart, with in-cluster configuration, and its callers as pods.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use lab::fixtures::{config_map, labelled_secret, merged, object};
use lab::{Client, Cluster, Folder, Kubectl, Management, eventually, repository, run};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::node::{CLUSTER, Node};

const IMAGE: &str = concat!("localhost/fleetgate:", env!("CARGO_PKG_VERSION"));
const EXAMPLE: &str = "cluster-identity";

/// Imports the archive that `make image` has written.
async fn import_image() {
    let mut import = Command::new(repository().join("scripts/node-sandbox.sh"));
    import.args(["--import-archive", "localhost/fleetgate"]);
    import.arg(repository().join("target/fleetgate.oci.tar"));
    run(import, "").await.ok();
}

async fn import_example_image(name: &str) {
    let dockerfile = repository().join("examples/controller/Dockerfile");
    let dockerfile = std::fs::read_to_string(dockerfile).unwrap();
    let entrypoint = dockerfile.rsplit_once("\nENTRYPOINT ").unwrap().1.trim();
    let root = Folder::new();
    std::fs::copy(repository().join("target/go/controller"), root.join("controller")).unwrap();
    std::fs::set_permissions(root.path(), Permissions::from_mode(0o755)).unwrap();
    let mut import = Command::new(repository().join("scripts/node-sandbox.sh"));
    import.args(["--import", name, &format!(r#"{{"Entrypoint": {entrypoint}}}"#)]).arg(root.path());
    run(import, "").await.ok();
}

/// A Deployment's pod, as its controller would make it.
async fn pod_of(cluster: &Management, namespace: &str, deployment: &str) -> Value {
    let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{deployment}");
    let template = cluster.admin().get(&path).await.ok().json()["spec"]["template"].take();
    merged(template, &object("v1", "Pod", namespace, "replica"))
}

/// The chart's pod, with what ServiceAccount admission would add.
async fn replica(cluster: &Management) -> Value {
    let root_ca = json!({"data": {"ca.crt": cluster.ca.pem}});
    cluster.apply(&merged(config_map("fleet", "kube-root-ca.crt"), &root_ca)).await;
    let mut pod = pod_of(cluster, "fleet", "fleetgate").await;
    let namespace = json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
    let sources = json!([
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt"}},
        {"downwardAPI": {"items": [namespace]}},
    ]);
    let volume = json!({"name": "account", "projected": {"sources": sources}});
    let mount =
        json!({"name": "account", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
    pod["spec"]["volumes"].as_array_mut().unwrap().push(volume);
    pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    pod
}

/// The pod of the guide's Deployment, with a shell in place of the controller and its kubeconfig.
fn caller() -> Value {
    let guide = std::fs::read_to_string(repository().join("docs/guides/controller.md")).unwrap();
    let block =
        guide.split("```yaml").find(|block| block.starts_with("\n# deployment.yaml")).unwrap();
    let mut deployment: Value = serde_saphyr::from_str(block.split("```").next().unwrap()).unwrap();
    let mut spec = deployment["spec"]["template"]["spec"].take();
    spec["serviceAccountName"] = "reader".into();
    spec["containers"][0]["image"] = "localhost/busybox:1".into();
    spec["containers"][0]["args"].take();
    spec["volumes"][0]["projected"]["sources"].as_array_mut().unwrap().truncate(2);
    merged(object("v1", "Pod", "callers", "reader"), &json!({"spec": spec}))
}

/// The node, once the chart's pod is ready on it.
async fn node_with_chart() -> &'static Node {
    static NODE: OnceCell<&Node> = OnceCell::const_new();
    NODE.get_or_init(install_chart).await
}

async fn install_chart() -> &'static Node {
    let (node, ()) = tokio::join!(Node::shared(), import_image());
    let cluster = &node.cluster;
    for namespace in ["callers", EXAMPLE] {
        cluster.apply(&object("v1", "Namespace", "", namespace)).await;
    }
    let tools = Kubectl::new(&cluster.admin());
    let values = json!({
        "image": {"repository": "localhost/fleetgate", "pullPolicy": "Never"},
        "namespaces": ["*"],
        "caBundle": {"namespaces": ["callers", EXAMPLE]},
        "config": {"serveManagementCluster": true, "upstream": {"allowLoopback": true}},
        "agents": {"enabled": true},
        // No kube-proxy leads the Service's address to the API server.
        "extraEnv": [
            {"name": "KUBERNETES_SERVICE_HOST", "value": cluster.address.ip()},
            {"name": "KUBERNETES_SERVICE_PORT", "value": cluster.address.port().to_string()},
        ],
    });
    tools.home.write("values.json", values.to_string());
    let mut install = tools.command("helm");
    install.args([
        "install",
        "fleetgate",
        "-n",
        "fleet",
        "--create-namespace",
        "-f",
        "values.json",
    ]);
    install.arg(repository().join("deploy/helm/fleetgate"));
    run(install, "").await.ok();
    // No DNS knows the replicas' Service, and a replica waits for its peers before it is ready.
    let config_maps = tools.run("-n fleet get configmaps -o json").await.ok();
    let with_address = config_maps.replace("fleetgate-peers.fleet.svc.cluster.local.", "127.0.0.1");
    tools.feed("replace -f -", with_address).await.ok();
    node.run(replica(cluster).await).await;
    node
}

#[tokio::test]
async fn the_charts_pod_serves_a_caller_with_a_projected_token() {
    let node = node_with_chart().await;
    let tools = Kubectl::new(&node.cluster.admin());
    tools.run("-n callers create serviceaccount reader").await.ok();
    let binding = "--clusterrole fleetgate-view --serviceaccount callers:reader";
    tools.run(&format!("create rolebinding reader {binding}")).await.ok();
    node.run(caller()).await;

    let read = async |file| {
        tools.run(&format!("-n callers exec reader -- cat /var/run/fleetgate/{file}")).await.ok()
    };
    let proxy = Client::new(([127, 0, 0, 1], 8443).into(), &read("ca.crt").await);
    let client = proxy.with_token(&read("token").await).cluster(CLUSTER);
    let pod = client.get("/api/v1/namespaces/fleet/pods/replica").await.ok();
    assert_eq!(pod.header("fleetgate-cluster"), Some(CLUSTER));
    client.get("/api/v1/secrets").await.refused(403, "Forbidden");
}

#[tokio::test]
async fn the_example_controller_runs_as_its_deployments_pod() {
    let node = node_with_chart().await;
    let cluster = &node.cluster;
    let manifests = std::fs::read(repository().join("examples/controller/deploy.yaml")).unwrap();
    Kubectl::new(&cluster.admin()).feed("apply --server-side -f -", manifests).await.ok();
    let mut pod = pod_of(cluster, EXAMPLE, EXAMPLE).await;
    let container = &mut pod["spec"]["containers"][0];
    import_example_image(container["image"].as_str().unwrap()).await;
    // No DNS or kube-proxy leads the Service's name to the proxy.
    container["args"] = json!(["--server=https://localhost:8443"]);
    node.run(pod).await;

    let path = format!("/api/v1/namespaces/callers/configmaps/{EXAMPLE}");
    let written =
        eventually("the example's ConfigMap", async || cluster.admin().get(&path).await.success());
    assert_eq!(written.await.json()["data"]["id"], CLUSTER);
}

#[tokio::test]
async fn the_pod_that_enrol_describes_connects_to_the_charts_pod() {
    let node = node_with_chart().await;
    let cluster = &node.cluster;
    cluster.apply(&object("v1", "Namespace", "", "edge")).await;
    // The example's test counts on the node's cluster having one id.
    let edge = Cluster::start().await;
    cluster.apply(&labelled_secret("edge", "edge", &edge.admin().kubeconfig())).await;
    let bundle = cluster.stored(&config_map("fleet", "fleetgate-ca")).await;
    let ca = bundle["data"]["ca.crt"].as_str().unwrap();
    let tools = Kubectl::new(&cluster.admin());
    let mut enrol = Command::new(env!("CARGO_BIN_EXE_fleetgate"));
    enrol.args(["agent", "enrol", "secret/edge/edge", "--agent-namespace=edge"]);
    enrol.args([
        "--server=https://localhost:8444",
        "--image",
        IMAGE,
        "--kubeconfig",
        &tools.kubeconfig,
    ]);
    enrol.args(["--certificate-authority", &tools.home.write("ca.crt", ca)]);
    enrol.arg(format!("--target={}", edge.address));
    // Only the management cluster has a node, and `--context` refuses to install an agent there.
    tools.feed("apply -f -", run(enrol, "").await.ok()).await.ok();

    // Both pods are on the host's network, where the proxy has taken that port.
    let pod = pod_of(cluster, "edge", "fleetgate-agent").await.to_string().replace("8080", "8081");
    node.run(serde_json::from_str(&pod).unwrap()).await;
    let token = cluster
        .caller(
            "edge",
            "controller",
            &json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
        )
        .await;
    let proxy = Client::new(([127, 0, 0, 1], 8443).into(), ca).with_token(&token);
    let status = proxy.get("/fleet/v1/clusters/secret/edge/edge").await.ok().json();
    assert_eq!(status["agent"]["tunnels"], 1);
    let client = proxy.cluster("secret/edge/edge");
    eventually("an answer", async || client.get("/api").await.success()).await;
}
