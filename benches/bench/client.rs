//! Compares our HTTP/2 client with `h2`'s, by running the whole proxy once with each.

use std::time::Duration;

use lab::Proxy;
use lab::fixtures::labelled_secret;
use tokio::time::sleep;

use crate::fleet::{create, urls};
use crate::load::Load;
use crate::origin::{LIST, SMALL};
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 15;
const CLUSTERS: usize = 2000;
/// The pause before memory is measured, which lets the allocator return what it has freed.
const SETTLE: Duration = Duration::from_secs(3);

pub async fn run(rig: &Rig) {
    if !cfg!(feature = "compare-h2") {
        panic!("this suite needs both clients, so run `make bench-client`");
    }
    println!("| Figure | Ours | h2 | Ours / h2 |\n|---|---|---|---|");
    cpu(rig).await;
    memory(rig).await;
}

async fn start(rig: &Rig, ns: &str, uses_h2: bool) -> Proxy {
    match uses_h2 {
        true => rig.fleetgate(ns).env("FLEETGATE_USE_H2", "1").start().await,
        false => rig.fleetgate(ns).start().await,
    }
}

async fn cpu(rig: &Rig) {
    let ns = rig.management.namespace("client").await;
    rig.management.apply(&labelled_secret(&ns, "only", &rig.origin.client().kubeconfig())).await;
    let cluster = format!("secret/{ns}/only");
    let proxies = [start(rig, &ns, false).await, start(rig, &ns, true).await];
    for (title, path, load) in [
        ("2 KiB read, 16 x 8", SMALL, Load::new(12_800, 16, 8)),
        ("2 KiB read, one at a time", SMALL, Load::new(1500, 1, 1)),
        ("2 KiB write, 16 x 8", SMALL, Load { write: true, ..Load::new(6400, 16, 8) }),
        ("1 MiB list, 4 x 2", LIST, Load::new(120, 4, 2)),
    ] {
        let mut costs = [Samples::default(), Samples::default()];
        for round in 0..=ROUNDS {
            for which in [round % 2, 1 - round % 2] {
                let proxy = &proxies[which];
                let before = proxy.process.cpu_time();
                load.on(&proxy.client(&rig.token, &cluster), path).await;
                // The first round warms up.
                if round > 0 {
                    costs[which]
                        .push((proxy.process.cpu_time() - before) * 1e6 / load.requests as f64);
                }
            }
        }
        let [ours, h2] = costs;
        println!("| CPU for a {title}, µs | {ours} | {h2} | {} |", ours.over(&h2));
    }
}

/// Measures the memory of an idle connection. Each cluster starts with its probe's connection, so
/// one request to it adds exactly one more.
async fn memory(rig: &Rig) {
    let ns = rig.management.namespace("client").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    create(rig, (0..CLUSTERS).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig))).await;
    let ids = Vec::from_iter((0..CLUSTERS).map(|n| format!("secret/{ns}/c{n}")));
    let mut costs = Vec::new();
    for uses_h2 in [false, true] {
        let proxy = start(rig, &ns, uses_h2).await;
        proxy.metric_when("fleetgate_cluster_up", |up| up == CLUSTERS as f64).await;
        sleep(SETTLE).await;
        let before = proxy.process.resident_kib();
        let client = proxy.anonymous().with_token(&rig.token);
        Load::new(CLUSTERS, 1, 16).on_each(&client, &urls(&client, &ids)).await;
        sleep(SETTLE).await;
        costs.push((proxy.process.resident_kib() - before) / CLUSTERS as f64);
        assert_eq!(proxy.metric("fleetgate_upstream_connections").await, 2.0 * CLUSTERS as f64);
    }
    let [ours, h2] = [costs[0], costs[1]];
    println!("| Memory for an idle connection, KiB | {ours:.1} | {h2:.1} | {:.2} |", ours / h2);
}
