//! Checks the lab's fixtures, and what `fleetgate kubeconfig` writes for Sveltos, against the fleet
//! managers' real CRDs.

use std::process::Command;

use lab::fixtures::*;
use lab::{Cluster, Kubectl, ProxyBuilder};
use serde_json::json;

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [folder, binary] = &arguments[..] else {
        panic!("usage: upstream-schemas FOLDER-OF-CRDS PATH-TO-FLEETGATE");
    };
    let folder = std::fs::canonicalize(folder).unwrap();
    let cluster = Cluster::start().await;
    let kubectl = Kubectl::new(&cluster.admin());
    kubectl.run(&format!("apply --server-side -f {}", folder.display())).await.ok();
    kubectl.run("wait --for=condition=Established crd --all").await.ok();

    // Together, the objects below set every field that the sources read.
    let sveltos = json!({
        "kubeconfigName": "s", "kubeconfigKeyName": "k", "pullMode": false,
        "tokenRequestRenewalOption": {"renewTokenRequestInterval": "1h", "kubeconfigKeyName": "k"},
    });
    let workload = json!({"workloadIdentity": {"provider": "AWS", "endpoint": "https://e", "aws": {"clusterName": "c"}}});
    let objects = [
        capi_cluster("default", "c"),
        sveltos_cluster("default", "c", &sveltos),
        sveltos_cluster("default", "w", &workload),
        kubermatic_seed("default", "c", &json!({"name": "s", "namespace": "n", "fieldPath": "k"})),
        kubermatic_cluster("c", "cluster-c"),
    ];
    for object in &objects {
        // Server-side apply refuses a field that the schema does not have.
        cluster.apply(object).await;
    }
    println!("{} fixtures are valid against the upstream schemas", objects.len());

    let proxy = ProxyBuilder::new(binary).file("c", &cluster.admin().kubeconfig()).start().await;
    let user = Kubectl::new(&proxy.operator("file/default/c"));
    let mut generate = Command::new(binary);
    generate.args(["kubeconfig", "c", "-o", "sveltos", "--kubeconfig", &user.kubeconfig]);
    let form = lab::run(generate, "").await.ok();
    print!("{}", kubectl.feed("apply --server-side --validate=strict -f -", form).await.ok());
}
