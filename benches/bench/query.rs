//! Measures the time of a fleet query to a thousand clusters, and the memory for large answers.

use std::time::{Duration, Instant};

use lab::Client;
use lab::fixtures::labelled_secret;

use crate::fleet::create;
use crate::origin::{JSON_LIST, SLOW};
use crate::rig::Rig;
use crate::samples::Samples;

const CLUSTERS: usize = 1000;
const ROUNDS: usize = 7;

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("query").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    create(rig, (0..CLUSTERS).map(|n| labelled_secret(&ns, &format!("c{n}"), &kubeconfig))).await;
    let proxy = rig.fleetgate(&ns).start().await;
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
