//! The publisher's process: its connections, its admin listener and its signals.

use tracing::info;

use super::{Forecast, Publisher, Report};
use crate::admin;
use crate::config::{InvalidSetting, PublishConfig};
use crate::control::own_client::{self, ClientError, connect_management};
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
    let report = Report::new(&config).map_err(ProcessError::Metrics)?;
    let (metrics, fault) = (report.registry.clone(), report.fault.subscribe());
    let publisher = connect(config, report).await?;
    let socket = bind(address)?;
    info!(version = env!("CARGO_PKG_VERSION"), admin = %socket.local_addr().unwrap_or(address), "listening");
    tokio::select! {
        () = publisher.run(signals.next()) => Ok(()),
        () = admin::probes::run(socket, metrics, fault) => Err(ProcessError::Stopped.into()),
    }
}

pub async fn forecast(config: PublishConfig) -> Result<Forecast, PublishError> {
    let report = Report::new(&config).map_err(ProcessError::Metrics)?;
    Ok(connect(config, report).await?.dry_run().await)
}

async fn connect(config: PublishConfig, report: Report) -> Result<Publisher, PublishError> {
    let management = connect_management(&config.management).await?;
    let management = management.ok_or(own_client::Error::Needed("publishing"))?;
    Publisher::connect(config, management, report).await
}
