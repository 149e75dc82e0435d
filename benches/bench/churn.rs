//! Measures whether memory grows as clusters are added and removed. No round reuses a name.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use lab::fixtures::labelled_secret;
use lab::until;

use crate::fleet::{create, urls};
use crate::load::Load;
use crate::rig::Rig;

const CLUSTERS: usize = 1000;
const ROUNDS: usize = 16;
/// The pause before memory is measured, which lets the allocator return what it has freed.
const SETTLE: Duration = Duration::from_secs(3);

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("churn").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    let proxy = rig.fleetgate(&ns).start().await;
    let client = proxy.anonymous().with_token(&rig.token);
    let mib = || proxy.process.resident_kib() / 1024.0;
    let known = async |count: usize| {
        until("the catalog", async || {
            let scrape = proxy.admin("/metrics").await.text();
            scrape.lines().filter(|line| line.starts_with("fleetgate_cluster_up")).count() == count
        })
        .await;
    };
    println!("At the start: {:.0} MiB.\n", mib());
    println!("| Round | MiB with {CLUSTERS} clusters | After their deletion |\n|---|---|---|");
    for round in 1..=ROUNDS {
        let names: Vec<_> = (0..CLUSTERS).map(|n| format!("r{round}-c{n}")).collect();
        let secrets = || names.iter().map(|name| labelled_secret(&ns, name, &kubeconfig));
        create(rig, secrets()).await;
        known(CLUSTERS).await;
        let ids: Vec<_> = names.iter().map(|name| format!("secret/{ns}/{name}")).collect();
        Load::new(CLUSTERS, 1, 16).on_each(&client, &urls(&client, &ids)).await;
        let full = mib();

        let delete = async |secret| rig.management.delete(&secret).await;
        stream::iter(secrets()).for_each_concurrent(16, delete).await;
        known(0).await;
        tokio::time::sleep(SETTLE).await;
        println!("| {round} | {full:.0} | {:.0} |", mib());
    }
}
