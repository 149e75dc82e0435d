//! Measures the proxy with thousands of clusters from real Secrets. All point at one origin, but
//! each has its own TLS settings, pool and probe, as separate clusters would.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use lab::fixtures::{labelled_secret, secret};
use lab::{Client, Proxy};
use serde_json::Value;
use tokio::time::sleep;

use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const SIZES: [usize; 2] = [500, 5000];
/// How long idle CPU is measured for. This covers two rounds of probes.
const IDLE: Duration = Duration::from_secs(30);
const ROUNDS: usize = 5;

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("fleet").await;
    let empty = rig.fleetgate(&ns).start().await.process.resident_kib();
    println!("With no cluster: {:.1} MiB.\n", empty / 1024.0);
    println!("| Clusters | Ready, s | All probed, s | KiB each | Idle, % of a core | Scrape, ms |");
    println!("|---|---|---|---|---|---|");
    let kubeconfig = rig.origin.client().kubeconfig();
    let mut ids = Vec::new();
    let mut last = None;
    for size in SIZES {
        drop(last.take());
        create(rig, (ids.len()..size).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig)))
            .await;
        ids = (0..size).map(|n| format!("secret/{ns}/c{n}")).collect();

        let began = Instant::now();
        let proxy = rig.fleetgate(&ns).start().await;
        let ready = began.elapsed().as_secs_f64();
        while proxy.metric("fleetgate_cluster_up").await < size as f64 {
            assert!(began.elapsed() < Duration::from_mins(2), "some clusters never became healthy");
            sleep(Duration::from_millis(500)).await;
        }
        let probed = began.elapsed().as_secs_f64();

        let client = proxy.anonymous().with_token(&rig.token);
        Load::new(size, 1, 16).on_each(&client, &urls(&client, &ids)).await;
        let cpu = proxy.process.cpu_time();
        sleep(IDLE).await;
        let idle = (proxy.process.cpu_time() - cpu) / IDLE.as_secs_f64() * 100.0;
        let each = (proxy.process.resident_kib() - empty) / size as f64;
        assert_eq!(proxy.metric("fleetgate_upstream_connections").await, 2.0 * size as f64);
        println!(
            "| {size} | {ready:.1} | {probed:.1} | {each:.0} | {idle:.1} | {} |",
            scrape(&proxy).await
        );
        last = Some((proxy, client));
    }
    let (proxy, client) = last.unwrap();
    spread(&proxy, &client, &ids).await;
    drop(proxy);
    unrelated(rig).await;
}

pub async fn create(rig: &Rig, objects: impl Iterator<Item = Value>) {
    let admin = &rig.management.admin();
    let create = |object| async move { rig.management.create(admin, &object).await };
    stream::iter(objects).for_each_concurrent(16, create).await;
}

pub fn urls(client: &Client, ids: &[String]) -> Vec<String> {
    ids.iter().map(|id| format!("{}{SMALL}", client.cluster(id).url())).collect()
}

async fn scrape(proxy: &Proxy) -> Samples {
    let mut times = Samples::default();
    for _ in 0..ROUNDS {
        let began = Instant::now();
        proxy.admin("/metrics").await.ok();
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    times
}

/// Compares the CPU cost of reads to one cluster with that of reads spread over all of them. Each
/// connection visits the clusters in its own order, so that requests seldom share a socket write.
async fn spread(proxy: &Proxy, client: &Client, ids: &[String]) {
    println!(
        "\n| CPU per 2 KiB read, µs | To one cluster | Spread over {} | Ratio |\n|---|---|---|---|",
        ids.len()
    );
    for (title, connections, load) in
        [("16 x 8", 16, Load::new(2500, 1, 8)), ("one at a time", 1, Load::new(5000, 1, 1))]
    {
        let mut costs = [Samples::default(), Samples::default()];
        for _ in 0..ROUNDS {
            for (cost, ids) in costs.iter_mut().zip([&ids[..1], ids]) {
                let before = proxy.process.cpu_time();
                let connection = async |_| {
                    let mut urls = urls(client, ids);
                    fastrand::shuffle(&mut urls);
                    load.on_each(client, &urls).await
                };
                join_all((0..connections).map(connection)).await;
                cost.push(
                    (proxy.process.cpu_time() - before) * 1e6
                        / (connections * load.requests) as f64,
                );
            }
        }
        let [one, all] = costs;
        println!("| {title} | {one} | {all} | {} |", all.over(&one));
    }
}

async fn unrelated(rig: &Rig) {
    let ns = rig.management.namespace("unrelated").await;
    let settled = async |proxy: &Proxy| {
        sleep(Duration::from_secs(5)).await;
        proxy.process.resident_kib() / 1024.0
    };
    let proxy = rig.fleetgate(&ns).start().await;
    let before = settled(&proxy).await;
    let release = "x".repeat(200 << 10);
    create(rig, (0..1024).map(|n| secret(&ns, &format!("release-{n}"), &[("release", &release)])))
        .await;
    let after = settled(&proxy).await;
    let fresh = settled(&rig.fleetgate(&ns).start().await).await;
    println!(
        "\n200 MiB of unrelated Secrets: {before:.1} MiB before, {after:.1} after, {fresh:.1} in a new process."
    );
}
