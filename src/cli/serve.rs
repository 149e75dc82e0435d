//! `fleetgate serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgGroup, Args};

use super::CommandResult;
use super::local::Local;
use crate::config::{Config, ConfigFile, LockSettings, LogFormat, LogLevel};
use crate::model::is_namespace;
use crate::serve;

pub const EXAMPLES: &str = "\
Examples:
  fleetgate serve --config fleetgate.yaml
  fleetgate serve --local
  fleetgate serve --local staging.kubeconfig --listen 127.0.0.1:8443";

#[derive(Args)]
#[command(group(ArgGroup::new("mode").required(true)))]
pub struct Serve {
    /// The configuration, in YAML or JSON.
    #[arg(long, short, value_name = "FILE", group = "mode")]
    config: Option<PathBuf>,
    /// Serve each context of your own kubeconfig on loopback, and write a kubeconfig for the proxy.
    #[arg(long, value_name = "KUBECONFIG", group = "mode")]
    local: Option<Option<PathBuf>>,
    /// Where --local keeps its files. The default is fleetgate under $XDG_STATE_HOME or ~/.local/state.
    #[arg(long, value_name = "FOLDER", conflicts_with = "config")]
    state_dir: Option<PathBuf>,
    /// Overrides listen. With --local, the default is a free port.
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Overrides adminListen. With --local, the default is a free port.
    #[arg(long, value_name = "ADDRESS")]
    admin_listen: Option<SocketAddr>,
    /// Overrides installationId.
    #[arg(long, env = "FLEETGATE_INSTALLATION_ID", value_name = "NAME")]
    installation_id: Option<String>,
    /// Overrides locks.namespace.
    #[arg(long, env = "FLEETGATE_LOCKS_NAMESPACE", value_name = "NAMESPACE", value_parser = lock_settings)]
    locks_namespace: Option<LockSettings>,
    /// Overrides log.level.
    #[arg(long, env = "FLEETGATE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// Overrides log.format.
    #[arg(long, env = "FLEETGATE_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

impl Serve {
    pub fn run(self) -> CommandResult {
        if let Some(path) = &self.config {
            serve::run(self.overriding(Config::load(path)?), |_| Ok(()))?;
            return Ok(ExitCode::SUCCESS);
        }
        if [self.listen, self.admin_listen].iter().flatten().any(|at| !at.ip().is_loopback()) {
            return Err("--local listens only on loopback; to serve others, use --config".into());
        }
        let local = Local::prepare(self.local.clone().flatten(), self.state_dir.clone())?;
        serve::run(self.overriding(local.config()?), |addresses| local.announce(addresses))?;
        Ok(ExitCode::SUCCESS)
    }

    fn overriding(&self, mut config: Config) -> Config {
        config.listen = self.listen.unwrap_or(config.listen);
        config.admin_listen = self.admin_listen.unwrap_or(config.admin_listen);
        config.installation_id = self.installation_id.clone().or(config.installation_id);
        config.locks = self.locks_namespace.clone().or(config.locks);
        config.log.level = self.log_level.unwrap_or(config.log.level);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        config
    }
}

fn lock_settings(namespace: &str) -> Result<LockSettings, &'static str> {
    let settings = LockSettings { namespace: namespace.into() };
    is_namespace(namespace).then_some(settings).ok_or("it is not the name of a namespace")
}
