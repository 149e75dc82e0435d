//! Counts the instructions of a warm request with valgrind. Unlike time, the count does not drift.

use lab::Folder;
use lab::fixtures::{labelled_secret, lock, merged};
use serde_json::{Value, json};

use crate::load::Load;
use crate::origin::SMALL;
use crate::rig::{Rig, pod_token};

/// The numbers of requests in two runs. Subtracting one run's instructions from the other's removes
/// the cost of starting and stopping.
const RUNS: [usize; 2] = [1600, 9600];

/// Who calls, and how the proxy is set up to review it.
struct Caller {
    token: String,
    settings: Value,
}

pub async fn run(rig: &Rig) {
    let ns = rig.management.namespace("instructions").await;
    let secret = labelled_secret(&ns, "only", &rig.origin.client().kubeconfig());
    rig.management.apply(&merged(secret, &json!({"metadata": {"labels": {"env": "prod"}}}))).await;
    let fleet_wide = Caller { token: rig.token.clone(), settings: json!({}) };
    let rule = |resource, verb, name| json!({"apiGroups": ["secret.fleetgate.dev"], "resources": [resource], "verbs": [verb], "resourceNames": [name]});
    let rules =
        json!([rule("clusters", "use", "set:prod"), rule("configmaps", "get", "set:prod/default")]);
    let in_a_set = Caller {
        token: pod_token(&rig.management, "tenant-deploy-controller", &rules).await,
        settings: json!({"authorization": {"clusterSets": {"prod": "env=prod"}}}),
    };
    let settings = json!({"locks": {"namespace": locks_that_do_not_match(rig).await}});
    let beside_locks = Caller { token: rig.token.clone(), settings };
    println!("| 2 KiB requests | Instructions each |\n|---|---|");
    for (title, caller, load) in [
        ("Reads, one at a time", &fleet_wide, Load::new(0, 1, 1)),
        ("Reads, HTTP/2, 16 x 8", &fleet_wide, Load::new(0, 16, 8)),
        ("Writes, HTTP/2, 16 x 8", &fleet_wide, Load { write: true, ..Load::new(0, 16, 8) }),
        ("Reads, HTTP/2, 16 x 8, beside 100 locks", &beside_locks, Load::new(0, 16, 8)),
        (
            "Writes, HTTP/2, 16 x 8, beside 100 locks",
            &beside_locks,
            Load { write: true, ..Load::new(0, 16, 8) },
        ),
        ("Reads, HTTP/1.1, 32 x 1", &fleet_wide, Load { http1: true, ..Load::new(0, 32, 1) }),
        (
            "Reads, HTTP/2, 16 x 8, by a grant for a namespace of a set",
            &in_a_set,
            Load::new(0, 16, 8),
        ),
    ] {
        let few = count(rig, &ns, caller, Load { requests: RUNS[0], ..load }).await;
        let many = count(rig, &ns, caller, Load { requests: RUNS[1], ..load }).await;
        println!("| {title} | {:.0} |", (many - few) / (RUNS[1] - RUNS[0]) as f64);
    }
}

/// Returns their namespace. A fifth each miss by their user, group, cluster, resource and level.
async fn locks_that_do_not_match(rig: &Rig) -> String {
    rig.management.install_locks().await;
    let own = rig.management.namespace("own").await;
    for number in 0..100 {
        let other = format!("other-{number}");
        let specs = [
            json!({"level": "all", "users": [format!("system:serviceaccount:default:{other}")]}),
            json!({"level": "all", "groups": [other]}),
            json!({"level": "all", "clusterSelector": format!("env={other}")}),
            json!({"level": "all", "resources": [format!("{other}.example.com")]}),
            json!({"level": "deletions"}),
        ];
        rig.management.apply(&lock(&own, &other, &specs[number % specs.len()])).await;
    }
    own
}

async fn count(rig: &Rig, ns: &str, caller: &Caller, load: Load) -> f64 {
    let folder = Folder::new();
    let output = format!("--callgrind-out-file={}", folder.join("counts").display());
    let proxy =
        rig.fleetgate(ns).under(&["valgrind", "--tool=callgrind", "--trace-children=yes", &output]);
    let proxy =
        proxy.with(&json!({"shutdown": {"delay": "0s"}})).with(&caller.settings).start().await;
    let cluster = format!("secret/{ns}/only");
    proxy.healthy(&cluster).await;
    load.on(&proxy.client(&caller.token, &cluster), SMALL).await;
    proxy.stop().await;
    let counts = std::fs::read_to_string(folder.join("counts")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
}
