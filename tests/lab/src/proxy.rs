//! Configures, runs and inspects the real `fleetgate` binary.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::admin::Server;
use crate::client::Client;
use crate::fixtures::merged;
use crate::interceptor::Interceptor;
use crate::management::Management;
use crate::pki::Authority;
use crate::process::{Folder, Process, free_address};
use crate::wait::eventually;

pub struct ProxyBuilder {
    command: Vec<PathBuf>,
    config: Value,
    ip: IpAddr,
    environment: Vec<(String, String)>,
    pub ca: Arc<Authority>,
    pub folder: Folder,
}

pub struct Proxy {
    pub address: SocketAddr,
    server: Server,
    setup: ProxyBuilder,
}

impl ProxyBuilder {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let folder = Folder::new();
        let ca = Arc::new(Authority::new());
        let serving = ca.server_named(&["localhost", "127.0.0.1", &format!("*.{}", Proxy::DOMAIN)]);
        folder.write("tls.crt", serving.certificate);
        folder.write("tls.key", serving.key);
        folder.write("tokens.csv", format!("{},operator,1,operators\n", Proxy::OPERATOR_TOKEN));
        let config = json!({
            "apiVersion": "fleetgate.dev/v1",
            "kind": "ProxyConfig",
            "threads": 2,
            "tls": {"certFile": "tls.crt", "keyFile": "tls.key"},
            "authentication": {"tokenFile": "tokens.csv"},
            "authorization": {"allowGroups": ["operators"]},
            "upstream": {"allowLoopback": true},
        });
        let ip = Ipv4Addr::LOCALHOST.into();
        Self { command: vec![binary.into()], config, ip, environment: Vec::new(), ca, folder }
    }

    /// Applies a JSON merge patch to the configuration.
    pub fn with(mut self, patch: &Value) -> Self {
        self.config = merged(self.config, patch);
        self
    }

    pub fn managed_by(self, management: &Management) -> Self {
        self.folder.write("management", management.kubeconfig.to_string());
        self.with(&json!({"management": {"kubeconfig": "management"}}))
    }

    /// Reaches the management cluster through `interceptor`.
    pub fn through(self, interceptor: &Interceptor) -> Self {
        self.folder.write("management", interceptor.server.kubeconfig().to_string());
        self.with(&json!({"management": {"kubeconfig": "management"}}))
    }

    /// Adds the cluster `file/default/{name}`, whose kubeconfig is the file `{name}`.
    pub fn file(self, name: &str, kubeconfig: &dyn ToString) -> Self {
        self.folder.write(name, kubeconfig.to_string());
        self.path(name)
    }

    /// Adds the cluster `file/default/{name}` for whatever is, or will be, at `{name}`.
    pub fn path(self, name: &str) -> Self {
        let mut files = self.config["sources"]["file"].as_array().cloned().unwrap_or_default();
        files.push(json!({"name": name, "path": name}));
        self.with(&json!({"sources": {"file": files}}))
    }

    /// Turns the listener for agents on, with no other replica.
    pub fn with_agents(self) -> Self {
        self.with(&json!({"agents": {"listen": free_address()}}))
    }

    /// Starts two replicas that list each other under `agents.peers`, and waits until they are linked.
    pub async fn start_two_with_agents(self) -> [Proxy; 2] {
        let peers = [(); 2].map(|()| SocketAddr::new(self.ip, free_address().port()));
        let first =
            self.with(&json!({"agents": {"listen": peers[0], "peers": peers}})).start().await;
        let second = first.twin().with(&json!({"agents": {"listen": peers[1]}})).start().await;
        for replica in [&first, &second] {
            replica.metric_when("fleetgate_agent_peers", |peers| peers == 1.0).await;
        }
        [first, second]
    }

    /// Listens on `ip` in place of loopback, with a certificate for it.
    pub fn at(self, ip: IpAddr) -> Self {
        let serving = self.ca.server_named(&["localhost", &ip.to_string()]);
        self.folder.write("tls.crt", serving.certificate);
        self.folder.write("tls.key", serving.key);
        Self { ip, ..self }
    }

    /// Sets an environment variable for the proxy. The proxy inherits only `PATH`, so that it
    /// cannot pick up a cloud identity from the host.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Runs the proxy under another program, such as `taskset`.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.command.splice(..0, wrapper.iter().map(Into::into));
        self
    }

    /// Starts the proxy, and waits until it is ready.
    pub async fn start(self) -> Proxy {
        let proxy = self.spawn();
        proxy.answers("/readyz").await;
        proxy
    }

    pub fn spawn(self) -> Proxy {
        let addresses = [(); 2].map(|()| SocketAddr::new(self.ip, free_address().port()));
        self.spawn_at(addresses)
    }

    pub fn spawn_at(self, [address, admin_address]: [SocketAddr; 2]) -> Proxy {
        let setup = self.with(&json!({"listen": address, "adminListen": admin_address}));
        Proxy { address, server: Server { admin_address, process: setup.launch() }, setup }
    }

    fn launch(&self) -> Process {
        let config = self.folder.write("fleetgate.json", format!("{:#}", self.config));
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(["serve", "--config", &config]);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Process::spawn(command.envs(self.environment.clone()), self.folder.join("fleetgate.log"))
    }
}

