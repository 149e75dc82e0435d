//! Wiring for `fleetgate agent`.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::OptionFuture;
use prometheus::Registry;
use tokio::time::timeout;
use tracing::{info, warn};

use super::signals::Signals;
use super::{Error, bind, logging, raise_file_limit};
use crate::admin;
use crate::config::Log;
use crate::control::agent::{Agent, Settings};

/// How long open connections have to finish. It is within a pod's usual grace period.
const DRAIN: Duration = Duration::from_secs(20);

/// Keeps a tunnel until SIGTERM or SIGINT.
pub async fn run(
    settings: Settings,
    admin_listen: Option<SocketAddr>,
    log: Log,
) -> Result<(), Error> {
    logging::init(log);
    raise_file_limit();
    let mut signals = Signals::new()?;
    let agent = Agent::new(settings).map_err(Error::Setting)?;
    let metrics = Registry::new();
    metrics.register(Box::new(agent.tunnels.clone()))?;
    let socket = admin_listen.map(bind).transpose()?;
    let admin = socket.map(|socket| admin::probes::run(socket, metrics, agent.fault.subscribe()));
    tokio::select! {
        () = signals.next() => info!("shutting down"),
        () = agent.stay_connected() => return Err(Error::Stopped),
        Some(()) = OptionFuture::from(admin) => return Err(Error::Stopped),
    }
    tokio::select! {
        _ = timeout(DRAIN, agent.drain()) => info!("stopped"),
        () = signals.next() => warn!("second signal; exiting at once"),
    }
    Ok(())
}
