//! How soon callers are served again when one of two real API servers fails.

use std::time::{Duration, Instant};

use lab::fixtures::labelled_secret;
use lab::{Balancer, Cluster, until};
use tokio::time::timeout;

use crate::rig::Rig;

/// A caller gives up on a request after this long, and sends another.
const PATIENCE: Duration = Duration::from_secs(1);

pub async fn run(rig: &Rig) {
    let good = Cluster::start().await;
    println!(
        "| One of two servers | Its balancer | Seconds until requests succeed |\n|---|---|---|"
    );
    for (is_frozen, is_taken_out) in [(false, true), (false, false), (true, true), (true, false)] {
        let (bad, ns) = tokio::join!(good.sibling(), rig.management.namespace("sick"));
        let balancer = Balancer::before(vec![bad.server.address]).await;
        let kubeconfig = good.admin().via(balancer.address).kubeconfig();
        rig.management.apply(&labelled_secret(&ns, "ha", &kubeconfig)).await;
        let proxy = rig.fleetgate(&ns).start().await;
        let client = proxy.client(&rig.token, &format!("secret/{ns}/ha"));
        let is_served = async || {
            timeout(PATIENCE, client.get("/api/v1/namespaces/default"))
                .await
                .is_ok_and(|it| it.code == 200)
        };
        until("an answer", &is_served).await;

        balancer.set_servers(&[bad.server.address, good.address][is_taken_out.into()..]);
        if is_frozen {
            bad.server.process.freeze()
        } else {
            bad.etcd.freeze()
        }
        let began = Instant::now();
        until("an answer", &is_served).await;
        let fault = if is_frozen { "is frozen" } else { "has lost etcd" };
        let balancing = if is_taken_out { "takes it out" } else { "goes on using it" };
        println!("| {fault} | {balancing} | {:.1} |", began.elapsed().as_secs_f64());
    }
}
