//! The admin page in headless Chromium. `make test-browser` runs it.

use std::process::Command;

use lab::fixtures::{
    capi_cluster, eks_secret, kubeconfig, merged, sveltos_cluster, sveltos_secret,
};
use lab::{Cluster, Folder, Management, Proxy, ProxyBuilder, Scripted, free_address};
use serde_json::json;

const BINARY: &str = env!("CARGO_BIN_EXE_fleetgate");

async fn chromium(proxy: &Proxy, fragment: &str, action: &str) -> String {
    let profile = Folder::new();
    let mut command = Command::new("chromium");
    command
        .args("--headless --disable-gpu --disable-quic --no-first-run --disable-sync".split(' '));
    command.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--hide-scrollbars",
    ]);
    command.args([
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,545",
    ]);
    // Chromium refuses to start as root unless its sandbox is off.
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    command.arg(format!("--user-data-dir={}", profile.path().display()));
    command.args([action, &format!("http://{}/{fragment}", proxy.admin_address)]);
    lab::run(command, "").await.ok()
}

/// The ids of the rows that are not hidden once the page's script has run, in order.
async fn shown(proxy: &Proxy, filter: &str) -> Vec<String> {
    let dom = chromium(proxy, &format!("#filter={filter}"), "--dump-dom").await;
    let id =
        |row: &str| row.split_once("href=\"health/").unwrap().1.split('"').next().unwrap().into();
    let ids: Vec<_> = dom.split("<div class=\"row\" role=\"row\">").skip(1).map(id).collect();
    assert!(dom.contains(&format!("role=\"status\">{}</span>", ids.len())));
    ids
}

#[tokio::test]
async fn markup_from_a_cluster_stays_text() {
    let markup = "<img/src=x/onerror=document.title='owned'></section><script>alert(1)</script>";
    let server = Scripted::plain().await;
    server.answer_probes(500, &format!("[-]{markup} failed"));
    let entry = json!({"name": "c", "path": "c", "labels": {"note": markup}});
    let builder = ProxyBuilder::new(BINARY).file("c", &server.kubeconfig());
    let proxy = builder.with(&json!({"sources": {"file": [entry]}})).start().await;
    proxy.in_state("file/default/c", "unhealthy").await;

    let dom = chromium(&proxy, "", "--dump-dom").await;
    assert_eq!(dom.matches(&markup.replace('<', "&lt;").replace('>', "&gt;")).count(), 2, "{dom}");
    assert!(!dom.contains("<img") && dom.contains("<title>fleetgate</title>"), "{dom}");
    assert!(
        proxy
            .admin("/")
            .await
            .header("content-security-policy")
            .unwrap()
            .contains("default-src 'none'")
    );
}

#[tokio::test]
async fn the_filter_finds_one_of_five_thousand() {
    let entry = |n: u32| json!({"name": format!("c{n:04}"), "path": "absent", "labels": {"shard": (n % 1000).to_string()}});
    let settings = json!({"sources": {"file": Vec::from_iter((0..5000).map(entry))}});
    let proxy = ProxyBuilder::new(BINARY).with(&settings).start().await;
    assert_eq!(shown(&proxy, "").await.len(), 5000);
    assert_eq!(shown(&proxy, "SHARD%3D999+c3").await, ["file/default/c3999"]);
}

/// This test also saves the manual's screenshot as `target/tmp/admin-page.png`.
#[tokio::test]
async fn faults_come_first() {
    let (management, cluster) = tokio::join!(Management::start(), Cluster::start());
    let ns = "team-a";
    management.apply(&lab::fixtures::object("v1", "Namespace", "", ns)).await;
    let working = cluster.admin_account().await.0.kubeconfig();
    let user = json!({"token": "opaque"});
    let closed = kubeconfig(&format!("https://{}", free_address()), &cluster.ca.pem, &user);
    let revoked = cluster.anonymous().with_token("revoked").kubeconfig();
    for (name, kubeconfig) in [
        ("prod-1", Some(&working)),
        ("prod-2", Some(&working)),
        ("prod-3", Some(&closed)),
        ("staging", Some(&revoked)),
        ("trial", None),
    ] {
        let labels = json!({"metadata": {"labels": {"env": name.split('-').next()}}});
        management.apply(&merged(capi_cluster(ns, name), &labels)).await;
        if let Some(kubeconfig) = kubeconfig {
            management.apply(&eks_secret(ns, name, kubeconfig)).await;
        }
    }
    management
        .apply(&sveltos_cluster(ns, "edge", &json!({"kubeconfigKeyName": "re-kubeconfig"})))
        .await;
    management.apply(&sveltos_secret(ns, "edge", &[("kubeconfig", &working)])).await;
    let sources = json!({"sources": {"capi": {}, "sveltos": {}}});
    let proxy = ProxyBuilder::new(BINARY).managed_by(&management).with(&sources).start().await;
    proxy.metric_when("fleetgate_cluster_up", |up| up == 3.0).await;
    proxy.in_state("capi/team-a/prod-3", "unhealthy").await;
    proxy.in_state("capi/team-a/staging", "unhealthy").await;

    let names = async |filter| {
        Vec::from_iter(
            shown(&proxy, filter).await.iter().map(|id| id.rsplit('/').next().unwrap().to_owned()),
        )
    };
    assert_eq!(names("").await, ["prod-3", "staging", "trial", "edge", "prod-1", "prod-2"]);
    assert_eq!(names("healthy+env%3Dprod").await, ["prod-1", "prod-2"]);
    chromium(&proxy, "", concat!("--screenshot=", env!("CARGO_TARGET_TMPDIR"), "/admin-page.png"))
        .await;
}
