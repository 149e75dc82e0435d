//! What a second data thread costs, and what many idle watches cost a small read. The caller is Go's
//! client.

use futures_util::future::join_all;
use lab::fixtures::labelled_secret;
use lab::{Client, Proxy, until};
use serde_json::{Value, json};

use crate::load::Load;
use crate::origin::{QUIET_WATCH, SMALL};
use crate::rig::Rig;
use crate::samples::Samples;

const BOTH_CORES: &str = "0,1";
const BUSY: Load = Load { go_cores: Some(BOTH_CORES), ..Load::new(40_000, 2, 64) };
/// Each run is long enough to take in a recheck of every watch.
const STEADY: Load = Load { rate: Some(1000.0), ..Load::by_go(12_000, 2, 64) };
const WATCHES: usize = 100_000;
const WATCHES_PER_CONNECTION: usize = 500;

pub async fn run(rig: &Rig, only: &str) {
    let ns = rig.management.namespace("threads").await;
    rig.management.apply(&labelled_secret(&ns, "only", &rig.origin.client().kubeconfig())).await;
    if "cpu".starts_with(only) {
        cpu(rig, &ns).await;
    }
    if "watches".starts_with(only) {
        watches(rig, &ns).await;
    }
}

async fn start(rig: &Rig, ns: &str, cores: &str, settings: &Value) -> (Proxy, Client) {
    let proxy = rig.fleetgate_on(cores, ns).with(settings).start().await;
    let cluster = format!("secret/{ns}/only");
    proxy.healthy(&cluster).await;
    let client = proxy.client(&rig.token, &cluster);
    (proxy, client)
}

async fn cpu(rig: &Rig, ns: &str) {
    let mut contenders = Vec::new();
    for threads in [1, 2] {
        let started = start(rig, ns, BOTH_CORES, &json!({"threads": threads})).await;
        contenders.push((started, Samples::default(), Samples::default()));
    }
    for _ in 0..7 {
        for ((proxy, client), cpu, per_second) in &mut contenders {
            let before = proxy.process.cpu_time();
            per_second.push(BUSY.on(client, SMALL).await.per_second);
            cpu.push((proxy.process.cpu_time() - before) * 1e6 / BUSY.requests as f64);
        }
    }
    println!(
        "| Data threads | CPU for a 2 KiB read, µs | Ratio to one thread | Requests a second |\n|---|---|---|---|"
    );
    for (threads, (_, cpu, per_second)) in (1..).zip(&contenders) {
        println!("| {threads} | {cpu} | {} | {per_second} |", cpu.over(&contenders[0].1));
    }
}

async fn watches(rig: &Rig, ns: &str) {
    let quota = json!({"streams": 2 * WATCHES});
    let limits = json!({"perCallerAndCluster": quota, "perCaller": quota, "perCluster": quota, "maxConnectionsPerCluster": 4000});
    let (proxy, client) = start(rig, ns, "0", &json!({"threads": 2, "limits": limits})).await;
    let [mut p99s, mut cpus] = [(); 2].map(|()| [Samples::default(), Samples::default()]);
    // The two take turns, since a shared machine drifts.
    for _ in 0..5 {
        let mut open = Vec::new();
        for (watches, (p99, cpu)) in [0, WATCHES].into_iter().zip(p99s.iter_mut().zip(&mut cpus)) {
            while open.len() < watches {
                let client = client.apart();
                let watch = async |_| client.get(QUIET_WATCH).open().await.ok();
                open.extend(join_all((0..WATCHES_PER_CONNECTION).map(watch)).await);
            }
            until("the watches", async || {
                proxy.metric("fleetgate_open_streams").await == watches as f64
            })
            .await;
            let before = proxy.process.cpu_time();
            let outcome = STEADY.on(&client, SMALL).await;
            p99.push(outcome.percentile(99));
            cpu.push(
                (proxy.process.cpu_time() - before) * 100.0 * outcome.per_second
                    / STEADY.requests as f64,
            );
        }
    }
    println!(
        "\n| Idle watches | p99 of 1,000 reads a second, µs | Ratio to none | CPU, % of a core |\n|---|---|---|---|"
    );
    for ((watches, p99), cpu) in [0, WATCHES].iter().zip(&p99s).zip(&cpus) {
        println!("| {watches} | {p99} | {} | {cpu} |", p99.over(&p99s[0]));
    }
}
