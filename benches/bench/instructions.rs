//! Counts the instructions of a warm request with valgrind. Unlike time, the count does not drift.

use lab::Folder;
use lab::fixtures::labelled_secret;

use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;

/// The numbers of requests in two runs. Subtracting one run's instructions from the other's removes
/// the cost of starting and stopping.
const RUNS: [usize; 2] = [1600, 9600];

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("instructions").await;
    rig.management.apply(&labelled_secret(&ns, "only", &rig.origin.client().kubeconfig())).await;
    println!("| 2 KiB requests | Instructions each |\n|---|---|");
    for (title, load) in [
        ("Reads, one at a time", Load::new(0, 1, 1)),
        ("Reads, HTTP/2, 16 x 8", Load::new(0, 16, 8)),
        ("Writes, HTTP/2, 16 x 8", Load { write: true, ..Load::new(0, 16, 8) }),
        ("Reads, HTTP/1.1, 32 x 1", Load { http1: true, ..Load::new(0, 32, 1) }),
    ] {
        let few = count(rig, &ns, Load { requests: RUNS[0], ..load }).await;
        let many = count(rig, &ns, Load { requests: RUNS[1], ..load }).await;
        println!("| {title} | {:.0} |", (many - few) / (RUNS[1] - RUNS[0]) as f64);
    }
}

async fn count(rig: &Rig, ns: &str, load: Load) -> f64 {
    let folder = Folder::new();
    let output = format!("--callgrind-out-file={}", folder.join("counts").display());
    let proxy =
        rig.fleetgate(ns).under(&["valgrind", "--tool=callgrind", "--trace-children=yes", &output]);
    let proxy = proxy.with(&serde_json::json!({"shutdown": {"delay": "0s"}})).start().await;
    let cluster = format!("secret/{ns}/only");
    proxy.healthy(&cluster).await;
    load.on(&proxy.client(&rig.token, &cluster), SMALL).await;
    proxy.process.terminate();
    assert!(proxy.process.exit().await.success());
    let counts = std::fs::read_to_string(folder.join("counts")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
}
