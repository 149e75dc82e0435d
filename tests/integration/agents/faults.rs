//! Agents and replicas that die, and that are rolled. `make bench SUITES=agents` times the recovery.

use std::cell::Cell;
use std::collections::BTreeSet;

use futures_util::future::join_all;
use lab::{Cluster, FarLink, Relay, Scheduler, balance, until};

use super::*;
use crate::replicas::post;

#[tokio::test]
async fn requests_come_back_after_an_agent_a_replica_or_the_link_dies() {
    let a = &fleet().await.a;
    let replicas = behind_agent(&a.admin()).start_two_with_agents().await;
    let link = Relay::to(balance(replicas.iter().map(Proxy::agents_address).collect()).await).await;
    let agent = || replicas[0].agent(ONLY, TOKEN, a.address).via(link.address).start();
    let all_come_back = async || {
        for replica in &replicas {
            comes_back(&replica.operator(ONLY)).await;
        }
    };
    let first = agent().await;
    all_come_back().await;

    let second = agent().await;
    first.process.kill();
    all_come_back().await;

    link.forget_connections();
    second.logs("the other end fell silent").await;
    all_come_back().await;

    let tunnels = async |replica: &Proxy| replica.metric("fleetgate_agent_tunnels").await;
    until("the dead tunnel to go", async || {
        tunnels(&replicas[0]).await + tunnels(&replicas[1]).await == 1.0
    })
    .await;
    let holder = usize::from(tunnels(&replicas[1]).await == 1.0);
    replicas[holder].process.kill();
    comes_back(&replicas[1 - holder].operator(ONLY)).await;
}

/// A roll stops the old agent, or the old replica, as soon as the new tunnel is said to be up.
#[tokio::test]
async fn the_proxy_has_a_tunnel_by_the_time_that_its_agent_is_ready() {
    let a = &fleet().await.a;
    let proxy = behind_agent(&a.admin()).with_agents().start().await;
    let link = FarLink::to(proxy.agents_address(), 1.0).await;
    let mut agents = Vec::new();
    for _ in 0..4 {
        agents.push(proxy.agent(ONLY, TOKEN, a.address).via(link.address).start().await);
        assert_eq!(proxy.metric("fleetgate_agent_tunnels").await, agents.len() as f64);
    }
}

#[tokio::test]
async fn rolling_the_replicas_and_the_agents_fails_no_write_and_costs_no_list() {
    let cluster = Cluster::start().await;
    let credential =
        cluster.anonymous().with_certificate(&cluster.ca.client(Scheduler::USER, "system:masters"));
    let mut replicas = behind_agent(&credential).start_two_with_agents().await;
    let hub = balance(replicas.iter().map(Proxy::agents_address).collect()).await;
    let front = balance(replicas.iter().map(|replica| replica.address).collect()).await;
    let agent = |proxy: &Proxy| proxy.agent(ONLY, TOKEN, cluster.address).via(hub).start();
    let first = agent(&replicas[0]).await;
    for replica in &replicas {
        replica.healthy(ONLY).await;
    }
    let client = replicas[0].operator(ONLY).via(front);
    let scheduler = Scheduler::start(&cluster, &client).await;
    let lists = scheduler.count("list");

    let ns = cluster.namespace("rolling").await;
    let written = Cell::new(0);
    let is_over = Cell::new(false);
    let writer = async |_| {
        let mut client = client.apart();
        while !is_over.get() {
            let number = written.replace(written.get() + 1).to_string();
            let object = json!({"metadata": {"generateName": "write-"}, "data": {"n": number}});
            post(&mut client, &config_maps(&ns), &object).await.ok();
        }
    };
    let rolls = async {
        // With one agent, its tunnel must move before its replica goes.
        for index in 0..2 {
            replicas[index].restart().await;
            for replica in &replicas {
                replica.metric_when("fleetgate_agent_peers", |peers| peers == 1.0).await;
            }
            scheduler.notices(&format!("after-replica-{index}")).await;
        }
        let mut agents = [first, agent(&replicas[0]).await];
        for (index, old) in agents.iter_mut().enumerate() {
            old.stop().await;
            *old = agent(&replicas[0]).await;
            scheduler.notices(&format!("after-agent-{index}")).await;
        }
        is_over.set(true);
        agents
    };
    let (_, _agents) = tokio::join!(join_all((0..2).map(writer)), rolls);

    let open = async |replica: &Proxy| replica.metric("fleetgate_open_streams").await as usize;
    until("every watch", async || open(&replicas[0]).await + open(&replicas[1]).await >= lists)
        .await;
    assert!(scheduler.count("watch") >= 2 * lists);
    assert_eq!(scheduler.count("list"), lists);
    let list = cluster.admin().get(&config_maps(&ns)).await.json();
    let items = list["items"].as_array().unwrap();
    let numbers = BTreeSet::from_iter(items.iter().map(|item| item["data"]["n"].as_str()));
    assert_eq!((items.len(), numbers.len()), (written.get(), written.get()));
}
