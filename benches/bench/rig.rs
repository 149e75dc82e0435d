//! The set-up that every suite shares. The proxy under test runs on core 0, and the rest on core 1.

use std::process::Command;

use lab::fixtures::{merged, object};
use lab::{Management, ProxyBuilder};
use serde_json::{Value, json};

use crate::origin::Origin;

pub const ON_THE_PROXYS_CORE: [&str; 3] = ["taskset", "-c", "0"];

pub struct Rig {
    pub management: Management,
    pub origin: Origin,
    /// A pod's ServiceAccount token, with a fleet-wide ClusterRole.
    pub token: String,
}

impl Rig {
    pub async fn start() -> Self {
        lab::raise_file_limit();
        // Pin this process to core 1. Threads and children that start later inherit the pinning.
        let mut pin = Command::new("taskset");
        pin.args(["--all-tasks", "--pid", "--cpu-list", "1", &std::process::id().to_string()]);
        lab::run(pin, "").await.ok();

        let management = Management::without_crds().await;
        let rules =
            json!([{"apiGroups": ["secret.fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
        let token = pod_token(&management, "fleet-controller-manager", &rules).await;
        println!("The caller's token is {} bytes.", token.len());
        Self { management, origin: Origin::start(), token }
    }

    /// Configures fleetgate with its defaults and one thread, to serve the Secrets of `namespace`.
    pub fn fleetgate(&self, namespace: &str) -> ProxyBuilder {
        self.fleetgate_on(ON_THE_PROXYS_CORE[2], namespace)
    }

    pub fn fleetgate_on(&self, cores: &str, namespace: &str) -> ProxyBuilder {
        let settings = json!({
            "threads": 1,
            "sources": {"secret": [{"namespaces": [namespace]}]},
            "authentication": null,
            "authorization": null,
        });
        let builder = ProxyBuilder::new(binary());
        builder.under(&["taskset", "-c", cores]).managed_by(&self.management).with(&settings)
    }
}

/// `BENCH_BINARY` names another build, to compare with.
pub fn binary() -> String {
    std::env::var("BENCH_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_fleetgate").into())
}

/// The setting for the budget that the chart's memory limit gives.
pub fn charts_budget() -> Value {
    json!({"limits": {"memoryBudget": "512Mi"}})
}

/// The token of a pod whose ServiceAccount has these rules cluster-wide.
pub async fn pod_token(management: &Management, account: &str, rules: &Value) -> String {
    management.grant("", &format!("system:serviceaccount:default:{account}"), rules).await;
    let spec =
        json!({"serviceAccountName": account, "containers": [{"name": "c", "image": "none"}]});
    let name = format!("{account}-7d9c5b6f48-x2k4p");
    management.apply(&merged(object("v1", "Pod", "default", &name), &json!({"spec": spec}))).await;
    let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}});
    management.token("default", account, &bound).await
}
