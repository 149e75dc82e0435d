//! Flux's kustomize-controller. A file server takes the place of source-controller.

use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use lab::fixtures::*;
use lab::{ForwardProxy, free_address, until};
use serde_json::{Value, json};

use crate::files::Files;
use crate::setting::*;

/// Makes the GitRepository's artifact a revision with these ConfigMaps.
async fn commit(setting: &Setting, files: &Files, names: &[&str], version: usize) {
    let folder = format!("v{version}");
    for name in names {
        files.folder.write(&format!("{folder}/{name}.yaml"), deployed(name, version).to_string());
    }
    let archive = format!("{folder}.tar.gz");
    let mut tar = Command::new("tar");
    tar.current_dir(files.folder.path()).args(["-czf", &archive, "-C", &folder, "."]);
    lab::run(tar, "").await.ok();
    let hash = digest(&SHA256, &std::fs::read(files.folder.join(&archive)).unwrap());
    let hash = String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")));
    let status = json!({"status": {"artifact": {
        "url": format!("{}/{archive}", files.url), "path": archive, "digest": format!("sha256:{hash}"),
        "revision": format!("main@sha1:{version:040}"), "lastUpdateTime": "2026-01-01T00:00:00Z",
    }}});
    let patch =
        format!("-n {TEAM} patch gitrepository apps --subresource=status --type=merge -p {status}");
    setting.kubectl.run(&patch).await.ok();
}

/// Gives the Kustomization this way to its cluster, and waits until it has been applied so.
async fn connect(setting: &Setting, kube_config: Value) {
    let spec = json!({
        "interval": "1h", "retryInterval": "1s", "prune": true, "kubeConfig": kube_config,
        "sourceRef": {"kind": "GitRepository", "name": "apps"}, "serviceAccountName": "deployer",
    });
    let kustomization = object("kustomize.toolkit.fluxcd.io/v1", "Kustomization", TEAM, "apps");
    setting.management.apply(&merged(kustomization, &json!({"spec": spec}))).await;
    let is_applied = |it: &Value| {
        let is_ready = |condition: &Value| {
            condition["type"] == "Ready"
                && condition["status"] == "True"
                && condition["observedGeneration"] == it["metadata"]["generation"]
        };
        it["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_ready))
    };
    setting
        .list_when("/apis/kustomize.toolkit.fluxcd.io/v1/kustomizations", |all| is_applied(&all[0]))
        .await;
}

#[tokio::test]
async fn it_applies_and_prunes_as_a_tenant_and_moves_on_and_off_with_every_uid_kept() {
    let setting = Setting::new("flux", &["flux-system"]).await;
    let Setting { management, managed, .. } = &setting;
    management.install(&crd("cluster.x-k8s.io/v1beta2/Cluster", "Namespaced")).await;
    management.apply(&capi_cluster(TEAM, "prod")).await;
    management.apply(&eks_secret(TEAM, "prod", &managed.admin().kubeconfig())).await;

    // Flux sends the tenant's token, and also impersonates the account of that name in the cluster.
    let deployer = format!("system:serviceaccount:{TEAM}:deployer");
    managed
        .grant(
            "default",
            &deployer,
            &json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]}]),
        )
        .await;
    let rule = |resources: Value, verbs: Value| json!({"apiGroups": ["capi.fleetgate.dev"], "resources": resources, "verbs": verbs});
    let rules = json!([
        rule(json!(["clusters"]), json!(["use"])),
        rule(json!(["*"]), json!(["get", "list", "watch", "create", "update", "patch", "delete"])),
        rule(json!([format!("users/{deployer}")]), json!(["impersonate"])),
    ]);
    management.caller(TEAM, "deployer", &rules).await;

    let files = Files::serve().await;
    let spec = json!({"spec": {"url": "https://git.invalid/apps", "interval": "1h"}});
    let repository =
        merged(object("source.toolkit.fluxcd.io/v1", "GitRepository", TEAM, "apps"), &spec);
    setting.kubectl.feed("create -f -", repository.to_string()).await.ok();
    // A forward proxy takes the place of wildcard DNS.
    let dns = ForwardProxy::to(setting.proxy.address, None).await;
    let flags = format!(
        "--feature-gates=ObjectLevelWorkloadIdentity=true --metrics-addr={} --health-addr={}",
        free_address(),
        free_address()
    );
    let environment = [("HTTPS_PROXY", &*dns.url()), ("RUNTIME_NAMESPACE", "flux-system")];
    let _flux = setting
        .run("kustomize-controller", "flux-system/kustomize-controller", &flags, &environment)
        .await;

    let direct = json!({"secretRef": {"name": "prod-kubeconfig"}});
    commit(&setting, &files, &["kept", "dropped"], 1).await;
    connect(&setting, direct.clone()).await;
    let uids = has(managed, &["kept"], 1).await;
    assert_eq!(setting.forwarded_writes().await, 0);

    let _publisher = setting
        .publish(
            &json!({"form": "flux", "intoNamespace": "{namespace}", "serviceAccount": "deployer"}),
        )
        .await;
    let pointers = setting
        .list_when("/api/v1/configmaps?labelSelector=fleetgate.dev/target", |all| all.len() == 1)
        .await;
    connect(&setting, json!({"configMapRef": {"name": pointers[0]["metadata"]["name"]}})).await;
    let before = setting.forwarded_writes().await;
    commit(&setting, &files, &["kept"], 2).await;
    assert_eq!(has(managed, &["kept"], 2).await, uids);
    until("the prune", async || managed.stored(&deployed("dropped", 1)).await.is_null()).await;
    assert!(setting.forwarded_writes().await > before);

    connect(&setting, direct).await;
    let before = setting.forwarded_writes().await;
    commit(&setting, &files, &["kept"], 3).await;
    assert_eq!(has(managed, &["kept"], 3).await, uids);
    assert_eq!(setting.forwarded_writes().await, before);
}
