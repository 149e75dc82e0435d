//! Unmodified clients work through the proxy.

use lab::fixtures::{capi_cluster, eks_secret, sveltos_cluster, sveltos_secret};
use lab::{Kubectl, Process, Proxy, until};
use serde_json::json;

use crate::support::{Tenant, assert_contains, config_maps, everything};

/// Enrols two clusters called `prod`, one through Cluster API and one through Sveltos. Returns the
/// proxy, a controller's kubectl for the first cluster, and the controller's token.
async fn controller(tenant: &Tenant) -> (Proxy, Kubectl, String) {
    let ns = &tenant.ns;
    let fleet = tenant.fleet;
    tenant.apply(&capi_cluster(ns, "prod")).await;
    tenant.apply(&eks_secret(ns, "prod", &fleet.a.admin().kubeconfig())).await;
    let by_certificate =
        fleet.b.anonymous().with_certificate(&fleet.b.ca.client("admin", "system:masters"));
    tenant.apply(&sveltos_cluster(ns, "prod", &json!({}))).await;
    tenant
        .apply(&sveltos_secret(ns, "prod", &[("kubeconfig", &by_certificate.kubeconfig())]))
        .await;
    let proxy = tenant.proxy().start().await;
    let token = tenant.caller("controller", &everything()).await;
    let kubectl = Kubectl::new(&proxy.client(&token, &tenant.id("capi", "prod")));
    (proxy, kubectl, token)
}

#[tokio::test]
async fn kubectl_works_and_writes_land_only_in_the_cluster_named() {
    let tenant = Tenant::new().await;
    let (proxy, to_a, token) = controller(&tenant).await;
    let to_b = Kubectl::new(&proxy.client(&token, &tenant.id("sveltos", "prod")));
    let ns = &tenant.ns;
    let fleet = tenant.fleet;
    let stored = async |cluster: &lab::Cluster, name| {
        cluster.admin().get(&format!("{}/{name}", config_maps(ns))).await
    };

    for kubectl in [&to_a, &to_b] {
        kubectl.run(&format!("create namespace {ns}")).await.ok();
    }
    let mut watch = to_a.command("kubectl");
    watch.args(["-n", ns, "get", "configmaps", "-w", "--output-watch-events"]);
    let watch = Process::spawn(&mut watch, to_a.home.join("watch"));
    proxy.metric_when("fleetgate_open_streams", |open| open == 1.0).await;

    to_b.run(&format!("-n {ns} create configmap in-b")).await.ok();
    let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: in-a}, data: {k: applied}}";
    to_a.feed(&format!("-n {ns} apply -f -"), format!("---\n{manifest}")).await.ok();
    to_a.run(&format!(r#"-n {ns} patch configmap in-a -p {{"data":{{"k":"patched"}}}}"#))
        .await
        .ok();
    assert_eq!(
        to_a.run(&format!("-n {ns} get configmap in-a -o jsonpath={{.data.k}}")).await.ok(),
        "patched"
    );
    assert_contains(to_a.run("explain pod.spec.nodeName").await.ok(), "FIELD: nodeName");

    assert_eq!(stored(&fleet.a, "in-a").await.json()["data"]["k"], "patched");
    assert_eq!(stored(&fleet.b, "in-b").await.code, 200);
    for (cluster, name) in [(&fleet.b, "in-a"), (&fleet.a, "in-b"), (&fleet.management, "in-a")] {
        assert_eq!(stored(cluster, name).await.code, 404, "{name} is in the wrong cluster");
    }

    to_a.run(&format!("-n {ns} delete configmap in-a")).await.ok();
    assert_eq!(stored(&fleet.a, "in-a").await.code, 404);
    until("the watch to show the deletion", async || watch.log().contains("DELETED")).await;
    let log = watch.log();
    let events: Vec<_> = log.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(events, ["ADDED", "MODIFIED", "DELETED"]);
}

#[tokio::test]
async fn helm_installs_upgrades_and_uninstalls() {
    let tenant = Tenant::new().await;
    let (_proxy, helm, _) = controller(&tenant).await;
    let ns = &tenant.ns;
    let fleet = tenant.fleet;
    helm.home.write("chart/Chart.yaml", "apiVersion: v2\nname: chart\nversion: 1.0.0\n");
    let template =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: release}\ndata: {k: {{ .Values.k }}}\n";
    helm.home.write("chart/templates/map.yaml", template);
    let path = format!("{}/release", config_maps(ns));

    for (command, value) in [("install --create-namespace", "first"), ("upgrade", "second")] {
        helm.helm(&format!("{command} -n {ns} release ./chart --set k={value}")).await.ok();
        assert_eq!(fleet.a.admin().get(&path).await.json()["data"]["k"], value);
        assert_eq!(fleet.b.admin().get(&path).await.code, 404);
    }
    helm.helm(&format!("uninstall -n {ns} release")).await.ok();
    assert_eq!(fleet.a.admin().get(&path).await.code, 404);
}

#[tokio::test]
async fn kubectl_shows_why_a_cluster_is_unknown_and_does_not_take_it_for_a_deletion() {
    let tenant = Tenant::new().await;
    let proxy = tenant.proxy().start().await;
    let kubectl = Kubectl::new(&proxy.operator(&tenant.id("capi", "typo")));
    let output = kubectl.run("delete configmap x --ignore-not-found").await.failed();
    assert_contains(output, &format!("there is no cluster {}", tenant.id("capi", "typo")));
}
