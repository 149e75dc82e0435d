//! Configures and runs the real `fleetgate publish`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::admin::Server;
use crate::client::Client;
use crate::fixtures::merged;
use crate::process::{Folder, Output, Process, free_address, run};
use crate::proxy::Proxy;

/// The files of a publisher, from which any number of replicas can be started.
pub struct Publisher {
    binary: PathBuf,
    config: Value,
    /// Holds `ca.crt` and `token`.
    pub folder: Folder,
}

impl Publisher {
    /// `token` is for the proxy. The Lease is in `namespace`.
    pub fn new(proxy: &Proxy, token: &str, management: &Client, namespace: &str) -> Self {
        let folder = Folder::new();
        folder.write("ca.crt", &proxy.ca().pem);
        folder.write("token", token);
        folder.write("management", management.kubeconfig().to_string());
        let config = json!({
            "apiVersion": "fleetgate.dev/v1",
            "kind": "PublishConfig",
            "management": {"kubeconfig": "management"},
            "proxy": {"server": format!("https://localhost:{}", proxy.address.port()), "caFile": "ca.crt", "tokenFile": "token"},
            "lease": {"namespace": namespace},
        });
        Self { binary: proxy.binary().into(), config, folder }
    }

    /// Applies a JSON merge patch to the configuration of later replicas.
    pub fn set(&mut self, patch: &Value) -> &mut Self {
        self.config = merged(self.config.take(), patch);
        self
    }

    /// Starts a replica, and waits until it is ready.
    pub async fn start(&self) -> Server {
        let replica = self.spawn().await;
        replica.answers("/readyz").await;
        replica
    }

    /// Starts a replica, and waits until it listens.
    pub async fn spawn(&self) -> Server {
        let admin_address = free_address();
        let mut command = self.command(&json!({"adminListen": admin_address}));
        let log = self.folder.join(format!("publish-{}.log", admin_address.port()));
        let replica = Server { admin_address, process: Process::spawn(&mut command, log) };
        replica.answers("/livez").await;
        replica
    }

    pub async fn dry_run(&self) -> Output {
        let mut command = self.command(&json!({}));
        command.arg("--dry-run");
        run(command, "").await
    }

    fn command(&self, patch: &Value) -> Command {
        let config = merged(self.config.clone(), patch).to_string();
        let mut command = Command::new(&self.binary);
        command.env_clear().args([
            "publish",
            "--config",
            &self.folder.write("publish.json", config),
        ]);
        command
    }
}
