//! Compares CPU, throughput and latency with those of general-purpose proxies. Times drift between
//! runs by more than the proxies differ, so each round measures all of them in turn.

use crate::contender::{Contender, NAMES, Setup};
use crate::load::{Load, Outcome};
use crate::origin::{BUSY_EVENTS, BUSY_WATCH, LIST, SMALL};
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 11;
const TRAINING_ROUNDS: usize = 3;
const FLEET: Setup = Setup { clusters: 1000, ..Setup::USUAL };
const LARGE: Setup = Setup { haproxy_buffer: 256 << 10, ..Setup::USUAL };

struct Workload {
    key: &'static str,
    title: &'static str,
    path: &'static str,
    load: Load,
    /// The number of events in each reply of a watch, and 1 for other workloads.
    units: usize,
    setup: Setup,
}

/// The caller is Go's client, unless the key says that it is h2load.
const WORKLOADS: [Workload; 10] = [
    Workload::new("read", "2 KiB reads, 2 x 64", SMALL, Load::by_go(10_000, 2, 64)),
    Workload::new(
        "paced",
        "2 KiB reads, 3,000 a second",
        SMALL,
        Load { rate: Some(3000.0), ..Load::by_go(4000, 2, 64) },
    ),
    Workload::new(
        "write",
        "2 KiB writes, 2 x 64",
        SMALL,
        Load { write: true, ..Load::by_go(5000, 2, 64) },
    ),
    Workload::new("list", "1 MiB lists, 2 x 4", LIST, Load::by_go(120, 2, 4)).with(LARGE),
    Workload {
        units: BUSY_EVENTS,
        ..Workload::new(
            "watch",
            "1 KiB watch events, 128 watches",
            BUSY_WATCH,
            Load::by_go(128, 2, 64),
        )
    },
    Workload::new(
        "h2load-fleet",
        "h2load: reads over 1,000 clusters",
        SMALL,
        Load::new(8000, 1, 128),
    )
    .with(FLEET),
    Workload::new("h2load-read", "h2load: reads, 16 x 8", SMALL, Load::new(12_800, 16, 8)),
    Workload::new(
        "h2load-http1",
        "h2load: reads over HTTP/1.1, 32 x 1",
        SMALL,
        Load { http1: true, ..Load::new(8000, 32, 1) },
    ),
    Workload::new("h2load-single", "h2load: reads, one at a time", SMALL, Load::new(1500, 1, 1)),
    Workload::new("h2load-list", "h2load: 1 MiB lists, 4 x 2", LIST, Load::new(120, 4, 2))
        .with(LARGE),
];

/// One figure for each contender that took part, in the order of [`NAMES`].
pub type Row = Vec<Samples>;

struct Results {
    cpu: Row,
    rate: Row,
    p50: Row,
    p99: Row,
}

impl Workload {
    const fn new(key: &'static str, title: &'static str, path: &'static str, load: Load) -> Self {
        Self { key, title, path, load, units: 1, setup: Setup::USUAL }
    }

    const fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }

    async fn start(&self, rig: &Rig) -> Vec<Contender> {
        let mut contenders = Vec::new();
        for name in &NAMES[..if self.setup.clusters == 1 { NAMES.len() } else { 2 }] {
            contenders.push(Contender::start(name, rig, self.setup).await);
        }
        contenders
    }
}

pub async fn run(rig: &Rig, only: &str) {
    println!("Median (least–greatest) of {ROUNDS} rounds.\n");
    println!("| Work | Figure | {} | fleetgate / best peer |", NAMES.join(" | "));
    println!("|---|---|---|---|---|---|---|");

    let mut chart = Vec::new();
    let wanted = |workload: &&Workload| workload.key.starts_with(only);
    assert!(WORKLOADS.iter().any(|workload| wanted(&workload)), "no workload starts with {only}");
    for workload in WORKLOADS.iter().filter(wanted) {
        let results = measure(&workload.start(rig).await, workload).await;
        let print = |figure: &str, row: &Row, best| print_row(workload.title, figure, row, best);
        print("CPU for each, µs", &results.cpu, f64::min);
        match workload.key {
            "read" | "h2load-read" => print("requests a second", &results.rate, f64::max),
            "paced" => print("p99, µs", &results.p99, f64::min),
            "h2load-single" => print("p50, µs", &results.p50, f64::min),
            _ => {}
        }
        chart.push((workload.title, results.cpu));
    }
    if only.is_empty() {
        let path = lab::repository().join("docs/performance.svg");
        std::fs::write(&path, crate::chart::draw(&chart)).unwrap();
        println!("\nThe chart is in {}.", path.display());
    }
}

/// Gives each workload to fleetgate alone, for a profile-guided build to learn from.
pub async fn train(rig: &Rig) {
    for workload in &WORKLOADS {
        let contender = Contender::start(NAMES[0], rig, workload.setup).await;
        for _ in 0..TRAINING_ROUNDS {
            turn(&contender, workload, workload.load).await;
        }
        contender.stop().await;
    }
}

async fn measure(contenders: &[Contender], workload: &Workload) -> Results {
    let load = workload.load;
    let row = || vec![Samples::default(); contenders.len()];
    let mut results = Results { cpu: row(), rate: row(), p50: row(), p99: row() };
    for contender in contenders {
        let requests =
            (load.requests / 8).max(load.connections * load.streams).max(2 * contender.ids.len());
        turn(contender, workload, Load { requests, ..load }).await;
    }
    for round in 0..ROUNDS {
        for index in (0..contenders.len()).map(|step| (round + step) % contenders.len()) {
            let (outcome, spent) = turn(&contenders[index], workload, load).await;
            results.cpu[index].push(spent * 1e6 / (load.requests * workload.units) as f64);
            results.rate[index].push(outcome.per_second);
            results.p50[index].push(outcome.percentile(50));
            results.p99[index].push(outcome.percentile(99));
        }
    }
    results
}

/// Runs the load once, and returns its outcome and the proxy's CPU seconds. A peer gets five tries,
/// because HAProxy sometimes fails a request as it connects to the origin. fleetgate gets one.
async fn turn(contender: &Contender, workload: &Workload, load: Load) -> (Outcome, f64) {
    let url = |id: &String| format!("{}{}", contender.client.cluster(id).url(), workload.path);
    let urls = Vec::from_iter(contender.ids.iter().map(url));
    let mut tries_left = if contender.is_peer() { 5 } else { 1 };
    loop {
        let before = contender.process().cpu_time();
        match load.try_on_each(&contender.client, &urls).await {
            Ok(outcome) => return (outcome, contender.process().cpu_time() - before),
            Err(report) => {
                tries_left -= 1;
                assert!(tries_left > 0, "{}: {report}", urls[0]);
            }
        }
    }
}

fn best_peer(row: &Row, best: fn(f64, f64) -> f64) -> &Samples {
    let figure = row[1..].iter().map(Samples::median).reduce(best);
    row[1..].iter().find(|peer| Some(peer.median()) == figure).unwrap()
}

fn print_row(work: &str, figure: &str, row: &Row, best: fn(f64, f64) -> f64) {
    let cell = |index| row.get(index).map(Samples::to_string).unwrap_or_default();
    let cells = Vec::from_iter((0..NAMES.len()).map(cell)).join(" | ");
    println!("| {work} | {figure} | {cells} | {} |", row[0].over(best_peer(row, best)));
}
