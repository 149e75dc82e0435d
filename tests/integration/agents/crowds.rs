//! Floods of the listener for agents, and more tunnels than the budget holds.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use lab::{Scripted, free_address, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::*;

/// Sends `greeting` and no more, and connects again whenever it is closed.
async fn stall(address: SocketAddr, greeting: &'static [u8], opened: Arc<AtomicUsize>) {
    while let Ok(mut stream) = TcpStream::connect(address).await {
        opened.fetch_add(1, Relaxed);
        let _ = stream.write_all(greeting).await.and(stream.read_to_end(&mut Vec::new()).await);
    }
}

#[tokio::test]
async fn an_agent_and_a_new_replica_get_in_behind_two_thousand_slow_connections() {
    lab::raise_file_limit();
    let server = Scripted::plain().await;
    let client = server.client().with_token(Scripted::TOKEN);
    // The second is a whole record, which holds the start of a hello.
    for greeting in [&[22][..], &[22, 3, 1, 0, 4, 1, 0, 1, 0]] {
        let address = free_address();
        let settings = json!({"agents": {"listen": address, "peers": [address]}, "limits": {"memoryBudget": "512Mi"}});
        let old = behind_agent(&client).with(&settings).start().await;
        let opened = Arc::<AtomicUsize>::default();
        let _flood =
            JoinSet::from_iter((0..2000).map(|_| stall(address, greeting, opened.clone())));
        until("the flood", async || opened.load(Relaxed) >= 2000).await;

        let (agent, new) = (old.agent(ONLY, TOKEN, server.address), old.twin().with_agents());
        let (_agent, new) = tokio::join!(agent.start(), new.start());
        assert_eq!(new.metric("fleetgate_agent_peers").await, 1.0);
        comes_back(&new.operator(ONLY)).await;
    }
}

#[tokio::test]
async fn with_more_tunnels_than_the_budget_holds_every_cluster_with_one_is_served() {
    const CLUSTERS: usize = 200;
    let server = Scripted::plain().await;
    let builder = proxy().with_agents().with(&json!({"limits": {"memoryBudget": "16Mi"}}));
    builder
        .folder
        .write("config", unreachable(&server.client().with_token(Scripted::TOKEN)).to_string());
    let file = |n| json!({"name": format!("c{n}"), "path": "config", "agent": Agent::hash(TOKEN)});
    let files = Vec::from_iter((0..CLUSTERS).map(file));
    let proxy = builder.with(&json!({"sources": {"file": files}})).start().await;
    let id = |n| format!("file/default/c{n}");
    let agent = |n| lab::StandInAgent {
        listener: proxy.anonymous().via(proxy.agents_address()),
        cluster: id(n),
        token: TOKEN.into(),
        target: server.address,
    };
    let mut agents = JoinSet::new();
    let client = proxy.operator(ONLY);
    let mut served = 0;
    let refusal = loop {
        (0..2).for_each(|_| drop(agents.spawn(agent(served).stay_connected())));
        let (cluster, mut text) = (client.cluster(&id(served)), String::new());
        until("a tunnel or its refusal", async || {
            let answer = cluster.get("/api").await;
            text = answer.text();
            answer.code == 200 || text.contains("turned away")
        })
        .await;
        if text.contains("turned away") {
            break text;
        }
        served += 1;
    };

    assert_contains(refusal, "limits.memoryBudget");
    assert_eq!(
        proxy.metric_when("fleetgate_agent_tunnels", |all| all <= served as f64).await,
        served as f64
    );
    for some in Vec::from_iter(0..served).chunks(4) {
        join_all(some.iter().map(async |n| client.cluster(&id(*n)).get("/api").await.ok())).await;
    }
}
