//! k9s under the chart's `fleetgate-view` role. `make test-k9s` runs it.

use std::process::Command;

use lab::fixtures::{capi_cluster, eks_secret, merged, object};
use lab::{Cluster, Kubectl, Management, Process, ProxyBuilder, eventually, repository, tool};
use serde_json::json;

const VIEWER: &str = "system:serviceaccount:default:viewer";

#[tokio::test]
async fn k9s_shows_pods_to_a_viewer_who_is_told_that_it_may_not_do_everything() {
    let (management, cluster) = tokio::join!(Management::start(), Cluster::start());
    management.apply(&capi_cluster("default", "prod")).await;
    management.apply(&eks_secret("default", "prod", &cluster.admin().kubeconfig())).await;
    let spec = json!({"spec": {"containers": [{"name": "c", "image": "none"}]}});
    cluster.apply(&merged(object("v1", "Pod", "default", "shop-front"), &spec)).await;

    let admin = Kubectl::new(&management.admin());
    std::os::unix::fs::symlink(repository().join("deploy"), admin.home.join("deploy")).unwrap();
    let template = "template fleetgate deploy/helm/fleetgate --dry-run=server --kube-version=1.34.0 --set namespaces={*} -s templates/caller-roles.yaml";
    admin.feed("create -f -", admin.helm(template).await.ok()).await.ok();
    admin
        .run(&format!("create rolebinding viewer --clusterrole fleetgate-view --user {VIEWER}"))
        .await
        .ok();
    let using = json!({"namespace": "default", "group": "capi.fleetgate.dev", "resource": "clusters", "verb": "use"});
    management.allowed(VIEWER, &using).await;

    let builder = ProxyBuilder::new(env!("CARGO_BIN_EXE_fleetgate")).managed_by(&management);
    let proxy = builder.with(&json!({"sources": {"capi": {}}})).start().await;
    let token = management.token("default", "viewer", &json!({})).await;
    let viewer = Kubectl::new(&proxy.client(&token, "capi/default/prod"));
    assert!(viewer.run("auth can-i * *").await.failed().starts_with("no"));

    // Without this setting, k9s asks the internet for its latest version.
    viewer.home.write(".config/k9s/config.yaml", "k9s: {skipLatestRevCheck: true}\n");
    let k9s = format!(
        "stty cols 160 rows 40; exec {} --splashless -n default -c pods",
        tool("k9s").display()
    );
    let mut terminal = Command::new("script");
    terminal.args(["--quiet", "--flush", "--command", &k9s, "/dev/null"]);
    terminal.env_clear().envs([("PATH", env!("PATH")), ("TERM", "xterm"), ("USER", "viewer")]);
    terminal.env("HOME", viewer.home.path()).env("KUBECONFIG", &viewer.kubeconfig);
    let screen = Process::spawn(&mut terminal, viewer.home.join("screen"));
    eventually("k9s to show the pod", async || {
        screen.assert_running();
        let shown = screen.log();
        if shown.contains("shop-front") { Ok(()) } else { Err(shown) }
    })
    .await;
}
