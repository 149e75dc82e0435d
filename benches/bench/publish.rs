//! Times `fleetgate publish` on a fleet, from its start, and then on single changes.

use std::time::Instant;

use lab::fixtures::{fleet_crds, labelled_secret, merged, object};
use lab::{Authority, Publisher, Server};
use serde_json::json;

use crate::fleet::create;
use crate::rig::Rig;
use crate::samples::Samples;

const CLUSTERS: usize = 1000;
const CHANGES: usize = 20;

pub async fn run(rig: &Rig) {
    let management = &rig.management;
    management.install(&fleet_crds()[1]).await;
    let ns = management.namespace("publish").await;
    let kubeconfig = rig.origin.client().kubeconfig();
    let cluster = |n: usize| labelled_secret(&ns, &format!("c{n}"), &kubeconfig);
    create(rig, (0..CLUSTERS).map(cluster)).await;
    let proxy = rig.fleetgate(&ns).start().await;

    println!(
        "| Form | {CLUSTERS} clusters, s | A new CA in all, s | A new cluster, ms | A changed label, ms | Peak memory, MiB |"
    );
    println!("|---|---|---|---|---|---|");
    for (form, objects_each) in [("argocd", 1), ("sveltos", 2)] {
        let into = management.namespace("pointers").await;
        let target = json!({"name": form, "form": form, "intoNamespace": into, "sources": ["secret"], "namespaces": [ns], "copyLabels": [form]});
        let mut publisher = Publisher::new(&proxy, &rig.token, &management.admin(), &into);
        publisher.set(&json!({"targets": [target]}));
        let began = Instant::now();
        let replica = publisher.spawn().await;
        let mut writes = Writes { replica: &replica, expected: 0 };
        writes.add(CLUSTERS * objects_each).await;
        let all = began.elapsed().as_secs_f64();

        let [mut added, mut relabelled] = [(); 2].map(|()| Samples::default());
        for n in 0..CHANGES {
            let began = Instant::now();
            management.apply(&cluster(CLUSTERS + n)).await;
            writes.add(objects_each).await;
            added.push(began.elapsed().as_secs_f64() * 1e3);

            let began = Instant::now();
            management
                .apply(&merged(cluster(n), &json!({"metadata": {"labels": {form: "new"}}})))
                .await;
            writes.add(1).await;
            relabelled.push(began.elapsed().as_secs_f64() * 1e3);
        }

        let began = Instant::now();
        publisher.folder.write("ca.crt", proxy.ca().pem.clone() + &Authority::new().pem);
        writes.add(CLUSTERS + CHANGES).await;
        let ca = began.elapsed().as_secs_f64();
        let memory = replica.process.peak_resident_kib() / 1024.0;
        println!("| `{form}` | {all:.1} | {ca:.1} | {added} | {relabelled} | {memory:.0} |");
        replica.stop().await;
        for n in 0..CHANGES {
            management.delete(&object("v1", "Secret", &ns, &format!("c{}", CLUSTERS + n))).await;
        }
    }
}

struct Writes<'a> {
    replica: &'a Server,
    expected: usize,
}

impl Writes<'_> {
    /// Waits until exactly this many more objects have been written.
    async fn add(&mut self, count: usize) {
        self.expected += count;
        self.replica
            .metric_when("fleetgate_publish_writes_total", |writes| writes == self.expected as f64)
            .await;
    }
}
