//! Measures how long a change takes to have its effect, with every setting at its default.

use std::time::{Duration, Instant};

use lab::fixtures::{capi_cluster, fleet_crds, labelled_secret, secret};
use lab::{Client, Scripted, until};
use serde_json::json;

use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 11;
const WATCH: &str = "/api/v1/pods?watch=true&resourceVersion=1";

pub async fn run(rig: &Rig) {
    let management = &rig.management;
    let ns = rig.management.namespace("propagation").await;
    let (server, _feeds) = Scripted::streaming().await;
    let enrol = async |token: &str| {
        management.apply(&labelled_secret(&ns, "c", &server.kubeconfig_with(token))).await
    };
    enrol(Scripted::TOKEN).await;
    let settings = json!({
        "sources": {"capi": {"namespaces": [ns]}},
        "authentication": {"tokenFile": "tokens.csv"},
        "authorization": {"allowGroups": ["operators"]},
    });
    let proxy = rig.fleetgate(&ns).with(&settings).path("mounted");
    proxy.folder.mount("mounted", &[("value", &server.kubeconfig().to_string())]);
    let proxy = proxy.start().await;
    let id = format!("secret/{ns}/c");
    let client = proxy.operator(&id);
    let mounted = proxy.operator("file/default/mounted");
    println!("| From | To | Seconds |\n|---|---|---|");

    let mut written = Samples::default();
    let mut swapped = Samples::default();
    for token in (0..ROUNDS).map(|round| format!("token-{round}")) {
        server.accept(&token);
        enrol(&token).await;
        written.push(seconds(in_use(&client, &server, &token)).await);
        proxy.folder().mount("mounted", &[("value", &server.kubeconfig_with(&token).to_string())]);
        swapped.push(seconds(in_use(&mounted, &server, &token)).await);
    }
    println!("| A Secret is written | Its credential is in use | {written} |");
    println!("| A mounted Secret is swapped | Its credential is in use | {swapped} |");

    server.revoke(format!("token-{}", ROUNDS - 1));
    let renewal = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        enrol(Scripted::TOKEN).await
    };
    let (waited, _) =
        tokio::join!(seconds(async { client.get("/api").open().await.ok() }), renewal);
    println!("| A token dies a second before its renewal | A request succeeds | {waited:.2} |");

    management.install(&fleet_crds()[0]).await;
    management.apply(&secret(&ns, "late-kubeconfig", &[("value", &server.kubeconfig())])).await;
    management.apply(&capi_cluster(&ns, "late")).await;
    let found = seconds(proxy.healthy(&format!("capi/{ns}/late"))).await;
    println!("| A CRD is installed | Its cluster is healthy | {found:.1} |");

    let token = management.token(&ns, "watcher", &json!({})).await;
    let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    let binding =
        management.grant(&ns, &format!("system:serviceaccount:{ns}:watcher"), &rules).await;
    let mut watch = proxy.client(&token, &id).get(WATCH).open().await.ok();
    management.delete(&binding).await;
    println!("| A RoleBinding is deleted | Its watch ends | {:.1} |", seconds(watch.event()).await);

    let mut watch = client.get(WATCH).open().await.ok();
    management.delete(&labelled_secret(&ns, "c", &"")).await;
    println!("| A cluster is deleted | Its watch ends | {:.1} |", seconds(watch.event()).await);
}

async fn in_use(client: &Client, server: &Scripted, token: &str) {
    until("the new token to be sent", async || {
        client.get("/api").open().await.ok();
        server.last().values("authorization") == [format!("Bearer {token}")]
    })
    .await;
}

async fn seconds(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64()
}
