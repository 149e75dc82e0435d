//! The binary as a pod of the chart, with in-cluster configuration.

use std::process::Command;

use lab::fixtures::{config_map, merged, object};
use lab::{Client, Folder, Kubectl, Management, repository, run};
use serde_json::{Value, json};

use crate::node::{CLUSTER, Node};

const IMAGE: &str = "localhost/fleetgate:1";

/// No Docker engine is needed: the Dockerfile's last step lays out the files here.
async fn import_image() {
    let dockerfile = std::fs::read_to_string(repository().join("Dockerfile")).unwrap();
    let last = |instruction| dockerfile.rsplit_once(instruction).unwrap().1;
    let step = last("\nRUN ").split("\n\n").next().unwrap();
    let step = step.replace("/src/target/release/fleetgate", env!("CARGO_BIN_EXE_fleetgate"));
    let root = Folder::new();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{step} && chmod 755 .")]).current_dir(root.path());
    run(shell, "").await.ok();

    let config = format!(r#"{{"Entrypoint": {}}}"#, last("\nENTRYPOINT ").trim());
    let mut import = Command::new(repository().join("scripts/node-sandbox.sh"));
    import.args(["--import", IMAGE, &config]).arg(root.path());
    run(import, "").await.ok();
}

/// The chart's pod, with what the Deployment controller and ServiceAccount admission would add.
async fn replica(cluster: &Management) -> Value {
    let root_ca = json!({"data": {"ca.crt": cluster.ca.pem}});
    cluster.apply(&merged(config_map("fleet", "kube-root-ca.crt"), &root_ca)).await;
    let path = "/apis/apps/v1/namespaces/fleet/deployments/fleetgate";
    let mut pod = cluster.admin().get(path).await.ok().json()["spec"]["template"].take();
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
    merged(pod, &object("v1", "Pod", "fleet", "replica"))
}

/// A pod with the volume that docs/install.md gives to callers.
fn caller() -> Value {
    let manual = std::fs::read_to_string(repository().join("docs/install.md")).unwrap();
    let volumes = manual.split("```yaml").find(|block| block.starts_with("\nvolumes:")).unwrap();
    let volumes: Value = serde_saphyr::from_str(volumes.split("```").next().unwrap()).unwrap();
    let mount = json!({"name": "fleetgate", "mountPath": "/fleetgate"});
    let container =
        json!({"name": "main", "image": "localhost/busybox:1", "volumeMounts": [mount]});
    let spec = merged(volumes, &json!({"serviceAccountName": "reader", "containers": [container]}));
    merged(object("v1", "Pod", "callers", "reader"), &json!({"spec": spec}))
}

#[tokio::test]
async fn the_charts_pod_serves_a_caller_with_a_projected_token() {
    let (node, ()) = tokio::join!(Node::shared(), import_image());
    let cluster = &node.cluster;
    cluster.apply(&object("v1", "Namespace", "", "callers")).await;
    let tools = Kubectl::new(&cluster.admin());
    let (image, tag) = IMAGE.split_once(':').unwrap();
    let values = json!({
        "image": {"repository": image, "tag": tag, "pullPolicy": "Never"},
        "caBundle": {"namespaces": ["callers"]},
        "config": {"upstream": {"allowLoopback": true}},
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
    tools.run("-n callers create serviceaccount reader").await.ok();
    let binding = "--clusterrole fleetgate-view --serviceaccount callers:reader";
    tools.run(&format!("create rolebinding reader {binding}")).await.ok();

    let replica = replica(cluster).await;
    tokio::join!(node.run(replica), node.run(caller()));

    let read = async |file| {
        tools.run(&format!("-n callers exec reader -- cat /fleetgate/{file}")).await.ok()
    };
    let proxy = Client::new(([127, 0, 0, 1], 8443).into(), &read("ca.crt").await);
    let client = proxy.with_token(&read("token").await).cluster(CLUSTER);
    let pod = client.get("/api/v1/namespaces/fleet/pods/replica").await.ok();
    assert_eq!(pod.header("fleetgate-cluster"), Some(CLUSTER));
    client.get("/api/v1/secrets").await.refused(403, "Forbidden");
}
