//! What agents cost, and how soon they are back.

use std::time::{Duration, Instant};

use lab::fixtures::{annotated, labelled_secret};
use lab::{Agent, Client, FarLink, Proxy, Relay, StandInAgent, balance, eventually, within};
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::fleet::{create, urls};
use crate::load::Load;
use crate::origin::{JSON_LIST, SMALL};
use crate::rig::{Rig, charts_budget};
use crate::samples::Samples;

/// Each has two agents.
const CLUSTERS: usize = 2000;
const ROUNDS: usize = 15;

pub async fn run(rig: &Rig, only: &str) {
    if "cost".starts_with(only) {
        cost(rig).await;
    }
    if "recovery".starts_with(only) {
        recovery(rig).await;
    }
    if "many".starts_with(only) {
        many(rig).await;
    }
}

/// The Secret of a cluster whose agent's token is its name.
pub fn secret(rig: &Rig, ns: &str, name: &str) -> Value {
    let secret = labelled_secret(ns, name, &rig.origin.client().kubeconfig());
    annotated(secret, "fleetgate.dev/agent", &Agent::hash(name))
}

async fn cost(rig: &Rig) {
    let ns = rig.management.namespace("agents").await;
    let origin = rig.origin.client();
    let far_origin = FarLink::to(origin.address, 1000.0).await;
    let secrets = [
        labelled_secret(&ns, "direct", &origin.kubeconfig()),
        labelled_secret(&ns, "far-direct", &origin.via(far_origin.address).kubeconfig()),
        secret(rig, &ns, "near"),
        secret(rig, &ns, "far"),
    ];
    create(rig, secrets.into_iter()).await;
    let proxy = rig.fleetgate(&ns).with_agents().start().await;
    let far_proxy = FarLink::to(proxy.agents_address(), 1000.0).await;
    let id = |name| format!("secret/{ns}/{name}");
    let near = proxy.agent(&id("near"), "near", origin.address).start().await;
    let _far = proxy.agent(&id("far"), "far", origin.address).via(far_proxy.address).start().await;
    for name in ["near", "far"] {
        proxy.healthy(&id(name)).await;
    }

    println!("| Figure | Direct | Through a tunnel | Ratio |\n|---|---|---|---|");
    for (title, names, path, load) in [
        ("CPU per 2 KiB read, 16 x 8, µs", ["direct", "near"], SMALL, Load::new(12_800, 16, 8)),
        ("The same, one at a time", ["direct", "near"], SMALL, Load::new(1500, 1, 1)),
        (
            "A 4 MiB list over a 50 ms link, ms",
            ["far-direct", "far"],
            JSON_LIST,
            Load::new(3, 1, 1),
        ),
    ] {
        let mut figures = [Samples::default(), Samples::default()];
        for _ in 0..ROUNDS {
            for (figure, name) in figures.iter_mut().zip(names) {
                let before = proxy.process.cpu_time();
                let outcome = load.on(&proxy.client(&rig.token, &id(name)), path).await;
                figure.push(match path {
                    SMALL => (proxy.process.cpu_time() - before) * 1e6 / load.requests as f64,
                    _ => outcome.percentile(50) / 1e3,
                });
            }
        }
        let [direct, tunnel] = figures;
        println!("| {title} | {direct} | {tunnel} | {} |", tunnel.over(&direct));
    }
    println!("\nAn agent's process has {:.0} MiB resident.", near.process.resident_kib() / 1024.0);
}

