//! The set-up that every suite shares. The proxy under test runs on core 0, and the rest on core 1.

use std::process::Command;

use lab::fixtures::{merged, object};
use lab::{Management, ProxyBuilder};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::json;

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
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
        // Pin this process to core 1. Threads and children that start later inherit the pinning.
        let mut pin = Command::new("taskset");
        pin.args(["--all-tasks", "--pid", "--cpu-list", "1", &std::process::id().to_string()]);
        lab::run(pin, "").await.ok();

        let management = Management::without_crds().await;
        let rules =
            json!([{"apiGroups": ["secret.fleetgate.dev"], "resources": ["*"], "verbs": ["*"]}]);
        management
            .grant("", "system:serviceaccount:default:fleet-controller-manager", &rules)
            .await;
        let spec = json!({"serviceAccountName": "fleet-controller-manager", "containers": [{"name": "c", "image": "none"}]});
        let pod = object("v1", "Pod", "default", "fleet-controller-manager-7d9c5b6f48-x2k4p");
        let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}});
        management.apply(&merged(pod, &json!({"spec": spec}))).await;
        let token = management.token("default", "fleet-controller-manager", &bound).await;
        println!("The caller's token is {} bytes.", token.len());
        Self { management, origin: Origin::start(), token }
    }

    /// Configures fleetgate with its defaults and one thread, to serve the Secrets of `namespace`.
    pub fn fleetgate(&self, namespace: &str) -> ProxyBuilder {
        let settings = json!({
            "threads": 1,
            "sources": {"secret": [{"namespaces": [namespace]}]},
            "authentication": null,
            "authorization": null,
        });
        // `BENCH_BINARY` names another build, to compare with.
        let binary = std::env::var("BENCH_BINARY");
        let builder =
            ProxyBuilder::new(binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_fleetgate")));
        builder.under(&ON_THE_PROXYS_CORE).managed_by(&self.management).with(&settings)
    }
}
