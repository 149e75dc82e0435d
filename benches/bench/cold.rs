//! Helm and kubectl with no cache of their own, against a real API server that is far away.

use std::time::Instant;

use lab::fixtures::labelled_secret;
use lab::{Cluster, FarLink, Kubectl};
use serde_json::json;

use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 9;
const MEGABITS: f64 = 20.0;
const WAYS: [&str; 3] = ["Direct", "Without the document cache", "fleetgate"];

pub async fn run(rig: &Rig) {
    let cluster = Cluster::start().await;
    let admin = cluster.admin_account().await.0;
    let mut ways = Vec::new();
    for settings in [None, Some(json!({"documentCache": {"enabled": false}})), Some(json!({}))] {
        // Each way has a link of its own, so that it is charged only for its own probes.
        let link = FarLink::to(cluster.address, MEGABITS).await;
        let mut client = admin.via(link.address);
        let mut proxy = None;
        if let Some(settings) = settings {
            let ns = rig.management.namespace("cold").await;
            rig.management.apply(&labelled_secret(&ns, "far", &client.kubeconfig())).await;
            let started = proxy.insert(rig.fleetgate(&ns).with(&settings).start().await);
            client = started.client(&rig.token, &format!("secret/{ns}/far"));
        }
        ways.push((link, client, proxy));
    }

    println!("| Work | Figure | {} | Ratio, without | Ratio, with |", WAYS.join(" | "));
    println!("|---|---|---|---|---|---|---|");
    for work in ["helm install", "kubectl get pods"] {
        let mut figures: [[Samples; 3]; 2] = Default::default();
        // The first round is not counted. It opens the proxy's connections and fills its cache.
        for round in 0..=ROUNDS {
            for (index, (link, client, _)) in ways.iter().enumerate() {
                // A new home folder has no cache.
                let tools = Kubectl::new(client);
                tools.helm("create chart").await.ok();
                let (began, bytes) = (Instant::now(), link.bytes());
                match work {
                    "helm install" => {
                        tools.helm(&format!("install r{round}-{index} ./chart")).await.ok()
                    }
                    _ => tools.run("get pods").await.ok(),
                };
                if round > 0 {
                    figures[0][index].push(began.elapsed().as_secs_f64() * 1e3);
                    figures[1][index].push((link.bytes() - bytes) as f64 / 1024.0);
                }
            }
        }
        for (figure, [direct, plain, cached]) in
            ["Time, ms", "KiB over the link"].iter().zip(figures)
        {
            let ratios = format!("{} | {}", plain.over(&direct), cached.over(&direct));
            println!("| `{work}` | {figure} | {direct} | {plain} | {cached} | {ratios} |");
        }
    }
}
