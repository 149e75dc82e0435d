//! Memory over half an hour of mixed traffic, cancellations, and churn of clusters and their agents.

use std::time::{Duration, Instant};

use lab::Soak;

use crate::rig::Rig;
use crate::samples::Samples;

const WARM_UP_MINUTES: usize = 4;
const MINUTES: usize = 30;

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("soak").await;
    // The token cache is small enough to fill during the warm-up, so that its growth is not
    // mistaken for a leak.
    let limits = serde_json::json!({"limits": {"maxCachedTokens": 500}});
    let replicas = rig.fleetgate(&ns).with(&limits).start_two_with_agents().await;
    let mut soak = Soak::new(&rig.management, &ns, &replicas[0]).await;
    soak.agents_at = &replicas;

    println!(
        "| Minute | Rounds | Served | The callers' replica, MiB | The other, MiB |\n|---|---|---|---|---|"
    );
    let mut medians = Vec::new();
    for minute in 1..=MINUTES {
        let began = Instant::now();
        let mut resident = [Samples::default(), Samples::default()];
        let (mut rounds, mut served) = (0, 0);
        while began.elapsed() < Duration::from_mins(1) {
            (rounds, served) = (rounds + 1, served + soak.round().await);
            for (samples, replica) in resident.iter_mut().zip(&replicas) {
                samples.push(replica.process.resident_kib() / 1024.0);
            }
        }
        assert!(served > 0);
        println!("| {minute} | {rounds} | {served} | {} | {} |", resident[0], resident[1]);
        medians.push(resident.map(|samples| samples.median()));
    }
    let growth =
        [0, 1].map(|at| (medians[MINUTES - 1][at] / medians[WARM_UP_MINUTES][at] - 1.0) * 100.0);
    println!(
        "\nFrom the first minute after warm-up to the last: {:+.1}% and {:+.1}%.",
        growth[0], growth[1]
    );
}
