//! Measures the proxy with thousands of clusters from real Secrets. All point at one origin, but
//! each has its own TLS settings, pool and probe, as separate clusters would.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use lab::fixtures::{labelled_secret, secret};
use lab::{Client, Proxy};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const SIZES: [usize; 3] = [500, 4000, 15_000];
/// The clusters of the comparisons. All their connections fit within 20,000 descriptors.
const USUAL_SIZE: usize = SIZES[1];
/// How long idle CPU is measured for. This covers two rounds of probes.
const IDLE: Duration = Duration::from_secs(30);
const ROUNDS: usize = 5;

pub async fn run(rig: &Rig, only: &str) {
    if "secrets".starts_with(only) {
        secrets(rig).await;
    }
    if "files".starts_with(only) {
        files(rig).await;
    }
    if "unrelated".starts_with(only) {
        unrelated(rig).await;
    }
}

async fn secrets(rig: &Rig) {
    let ns = rig.management.namespace("fleet").await;
    let empty = rig.fleetgate(&ns).start().await.process.resident_kib();
    println!("With no cluster: {:.1} MiB.\n", empty / 1024.0);
    let mut table = "\n| Clusters | Ready, s | All probed, s | KiB each | Idle, % of a core | Sockets | Scrape, ms |".to_owned();
    table += "\n|---|---|---|---|---|---|---|";
    let kubeconfig = rig.origin.client().kubeconfig();
    let mut ids = Vec::new();
    for size in SIZES {
        create(rig, (ids.len()..size).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig)))
            .await;
        ids = (0..size).map(|n| format!("secret/{ns}/c{n}")).collect();

        let began = Instant::now();
        let proxy = rig.fleetgate(&ns).start().await;
        let ready = began.elapsed().as_secs_f64();
        all_healthy(&proxy, size).await;
        let probed = began.elapsed().as_secs_f64();

        let client = proxy.anonymous().with_token(&rig.token);
        Load::new(size, 1, 16).on_each(&client, &urls(&client, &ids)).await;
        let idle = idle_share(&proxy).await;
        let each = (proxy.process.resident_kib() - empty) / size as f64;
        let (sockets, scrape) =
            (proxy.metric("fleetgate_upstream_connections").await, scrape(&proxy).await);
        table += &format!(
            "\n| {size} | {ready:.1} | {probed:.1} | {each:.0} | {idle:.1} | {sockets} | {scrape} |"
        );
        if size == USUAL_SIZE {
            spread(&proxy, &client, &ids).await;
        }
    }
    println!("{table}");
}

async fn files(rig: &Rig) {
    let mut builder = rig.fleetgate("none");
    let kubeconfig = rig.origin.client().kubeconfig().to_string();
    let file = |n| json!({"name": format!("c{n}"), "path": builder.folder.write(&format!("c{n}"), &kubeconfig)});
    let sources = json!({"sources": {"file": Vec::from_iter((0..USUAL_SIZE).map(file))}});
    builder = builder.with(&sources);
    let proxy = builder.start().await;
    all_healthy(&proxy, USUAL_SIZE).await;
    // A file that has just changed is read again for a few seconds.
    sleep(Duration::from_secs(5)).await;
    println!(
        "\n{USUAL_SIZE} file sources take {:.1}% of a core at rest.",
        idle_share(&proxy).await
    );
}

async fn all_healthy(proxy: &Proxy, size: usize) {
    let began = Instant::now();
    while proxy.metric("fleetgate_cluster_up").await < size as f64 {
        assert!(began.elapsed() < Duration::from_mins(2), "some clusters never became healthy");
        sleep(Duration::from_millis(500)).await;
    }
}

/// The percentage of a core that the proxy takes with no requests.
async fn idle_share(proxy: &Proxy) -> f64 {
    let cpu = proxy.process.cpu_time();
    sleep(IDLE).await;
    (proxy.process.cpu_time() - cpu) / IDLE.as_secs_f64() * 100.0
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
