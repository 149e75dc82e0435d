//! The publisher's process: its admin listener and its signals.

use tracing::info;

use super::{Forecast, Publisher};
use crate::admin;
use crate::config::{InvalidSetting, PublishConfig};
use crate::control::own_client::{self, ClientError};
use crate::process::{ProcessError, Signals, bind, logging};

#[derive(Debug, thiserror::Error)]
pub enum PublishError {
    #[error(transparent)]
    Management(#[from] own_client::Error),
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    #[error("cannot use the settings under proxy: {0}")]
    Proxy(#[from] ClientError),
    #[error(transparent)]
    Process(#[from] ProcessError),
}

/// Publishes until SIGTERM or SIGINT.
pub async fn run(config: PublishConfig) -> Result<(), PublishError> {
    logging::init(config.log);
    let mut signals = Signals::new().map_err(ProcessError::Start)?;
    let address = config.admin_listen;
    let publisher = Publisher::connect(config).await?;
    let (metrics, fault) = (publisher.report.registry.clone(), publisher.report.fault.subscribe());
    let socket = bind(address)?;
    info!(version = env!("CARGO_PKG_VERSION"), admin = %socket.local_addr().unwrap_or(address), "listening");
    tokio::select! {
        () = publisher.run(signals.next()) => Ok(()),
        () = admin::probes::run(socket, metrics, fault) => Err(ProcessError::Stopped.into()),
    }
}

pub async fn forecast(config: PublishConfig) -> Result<Forecast, PublishError> {
    Ok(Publisher::connect(config).await?.dry_run().await)
}
