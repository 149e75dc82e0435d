//! The flags that say how to install an agent.

use std::path::PathBuf;

use clap::Args;
use http::uri::Authority;

use super::installation::Installation;
use crate::cli::Fallible;
use crate::model::{ClusterId, is_namespace};
use crate::net::upstream::Server;

const USUAL_NAMESPACE: &str = "fleetgate-agent";

/// As `agent enrol` names them.
#[derive(Args)]
pub struct Flags {
    /// The URL of the proxy's listener for agents, as the managed cluster reaches it.
    #[arg(long, value_name = "URL", value_parser = server)]
    pub server: String,
    /// The CA of that listener's certificate. The default is the image's system roots.
    #[arg(long, value_name = "FILE")]
    pub certificate_authority: Option<PathBuf>,
    /// fleetgate's image, as the managed cluster pulls it.
    #[arg(long)]
    pub image: String,
    /// The agent's namespace in the managed cluster.
    #[arg(long, value_name = "NAME", default_value = USUAL_NAMESPACE, value_parser = namespace)]
    pub agent_namespace: String,
    /// The API server's address, if the agent should not use its own pod's.
    #[arg(long, value_name = "HOST:PORT", value_parser = target)]
    pub target: Option<String>,
}

/// As `register` names them, since it has a `--server` of its own.
#[derive(Args)]
#[command(next_help_heading = "For a cluster that accepts no connection from the proxy")]
pub struct AgentFlags {
    /// Also install an agent, and have the proxy reach the cluster only through it.
    #[arg(long, requires_all = ["agent_server", "agent_image"])]
    agent: bool,
    /// The URL of the proxy's listener for agents, as the managed cluster reaches it.
    #[arg(long, value_name = "URL", value_parser = server, requires = "agent")]
    agent_server: Option<String>,
    /// The CA of that listener's certificate.
    #[arg(long, value_name = "FILE", requires = "agent")]
    agent_certificate_authority: Option<PathBuf>,
    /// fleetgate's image, as the managed cluster pulls it.
    #[arg(long, value_name = "IMAGE", requires = "agent")]
    agent_image: Option<String>,
    #[arg(long, value_name = "NAME", default_value = USUAL_NAMESPACE, value_parser = namespace)]
    agent_namespace: String,
    /// The API server's address, if the agent should not use its own pod's.
    #[arg(long, value_name = "HOST:PORT", value_parser = target, requires = "agent")]
    agent_target: Option<String>,
}

impl AgentFlags {
    /// `None` without `--agent`.
    pub fn installation(self, id: &ClusterId) -> Fallible<Option<Installation>> {
        let (true, Some(server), Some(image)) = (self.agent, self.agent_server, self.agent_image)
        else {
            return Ok(None);
        };
        let flags = Flags {
            server,
            certificate_authority: self.agent_certificate_authority,
            image,
            agent_namespace: self.agent_namespace,
            target: self.agent_target,
        };
        Installation::new(id, flags).map(Some)
    }
}

pub fn target(text: &str) -> Result<String, &'static str> {
    let has_port = Authority::try_from(text).is_ok_and(|address| address.port_u16().is_some());
    let is_valid = has_port && !text.contains('@');
    is_valid.then(|| text.into()).ok_or("expected host:port, such as 127.0.0.1:6443")
}

fn server(text: &str) -> Result<String, &'static str> {
    let server =
        Server::parse(text.trim()).map_err(|_| "expected a URL such as https://hub.example:8444");
    server.map(|server| server.to_string())
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace(text).then(|| text.into()).ok_or("that is not a namespace's name")
}
