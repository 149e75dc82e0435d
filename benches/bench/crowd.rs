//! Many valid callers that connect at the same moment, beside HAProxy.

use std::time::Instant;

use crate::contender::{Contender, Setup};
use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 5;

pub async fn run(rig: &Rig) {
    let setup = Setup { has_charts_budget: true, ..Setup::USUAL };
    let contenders = [
        Contender::start("fleetgate", rig, setup).await,
        Contender::start("HAProxy", rig, setup).await,
    ];
    println!(
        "| Connections, one read each | fleetgate, ms | HAProxy, ms | Ratio |\n|---|---|---|---|"
    );
    let mut short_rounds = 0;
    for (connections, http1) in [(400, false), (3000, false), (400, true), (3000, true)] {
        let load = Load { http1, ..Load::new(connections, connections, 1) };
        let mut times = [Samples::default(), Samples::default()];
        for _ in 0..ROUNDS {
            for (time, contender) in times.iter_mut().zip(&contenders) {
                let urls = [format!("{}{SMALL}", contender.client.url())];
                let began = Instant::now();
                if let Err(report) = load.try_on_each(&contender.client, &urls).await {
                    assert!(contender.is_peer(), "{report}");
                    short_rounds += 1;
                }
                time.push(began.elapsed().as_secs_f64() * 1e3);
            }
        }
        let ([ours, theirs], protocol) = (times, if http1 { "HTTP/1.1" } else { "HTTP/2" });
        println!("| {connections}, {protocol} | {ours} | {theirs} | {} |", ours.over(&theirs));
    }
    println!("\nHAProxy failed some requests in {short_rounds} rounds, which count all the same.");
}
