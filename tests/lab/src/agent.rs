//! Runs the real `fleetgate agent`.

use std::net::SocketAddr;
use std::ops::Deref;
use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};

use crate::admin::Server;
use crate::process::{Folder, Process, free_address};
use crate::proxy::Proxy;

/// An agent that has not started yet.
pub struct AgentBuilder {
    pub command: Command,
    server: String,
    pub folder: Folder,
}

pub struct Agent {
    server: Server,
    pub folder: Folder,
}

impl Agent {
    /// The annotation's entry for this token.
    pub fn hash(token: &str) -> String {
        let hash = digest(&SHA256, token.as_bytes());
        hash.as_ref().iter().fold("sha256:".into(), |text, byte| text + &format!("{byte:02x}"))
    }
}

impl Proxy {
    /// An agent that dials this proxy as `cluster`, and leads to `target`.
    pub fn agent(&self, cluster: &str, token: &str, target: SocketAddr) -> AgentBuilder {
        let folder = Folder::new();
        let mut command = Command::new(self.binary());
        command.env_clear().args(["agent", "--cluster", cluster, "--target", &target.to_string()]);
        command.args(["--certificate-authority", &folder.write("ca.crt", &self.ca().pem)]);
        command.args(["--token-file", &folder.write("token", format!("{token}\n"))]);
        AgentBuilder { command, server: format!("https://{}", self.agents_address()), folder }
    }
}

impl AgentBuilder {
    /// Dials something that stands in front of the proxy.
    pub fn via(self, address: SocketAddr) -> Self {
        self.at_url(&format!("https://{address}"))
    }

    pub fn at_url(self, url: &str) -> Self {
        Self { server: url.into(), ..self }
    }

    pub fn spawn(mut self) -> Agent {
        let admin_address = free_address();
        self.command.args(["--server", &self.server, "--admin-listen", &admin_address.to_string()]);
        let process = Process::spawn(&mut self.command, self.folder.join("agent.log"));
        Agent { server: Server { admin_address, process }, folder: self.folder }
    }

    /// Starts the agent, and waits until it has a tunnel.
    pub async fn start(self) -> Agent {
        let agent = self.spawn();
        agent.answers("/readyz").await;
        agent
    }
}

impl Deref for Agent {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
