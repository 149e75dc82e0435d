//! Measures the latency that the proxy adds to a read from a real API server.

use lab::Cluster;
use lab::fixtures::{config_map, labelled_secret, merged};
use serde_json::json;

use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 7;

pub async fn run(rig: &Rig) {
    let cluster = Cluster::start().await;
    let ns = rig.management.namespace("latency").await;
    cluster
        .apply(&merged(config_map("default", "small"), &json!({"data": {"k": "x".repeat(1600)}})))
        .await;
    let direct = cluster.admin_account().await.0;
    rig.management.apply(&labelled_secret(&ns, "real", &direct.kubeconfig())).await;
    let proxy = rig.fleetgate(&ns).start().await;
    let clients = [direct, proxy.client(&rig.token, &format!("secret/{ns}/real"))];

    let mut figures: [[Samples; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (way, client) in clients.iter().enumerate() {
            let outcome = Load::new(2000, 1, 1).on(client, SMALL).await;
            figures[0][way].push(outcome.percentile(50));
            figures[1][way].push(outcome.percentile(99));
        }
    }
    println!("| µs | Direct | Through fleetgate | Added |\n|---|---|---|---|");
    for (name, [direct, proxied]) in ["p50", "p99"].iter().zip(figures) {
        println!("| {name} | {direct} | {proxied} | {:.0} |", proxied.median() - direct.median());
    }
}
