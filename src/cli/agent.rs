//! `fleetgate agent`, and `fleetgate agent enrol`.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::{CommandResult, enrol};
use crate::agent::{self, Settings};
use crate::config::{LogFormat, LogLevel, LogSettings};
use crate::model::ClusterId;

pub const EXAMPLES: &str = "\
The agent runs in the managed cluster. It follows HTTPS_PROXY, and reads its files again whenever it
connects. It sees only ciphertext, and needs no Kubernetes credential. SIGTERM drains it.

Example:
  fleetgate agent --server https://hub.example:8444 --certificate-authority ca.crt \\
    --cluster capi/team-a/edge-1 --token-file token";

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct AgentCommand {
    #[command(subcommand)]
    command: Option<AgentSubcommand>,
    #[command(flatten)]
    run: Option<Run>,
}

#[derive(Subcommand)]
enum AgentSubcommand {
    /// Install an agent for a cluster, and have the proxy reach the cluster only through it.
    #[command(alias = "enroll", after_help = enrol::EXAMPLES)]
    Enrol(enrol::Enrol),
}

#[derive(Args)]
struct Run {
    /// The URL of the proxy's listener for agents.
    #[arg(long, value_name = "URL")]
    server: String,
    /// The CA of that listener's certificate. The default is the system's roots.
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// The name that the certificate has, if it is not the URL's.
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// This cluster's id at the proxy, such as capi/team-a/edge-1.
    #[arg(long, value_name = "ID", value_parser = ClusterId::parse)]
    cluster: ClusterId,
    /// The token whose hash is in the cluster's annotation fleetgate.dev/agent.
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// The only address that connections lead to. The default is the pod's own API server.
    #[arg(long, value_name = "HOST:PORT", value_parser = enrol::target)]
    target: Option<String>,
    /// Serve /livez, /readyz and /metrics here. The agent is ready while it has a tunnel.
    #[arg(long, value_name = "ADDRESS")]
    admin_listen: Option<SocketAddr>,
    #[arg(long, env = "FLEETGATE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    #[arg(long, env = "FLEETGATE_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

impl AgentCommand {
    pub async fn run(self) -> CommandResult {
        match (self.command, self.run) {
            (Some(AgentSubcommand::Enrol(enrol)), _) => enrol.run().await,
            (None, Some(run)) => run.run().await,
            (None, None) => Err("give --server, --cluster and --token-file".into()),
        }
    }
}

impl Run {
    async fn run(self) -> CommandResult {
        let target = self.target.or_else(own_api_server);
        let settings = Settings {
            server: self.server,
            tls_server_name: self.tls_server_name,
            ca_file: self.certificate_authority,
            cluster: self.cluster,
            token_file: self.token_file,
            target: target
                .ok_or("this is not a pod, so give the API server's address with --target")?,
        };
        let log = LogSettings {
            level: self.log_level.unwrap_or_default(),
            format: self.log_format.unwrap_or_default(),
        };
        agent::run(settings, self.admin_listen, log).await?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The kubelet sets these variables in every pod.
fn own_api_server() -> Option<String> {
    let host = env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = env::var("KUBERNETES_SERVICE_PORT").ok()?;
    Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}