async fn recovery(rig: &Rig) {
    let ns = rig.management.namespace("recovery").await;
    rig.management.apply(&secret(rig, &ns, "edge")).await;
    let id = format!("secret/{ns}/edge");
    let replicas = rig.fleetgate(&ns).start_two_with_agents().await;
    let link = Relay::to(balance(replicas.iter().map(Proxy::agents_address).collect()).await).await;
    let agent = || replicas[0].agent(&id, "edge", rig.origin.address).via(link.address);
    let clients = replicas.each_ref().map(|replica| replica.client(&rig.token, &id));
    let first = agent().start().await;
    seconds_until_served(&clients).await;

    println!("\n| Fault | Seconds until every replica serves the cluster |\n|---|---|");
    first.process.kill();
    let _second = agent().spawn();
    println!(
        "| The only agent is killed, and started again | {:.1} |",
        seconds_until_served(&clients).await
    );
    link.forget_connections();
    println!("| Its link is dropped silently | {:.1} |", seconds_until_served(&clients).await);
    let tunnels = async |index: usize| replicas[index].metric("fleetgate_agent_tunnels").await;
    lab::until("one tunnel", async || tunnels(0).await + tunnels(1).await == 1.0).await;
    let holder = usize::from(tunnels(1).await == 1.0);
    replicas[holder].process.kill();
    let survivor = &clients[1 - holder..][..1];
    println!(
        "| The replica with its tunnel is killed | {:.1} |",
        seconds_until_served(survivor).await
    );
}

async fn seconds_until_served(clients: &[Client]) -> f64 {
    let began = Instant::now();
    for client in clients {
        eventually("an answer", async || client.get(SMALL).await.success()).await;
    }
    began.elapsed().as_secs_f64()
}

async fn many(rig: &Rig) {
    let ns = rig.management.namespace("agents").await;
    let empty = rig.fleetgate(&ns).with_agents().start().await.process.resident_kib();
    let names = Vec::from_iter((0..CLUSTERS).map(|number| format!("c{number}")));
    create(rig, names.iter().map(|name| secret(rig, &ns, name))).await;
    let ids = Vec::from_iter(names.iter().map(|name| format!("secret/{ns}/{name}")));
    let mut proxy = rig.fleetgate(&ns).with_agents().with(&charts_budget()).start().await;
    let agents =
        ids.iter().zip(&names).flat_map(|cluster| [cluster; 2]).map(|(id, name)| StandInAgent {
            listener: proxy.anonymous().via(proxy.agents_address()),
            cluster: id.clone(),
            token: name.clone(),
            target: rig.origin.address,
        });
    let _stop = run_on_a_thread(agents.collect());
    all_have(&proxy, "fleetgate_agent_tunnels", 2).await;
    all_have(&proxy, "fleetgate_cluster_up", 1).await;

    let client = proxy.anonymous().with_token(&rig.token);
    Load::new(CLUSTERS, 1, 16).on_each(&client, &urls(&client, &ids)).await;
    let (cpu, idle) = (proxy.process.cpu_time(), Duration::from_secs(20));
    sleep(idle).await;
    let idle = (proxy.process.cpu_time() - cpu) / idle.as_secs_f64() * 100.0;
    assert_eq!(proxy.metric("fleetgate_upstream_connections").await, 2.0 * CLUSTERS as f64);
    let each = (proxy.process.resident_kib() - empty) / CLUSTERS as f64;
    println!(
        "\n{CLUSTERS} clusters with two agents: {each:.0} KiB each, and {idle:.1}% of a core when idle."
    );

    let began = Instant::now();
    proxy.restart().await;
    all_have(&proxy, "fleetgate_agent_tunnels", 2).await;
    let connected = began.elapsed().as_secs_f64();
    all_have(&proxy, "fleetgate_cluster_up", 1).await;
    let healthy = began.elapsed().as_secs_f64();
    println!(
        "After a restart, all are connected in {connected:.1} s, and healthy in {healthy:.1} s."
    );
}

/// Runs the agents until the result is dropped.
fn run_on_a_thread(agents: Vec<StandInAgent>) -> oneshot::Sender<()> {
    let (stop, stopped) = oneshot::channel();
    let run = async {
        for agent in agents {
            tokio::spawn(agent.stay_connected());
        }
        let _ = stopped.await;
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime.block_on(run));
    stop
}

async fn all_have(proxy: &Proxy, metric: &str, each: usize) {
    within(metric, async {
        while proxy.metric(metric).await < (each * CLUSTERS) as f64 {
            sleep(Duration::from_millis(500)).await;
        }
    })
    .await;
}
