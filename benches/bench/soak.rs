//! Memory over ten minutes of mixed traffic, cancellations and cluster churn.

use std::time::{Duration, Instant};

use lab::Soak;

use crate::rig::Rig;
use crate::samples::Samples;

const WARM_UP_MINUTES: usize = 2;
const MINUTES: usize = 10;

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("soak").await;
    // The token cache is small enough to fill during the warm-up, so that its growth is not
    // mistaken for a leak.
    let limits = serde_json::json!({"limits": {"maxCachedTokens": 500}});
    let proxy = rig.fleetgate(&ns).with(&limits).start().await;
    let mut soak = Soak::new(&rig.management, &ns, &proxy).await;

    println!("| Minute | Rounds | Resident MiB |\n|---|---|---|");
    let mut medians = Vec::new();
    for minute in 1..=MINUTES {
        let began = Instant::now();
        let mut resident = Samples::default();
        let mut rounds = 0;
        while began.elapsed() < Duration::from_mins(1) {
            assert!(soak.round().await > 0);
            resident.push(proxy.process.resident_kib() / 1024.0);
            rounds += 1;
        }
        println!("| {minute} | {rounds} | {resident} |");
        medians.push(resident.median());
    }
    let growth = medians[MINUTES - 1] / medians[WARM_UP_MINUTES] - 1.0;
    println!("\nFrom the first minute after warm-up to the last: {:+.1}%.", growth * 100.0);
}
