//! Wiring for `fleetgate publish`.

use tracing::info;

use super::signals::Signals;
use super::{Error, bind, logging};
use crate::admin;
use crate::config::PublishConfig;
use crate::control::own_client::{self, connect_management};
use crate::control::publish::{Forecast, Publisher, Report};

/// Publishes until SIGTERM or SIGINT.
pub async fn publish(config: PublishConfig) -> Result<(), Error> {
    logging::init(config.log);
    let mut signals = Signals::new()?;
    let address = config.admin_listen;
    let report = Report::new(&config)?;
    let (metrics, fault) = (report.registry.clone(), report.fault.subscribe());
    let publisher = connect(config, report).await?;
    let socket = bind(address)?;
    info!(version = env!("CARGO_PKG_VERSION"), admin = %socket.local_addr()?, "listening");
    tokio::select! {
        () = publisher.run(signals.next()) => Ok(()),
        () = admin::probes::run(socket, metrics, fault) => Err(Error::Stopped),
    }
}

pub async fn forecast(config: PublishConfig) -> Result<Forecast, Error> {
    let report = Report::new(&config)?;
    Ok(connect(config, report).await?.dry_run().await)
}

async fn connect(config: PublishConfig, report: Report) -> Result<Publisher, Error> {
    let management = connect_management(&config.management).await?;
    let management = management.ok_or(own_client::Error::Needed("publishing"))?;
    Publisher::connect(config, management, report).await.map_err(Error::Setting)
}