impl Proxy {
    /// The token of the user `operator`, whose group is allowed everything.
    pub const OPERATOR_TOKEN: &str = "operator-token";

    /// The domain for host routing. The proxy's certificate has a wildcard for it.
    pub const DOMAIN: &str = "clusters.test";

    /// Starts another proxy with the same configuration and certificate, on ports of its own.
    pub async fn replica(&self) -> Self {
        self.twin().start().await
    }

    /// A copy of this proxy's configuration and files.
    pub fn twin(&self) -> ProxyBuilder {
        let folder = Folder::new();
        for entry in std::fs::read_dir(self.folder().path()).unwrap().flatten() {
            if entry.path().is_file() && entry.file_name() != "fleetgate.log" {
                std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
            }
        }
        let ProxyBuilder { command, config, ip, environment, ca, .. } = &self.setup;
        let environment = environment.clone();
        ProxyBuilder {
            command: command.clone(),
            config: config.clone(),
            ip: *ip,
            environment,
            ca: ca.clone(),
            folder,
        }
    }

    pub fn agents_address(&self) -> SocketAddr {
        self.setup.config["agents"]["listen"].as_str().unwrap().parse().unwrap()
    }

    /// The program itself, whatever it runs under.
    pub fn binary(&self) -> &Path {
        self.setup.command.last().unwrap()
    }

    /// Applies a JSON merge patch to the configuration of its next start.
    pub fn set(&mut self, patch: &Value) {
        self.setup.config = merged(self.setup.config.take(), patch);
    }

    pub fn folder(&self) -> &Folder {
        &self.setup.folder
    }

    pub fn ca(&self) -> &Authority {
        &self.setup.ca
    }

    pub fn anonymous(&self) -> Client {
        Client::new(self.address, &self.setup.ca.pem)
    }

    pub fn operator(&self, cluster: &str) -> Client {
        self.client(Self::OPERATOR_TOKEN, cluster)
    }

    pub fn client(&self, token: &str, cluster: &str) -> Client {
        self.anonymous().with_token(token).cluster(cluster)
    }

    /// Drains the proxy, starts it again on the same ports, and waits until it is ready.
    pub async fn restart(&mut self) {
        self.stop().await;
        self.start_again().await;
    }

    /// Starts a proxy that was stopped on the same ports, and waits until it is ready.
    pub async fn start_again(&mut self) {
        self.server.process = self.setup.launch();
        self.answers("/readyz").await;
    }

    /// Like [`Self::restart`], but returns as soon as the new process listens.
    pub async fn relaunch(&mut self) {
        self.stop().await;
        self.server.process = self.setup.launch();
        self.answers("/livez").await;
    }

    /// Waits until `wanted` accepts the cluster's status, and returns that status. The status of an
    /// unknown cluster is null.
    pub async fn status_when(&self, cluster: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("the status of {cluster}"), async || {
            let answer = self.admin(&format!("/health/{cluster}")).await;
            let status = if answer.code == 404 { Value::Null } else { answer.json() };
            if wanted(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    pub async fn in_state(&self, cluster: &str, state: &str) -> Value {
        self.status_when(cluster, |status| status["state"] == state).await
    }

    pub async fn healthy(&self, cluster: &str) -> Value {
        self.in_state(cluster, "healthy").await
    }

    /// Waits for a warning, and returns its message.
    pub async fn warning(&self, cluster: &str, reason: &str) -> String {
        let find = |status: &Value| {
            let warning = status["warnings"]
                .as_array()?
                .iter()
                .find(|warning| warning["reason"] == reason)?;
            warning["message"].as_str().map(String::from)
        };
        find(&self.status_when(cluster, |status| find(status).is_some()).await).unwrap()
    }
}

impl Deref for Proxy {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
