//! The benchmarks that `make bench` runs. benches/README.md describes the method.

mod abuse;
mod agents;
mod chart;
mod churn;
mod cold;
mod contender;
mod crowd;
mod direct;
mod fleet;
mod handover;
mod instructions;
mod latency;
mod load;
mod memory;
mod origin;
mod peers;
mod propagation;
mod publish;
mod query;
mod rig;
mod samples;
mod sick;
mod soak;
mod thin;
mod threads;

const DEFAULT_SUITES: [&str; 1] = ["peers"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut suites: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if suites.is_empty() {
        suites = DEFAULT_SUITES.map(String::from).into();
    }
    // This suite has servers of its own, and runs before the rig pins the process to one core.
    for suite in suites.extract_if(.., |suite| suite.starts_with("direct")) {
        direct::run(suite.split_once(':').unwrap_or_default().1);
    }
    if suites.is_empty() {
        return;
    }
    let rig = rig::Rig::start().await;
    for suite in suites {
        // `peers:read` runs only the workloads whose key starts with `read`.
        let (suite, only) = suite.split_once(':').unwrap_or((&suite, ""));
        println!("\n## {suite}\n");
        match suite {
            "peers" => peers::run(&rig, only).await,
            "train" => peers::train(&rig).await,
            "agents" => agents::run(&rig, only).await,
            "cold" => cold::run(&rig).await,
            "memory" => memory::run(&rig).await,
            "fleet" => fleet::run(&rig, only).await,
            "crowd" => crowd::run(&rig).await,
            "sick" => sick::run(&rig).await,
            "thin" => thin::run(&rig).await,
            "latency" => latency::run(&rig).await,
            "propagation" => propagation::run(&rig).await,
            "publish" => publish::run(&rig).await,
            "handover" => handover::run(&rig).await,
            "query" => query::run(&rig).await,
            "soak" => soak::run(&rig).await,
            "churn" => churn::run(&rig).await,
            "threads" => threads::run(&rig, only).await,
            "abuse" => abuse::run(&rig, only).await,
            "instructions" => instructions::run(&rig).await,
            other => panic!("there is no suite {other}; benches/README.md lists them"),
        }
    }
}
