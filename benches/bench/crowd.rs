//! Many valid callers that connect at the same moment, beside HAProxy.

use crate::contender::{Contender, Setup};
use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 9;

pub async fn run(rig: &Rig) {
    let setup = Setup { has_charts_budget: true, ..Setup::USUAL };
    let contenders = [
        Contender::start("fleetgate", rig, setup).await,
        Contender::start("HAProxy", rig, setup).await,
    ];
    println!(
        "| Connections, one read each | fleetgate, ms | HAProxy, ms | Ratio |\n|---|---|---|---|"
    );
    for (connections, http1) in [(400, false), (3000, false), (400, true), (3000, true)] {
        let load = Load { http1, ..Load::new(connections, connections, 1) };
        let mut times = [Samples::default(), Samples::default()];
        for _ in 0..ROUNDS {
            for (time, contender) in times.iter_mut().zip(&contenders) {
                time.push(
                    1e3 * connections as f64 / load.on(&contender.client, SMALL).await.per_second,
                );
            }
        }
        let ([ours, theirs], protocol) = (times, if http1 { "HTTP/1.1" } else { "HTTP/2" });
        println!("| {connections}, {protocol} | {ours} | {theirs} | {} |", ours.over(&theirs));
    }
}
