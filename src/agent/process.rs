//! The agent's process: its admin listener, its signals and its drain.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::OptionFuture;
use prometheus::Registry;
use tokio::time::timeout;
use tracing::{info, warn};

use super::{Agent, AgentError, Settings};
use crate::admin;
use crate::config::LogSettings;
use crate::process::{ProcessError, Signals, bind, logging, raise_file_limit};

/// How long open connections have to finish. It is within a pod's usual grace period.
const DRAIN: Duration = Duration::from_secs(20);

/// Keeps a tunnel until SIGTERM or SIGINT.
pub async fn run(
    settings: Settings,
    admin_listen: Option<SocketAddr>,
    log: LogSettings,
) -> Result<(), AgentError> {
    logging::init(log);
    raise_file_limit();
    let mut signals = Signals::new().map_err(ProcessError::Start)?;
    let agent = Agent::new(settings)?;
    let metrics = Registry::new();
    metrics.register(Box::new(agent.tunnels.clone())).map_err(ProcessError::Metrics)?;
    let socket = admin_listen.map(bind).transpose()?;
    let admin = socket.map(|socket| admin::probes::run(socket, metrics, agent.fault.subscribe()));
    tokio::select! {
        () = signals.next() => info!("shutting down"),
        () = agent.stay_connected() => return Err(ProcessError::Stopped.into()),
        Some(()) = OptionFuture::from(admin) => return Err(ProcessError::Stopped.into()),
    }
    tokio::select! {
        _ = timeout(DRAIN, agent.drain()) => info!("stopped"),
        () = signals.next() => warn!("second signal; exiting at once"),
    }
    Ok(())
}
