//! Configures, runs and inspects the real `fleetgate` binary.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use http::Request;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::client::{Answer, Client};
use crate::fixtures::merged;
use crate::interceptor::Interceptor;
use crate::management::Management;
use crate::pki::Authority;
use crate::process::{Folder, Process, free_address};
use crate::wait::eventually;

pub struct ProxyBuilder {
    command: Vec<PathBuf>,
    config: Value,
    environment: Vec<(String, String)>,
    pub ca: Arc<Authority>,
    pub folder: Folder,
}

pub struct Proxy {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub process: Process,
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
        Self { command: vec![binary.into()], config, environment: Vec::new(), ca, folder }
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
        let address = free_address();
        let admin_address = free_address();
        let setup = self.with(&json!({"listen": address, "adminListen": admin_address}));
        Proxy { address, admin_address, process: setup.launch(), setup }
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
        let folder = Folder::new();
        for entry in std::fs::read_dir(self.folder().path()).unwrap().flatten() {
            if entry.path().is_file() && entry.file_name() != "fleetgate.log" {
                std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
            }
        }
        let ProxyBuilder { command, config, environment, ca, .. } = &self.setup;
        let environment = environment.clone();
        ProxyBuilder {
            command: command.clone(),
            config: config.clone(),
            environment,
            ca: ca.clone(),
            folder,
        }
        .start()
        .await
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
        self.relaunch().await;
        self.answers("/readyz").await;
    }

    /// Like [`Self::restart`], but returns as soon as the new process listens.
    pub async fn relaunch(&mut self) {
        self.process.terminate();
        assert!(self.process.exit().await.success());
        self.process = self.setup.launch();
        self.answers("/livez").await;
    }

    pub async fn admin(&self, path: &str) -> Answer {
        self.try_admin("GET", path).await.unwrap()
    }

    pub async fn try_admin(&self, method: &str, path: &str) -> Result<Answer, Box<dyn Error>> {
        self.try_admin_at("localhost", method, path).await
    }

    pub async fn try_admin_at(
        &self,
        host: &str,
        method: &str,
        path: &str,
    ) -> Result<Answer, Box<dyn Error>> {
        let socket = TokioIo::new(TcpStream::connect(self.admin_address).await?);
        let (mut sender, io) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(io);
        let request = Request::builder().method(method).uri(path).header("host", host);
        let (head, body) = sender.send_request(request.body(String::new())?).await?.into_parts();
        Ok(Answer {
            code: head.status.as_u16(),
            headers: head.headers,
            body: body.collect().await?.to_bytes(),
        })
    }

    /// Waits until the admin listener answers this path with 200.
    pub async fn answers(&self, path: &str) {
        eventually(path, async || {
            self.process.assert_running();
            let answer = self.try_admin("GET", path).await.map_err(|error| error.to_string())?;
            answer.success().map_err(|answer| answer.text())
        })
        .await;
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

    /// Sums the series that start with `prefix`. Panics if there is none.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let scrape = self.admin("/metrics").await.text();
        let series = scrape.lines().filter(|line| line.starts_with(prefix));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {prefix} in:\n{scrape}"))
    }

    pub async fn metric_when(&self, prefix: &str, wanted: impl Fn(f64) -> bool) -> f64 {
        eventually(prefix, async || {
            let value = self.metric(prefix).await;
            if wanted(value) { Ok(value) } else { Err(value) }
        })
        .await
    }
}
