//! Times the checks of `fleetgate handover` on a large fleet. No manager and no publisher runs, so the
//! objects that they would write are made here.

use std::process::Command;
use std::time::Instant;

use lab::Kubectl;
use lab::fixtures::*;
use serde_json::{Value, json};

use crate::fleet::create;
use crate::rig::{ON_THE_PROXYS_CORE, Rig, binary};

const CLUSTERS: usize = 2000;
const ADD_ONS: usize = 5;
const SVELTOS: &str = "config.projectsveltos.io/v1beta1";
const ARGO: &str = "argoproj.io/v1alpha1";

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("handover").await;
    sveltos_fleet(rig, &ns).await;
    argocd_fleet(rig, &ns).await;
    let kubectl = Kubectl::new(&rig.management.admin());
    println!("| Manager | A dry run of {CLUSTERS} clusters with {ADD_ONS} add-ons each, s |");
    println!("|---|---|");
    for manager in ["sveltos", "argocd"] {
        let mut command = Command::new(ON_THE_PROXYS_CORE[0]);
        command.args(&ON_THE_PROXYS_CORE[1..]).args([&binary(), "handover", manager, "--dry-run"]);
        command.env("KUBECONFIG", &kubectl.kubeconfig);
        let began = Instant::now();
        let report = lab::run(command, "").await.ok();
        assert_eq!(report.matches("safe to move").count(), CLUSTERS);
        println!("| `{manager}` | {:.1} |", began.elapsed().as_secs_f64());
    }
}

async fn sveltos_fleet(rig: &Rig, ns: &str) {
    let [clusters, pointers, ..] = fleet_crds();
    let profiles = crd(&format!("{SVELTOS}/ClusterProfile"), "Cluster");
    let summaries = crd(&format!("{SVELTOS}/ClusterSummary"), "Namespaced");
    for definition in [clusters, pointers, profiles, summaries] {
        rig.management.install(&definition).await;
    }
    let sides = names().flat_map(|name| {
        let pointer = sveltos_cluster(ns, &name, &json!({}));
        both_sides(capi_cluster(ns, &name), pointer, &format!("capi/{ns}/{name}"))
    });
    create(rig, sides).await;
    let spec = json!({"clusterSelector": production(), "stopMatchingBehavior": "LeavePolicies"});
    let profile = merged(object(SVELTOS, "ClusterProfile", "", ""), &json!({"spec": spec}));
    deploy(rig, &profile, |name| {
        let spec = json!({"clusterType": "Capi", "clusterNamespace": ns, "clusterName": name, "clusterProfileSpec": spec});
        merged(object(SVELTOS, "ClusterSummary", ns, name), &json!({"spec": spec}))
    })
    .await;
}

async fn argocd_fleet(rig: &Rig, ns: &str) {
    for kind in ["ApplicationSet", "Application"] {
        rig.management.install(&crd(&format!("{ARGO}/{kind}"), "Namespaced")).await;
    }
    let server = |name: &str| format!("https://{name}.invalid");
    let secret = |name: &str| argocd_secret(ns, name, &server(name), &json!({}));
    let sides = names().flat_map(|name| {
        both_sides(secret(&name), secret(&format!("to-{name}")), &format!("argocd/{ns}/{name}"))
    });
    create(rig, sides).await;
    let spec = json!({
        "generators": [{"clusters": {"selector": production()}}],
        "syncPolicy": {"preserveResourcesOnDeletion": true},
        "template": {"spec": {"destination": {"server": "{{server}}"}}},
    });
    let set = merged(object(ARGO, "ApplicationSet", ns, ""), &json!({"spec": spec}));
    deploy(rig, &set, |name| {
        let spec = json!({"destination": {"server": server(name)}});
        merged(object(ARGO, "Application", ns, name), &json!({"spec": spec}))
    })
    .await;
}

/// Stores a copy of `add_on` for each add-on, and under each the manager's record for every cluster.
async fn deploy(rig: &Rig, add_on: &Value, record: impl Fn(&str) -> Value) {
    for n in 0..ADD_ONS {
        let owner = merged(add_on.clone(), &json!({"metadata": {"name": format!("add-on-{n}")}}));
        let owner = rig.management.apply(&owner).await;
        let records = names().map(|name| {
            let own_name = json!({"metadata": {"name": format!("{name}-{n}")}});
            owned_by(merged(record(&name), &own_name), &owner)
        });
        create(rig, records).await;
    }
}

fn names() -> impl Iterator<Item = String> {
    (0..CLUSTERS).map(|n| format!("c{n}"))
}

fn both_sides(original: Value, pointer: Value, id: &str) -> [Value; 2] {
    let published = json!({"metadata": {
        "labels": {"fleetgate.dev/target": "bench"},
        "annotations": {"fleetgate.dev/points-at": id, "fleetgate.dev/copy-labels": "env"},
    }});
    [
        merged(original, &json!({"metadata": {"labels": {"env": "prod"}}})),
        merged(pointer, &published),
    ]
}
