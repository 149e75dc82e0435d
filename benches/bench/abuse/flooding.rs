//! Measures how much slower a request that needs a review becomes while clusters flood the
//! connections of their probes.

use std::time::{Duration, Instant};

use lab::fixtures::labelled_secret;
use lab::{Flood, FloodingServer, Proxy};
use serde_json::json;
use tokio::sync::oneshot;

use crate::fleet::create;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const FLOODING: usize = 200;
const PAUSE: Duration = Duration::from_millis(100);
const MOST_RATIO: f64 = 2.0;

pub async fn run(rig: &Rig, ns: &str, cluster: &str, tokens: &[String]) {
    println!(
        "\n| {FLOODING} clusters send | Hang-ups | Median ms, with none | With them | Ratio |"
    );
    println!("|---|---|---|---|---|");
    for (title, flood) in [
        ("One-byte DATA", Flood::OneByteData),
        ("Padding-only DATA", Flood::PaddingOnly),
        ("200 KB HEADERS", Flood::LargeHeaders),
    ] {
        let server = start_apart(flood).await;
        let flooding = rig.management.namespace("flooding").await;
        let kubeconfig = server.kubeconfig();
        create(
            rig,
            (0..FLOODING).map(|n| labelled_secret(&flooding, &format!("c{n}"), &kubeconfig)),
        )
        .await;
        let serving = async |namespaces: &[&str]| {
            // Probe often to keep the flood going, since only a probe reopens a closed connection.
            let settings = json!({"sources": {"secret": [{"namespaces": namespaces}]}, "health": {"interval": "2s"}});
            rig.fleetgate(ns).with(&settings).start().await
        };
        let quiet = median_ms(&serving(&[ns]).await, cluster, tokens).await;
        let loud = median_ms(&serving(&[ns, &flooding]).await, cluster, tokens).await;
        let hang_ups = server.hang_ups();
        let ratio = loud / quiet;
        println!("| {title} | {hang_ups} | {quiet:.1} | {loud:.1} | {ratio:.2} |");
        assert!(hang_ups >= FLOODING && ratio <= MOST_RATIO);
    }
}

/// Starts the flooding server on its own thread, so that it cannot delay the timed requests.
async fn start_apart(flood: Flood) -> FloodingServer {
    let (started, server) = oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || {
        runtime.block_on(async {
            let _ = started.send(FloodingServer::start(flood).await);
            std::future::pending::<()>().await;
        });
    });
    server.await.unwrap()
}

/// Returns the median latency of one request for each token. The proxy has not seen the tokens, so
/// every request needs a review.
async fn median_ms(proxy: &Proxy, cluster: &str, tokens: &[String]) -> f64 {
    let connection = proxy.anonymous().cluster(cluster);
    let mut times = Samples::default();
    for token in tokens {
        let began = Instant::now();
        connection.with_token(token).get(SMALL).await.ok();
        times.push(began.elapsed().as_secs_f64() * 1e3);
        tokio::time::sleep(PAUSE).await;
    }
    times.median()
}
