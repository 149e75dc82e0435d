//! Small calls beside three large lists at 1 Mbit/s, through an agent and dialled directly.

use std::time::{Duration, Instant};

use lab::fixtures::labelled_secret;
use lab::{Client, FarLink, Sharing};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::agents::secret;
use crate::fleet::create;
use crate::origin::{JSON_LIST, SMALL};
use crate::rig::Rig;
use crate::samples::Samples;

const ROUNDS: usize = 3;

pub async fn run(rig: &Rig) {
    println!(
        "| The relay's connections | A small call, ms | Dialled directly | Through an agent | Ratio |"
    );
    println!("|---|---|---|---|---|");
    for (title, sharing) in
        [("take turns", Sharing::InTurn), ("share one queue", Sharing::OneQueue)]
    {
        let (ns, origin) = (rig.management.namespace("thin").await, rig.origin.client());
        let to_origin = FarLink::shared(origin.address, 1.0, sharing).await;
        let direct = labelled_secret(&ns, "direct", &origin.via(to_origin.address).kubeconfig());
        create(rig, [direct, secret(rig, &ns, "edge")].into_iter()).await;
        let proxy = rig.fleetgate(&ns).with_agents().start().await;
        let to_proxy = FarLink::shared(proxy.agents_address(), 1.0, sharing).await;
        let ids = ["direct", "edge"].map(|name| format!("secret/{ns}/{name}"));
        let _agent =
            proxy.agent(&ids[1], "edge", origin.address).via(to_proxy.address).start().await;
        let measure = async |id| {
            proxy.healthy(id).await;
            beside_lists(proxy.client(&rig.token, id)).await
        };
        let (direct, edge) = tokio::join!(measure(&ids[0]), measure(&ids[1]));
        for (call, (direct, edge)) in
            ["on a new connection", "on the lists' connection"].iter().zip(direct.iter().zip(&edge))
        {
            println!("| {title} | {call} | {direct} | {edge} | {} |", edge.over(direct));
        }
        let state = proxy.admin(&format!("/health/{}", ids[1])).await.json();
        assert_eq!(
            (&state["state"], &state["previousFault"]["stage"] == "ready"),
            (&"healthy".into(), false)
        );
    }
}

/// A call that fails counts with the time that it took.
async fn beside_lists(client: Client) -> [Samples; 2] {
    let mut lists = JoinSet::new();
    for _ in 0..3 {
        let mut list = client.get(JSON_LIST).open().await.ok();
        lists.spawn(async move { while let Ok(Some(_)) = list.chunk().await {} });
    }
    sleep(Duration::from_secs(3)).await;
    let mut times = [Samples::default(), Samples::default()];
    for _ in 0..ROUNDS {
        // A request with this many headers gets a connection of its own.
        let outsize = (0..91).fold(client.get(SMALL), |call, n| call.header(&format!("x{n}"), ""));
        for (time, call) in times.iter_mut().zip([outsize, client.get(SMALL)]) {
            let began = Instant::now();
            let answer = call.await;
            time.push(began.elapsed().as_secs_f64() * 1e3);
            if answer.code != 200 {
                println!("A call to {} got {}.", client.url(), answer.code);
            }
        }
    }
    times
}
