//! Measures the time and the memory of a fleet query, and of a fleet watch, of a thousand clusters.

use std::time::{Duration, Instant};

use lab::fixtures::labelled_secret;
use lab::{Client, Proxy, Stream};

use crate::fleet::create;
use crate::origin::{JSON_LIST, SLOW, SLOW_COLLECTION};
use crate::rig::Rig;
use crate::samples::Samples;

const CLUSTERS: usize = 1000;
const ROUNDS: usize = 7;
const WATCHES: usize = 10;

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("query").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    create(rig, (0..CLUSTERS).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig))).await;
    let mut proxy = rig.fleetgate(&ns).start().await;
    proxy.metric_when("fleetgate_cluster_up", |up| up == CLUSTERS as f64).await;
    let client = proxy.anonymous().with_token(&rig.token);

    let cold = seconds(&client).await;
    let mut warm = Samples::default();
    for _ in 0..ROUNDS {
        warm.push(seconds(&client).await);
    }
    println!(
        "{CLUSTERS} clusters with 50 ms replies: {cold:.2} s with no connection open, then {warm} s."
    );

    watches(&proxy, &client).await;

    // The reader takes at most 100 MiB a second.
    let before = proxy.process.resident_kib();
    let mut reply = client.get(&format!("/fleet/v1/query{JSON_LIST}")).open().await.ok();
    let mut read = 0;
    let mut most = before;
    let mut tail = Vec::new();
    while let Some(chunk) = reply.chunk().await.unwrap() {
        if (read + chunk.len()) >> 20 > read >> 20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            most = most.max(proxy.process.resident_kib());
        }
        read += chunk.len();
        tail.extend_from_slice(&chunk[chunk.len().saturating_sub(100)..]);
    }
    assert_whole(&tail);
    println!(
        "{} MiB of lists to a slow reader: at most {:.0} MiB more memory.",
        read >> 20,
        (most - before) / 1024.0
    );

    proxy.restart().await;
    proxy.metric_when("fleetgate_cluster_up", |up| up == CLUSTERS as f64).await;
    let began = Instant::now();
    synced_watch(&client.apart()).await;
    println!(
        "With no connection open, a watch is synced in {:.2} s.",
        began.elapsed().as_secs_f64()
    );
}

/// Opens several watches, since the first few fit in memory that earlier work has freed. The
/// connections to the clusters are open already.
async fn watches(proxy: &Proxy, client: &Client) {
    let before = proxy.process.resident_kib();
    let mut times = Samples::default();
    let mut open = Vec::new();
    for count in 1..=WATCHES {
        let began = Instant::now();
        open.push(synced_watch(client).await);
        times.push(began.elapsed().as_secs_f64());
        proxy.metric_when("fleetgate_open_streams", |it| it == (count * CLUSTERS) as f64).await;
    }
    let each = (proxy.process.resident_kib() - before) / (WATCHES * CLUSTERS) as f64;
    println!(
        "A watch of {CLUSTERS} clusters is synced in {times} s, and takes {each:.1} KiB for each."
    );
}

async fn synced_watch(client: &Client) -> Stream {
    let mut watch =
        client.get(&format!("/fleet/v1/query{SLOW_COLLECTION}?watch=true")).open().await.ok();
    let mut synced = 0;
    while synced < CLUSTERS {
        let line = watch.event().await.unwrap();
        assert!(line["error"].is_null(), "{line}");
        synced += usize::from(line["type"] == "SYNCED");
    }
    watch
}

async fn seconds(client: &Client) -> f64 {
    let began = Instant::now();
    assert_whole(&client.get(&format!("/fleet/v1/query{SLOW}")).await.ok().body);
    began.elapsed().as_secs_f64()
}

fn assert_whole(answer: &[u8]) {
    let summary = serde_json::json!({"summary": {"succeeded": CLUSTERS, "failed": 0}});
    assert!(answer.ends_with(format!("{summary}\n").as_bytes()));
}
