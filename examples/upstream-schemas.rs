//! Checks the lab's fixtures, and what `fleetgate kubeconfig` and `fleetgate publish` write, against
//! the fleet managers' real CRDs.

use std::process::Command;

use lab::fixtures::*;
use lab::{Kubectl, Management, Proxy, ProxyBuilder, Publisher, eventually};
use serde_json::json;

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [folder, binary] = &arguments[..] else {
        panic!("usage: upstream-schemas FOLDER-OF-CRDS PATH-TO-FLEETGATE");
    };
    let folder = std::fs::canonicalize(folder).unwrap();
    let cluster = Management::without_crds().await;
    let kubectl = Kubectl::new(&cluster.admin());
    kubectl.install_crds(&folder).await;

    // Together, the objects below set every field that the sources read.
    let checks = json!([{"name": "n", "condition": "c", "resourceSelectors": [{"group": "", "version": "v1", "kind": "Node"}]}]);
    let sveltos = json!({
        "kubeconfigName": "s", "kubeconfigKeyName": "k", "pullMode": false,
        "tokenRequestRenewalOption": {"renewTokenRequestInterval": "1h", "kubeconfigKeyName": "k"},
        "paused": true, "activeWindow": {"from": "0 1 * * *", "to": "0 2 * * *"}, "consecutiveFailureThreshold": 5,
        "readinessChecks": checks, "livenessChecks": checks,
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

    let builder = ProxyBuilder::new(binary)
        .managed_by(&cluster)
        .file("c", &cluster.admin().kubeconfig())
        .with(&json!({"serveManagementCluster": true}));
    let proxy = builder.with(&json!({"sources": {"capi": {}, "sveltos": {}}})).start().await;
    proxy.healthy("file/default/c").await;
    let user = Kubectl::new(&proxy.operator("file/default/c"));
    let mut generate = Command::new(binary);
    generate.args(["kubeconfig", "--all", "-o", "sveltos", "--kubeconfig", &user.kubeconfig]);
    let form = lab::run(generate, "").await.ok();
    print!("{}", kubectl.feed("apply --server-side --validate=strict -f -", form).await.ok());

    let into = cluster.namespace("pointers").await;
    let target = |form| json!({"name": form, "form": form, "intoNamespace": into, "sources": ["*"], "namespaces": ["*"], "originalsIgnored": true});
    let mut publisher = Publisher::new(&proxy, Proxy::OPERATOR_TOKEN, &cluster.admin(), &into);
    let targets = ["sveltos", "clusterprofile"].map(target);
    let replica = publisher.set(&json!({"targets": targets})).start().await;
    replica.metric_when("fleetgate_publish_pointers{state=\"current\"", |count| count == 8.0).await;
    // The server drops a field that the schema does not have, so a dry run would want to write it again.
    eventually("every pointer to be stored as it was written", async || {
        let writes = publisher.dry_run().await.ok();
        if writes.is_empty() { Ok(()) } else { Err(writes) }
    })
    .await;
    println!("8 published pointers are valid against the upstream schemas");
}
