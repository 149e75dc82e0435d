//! Probes each cluster, verifies credentials that met a 401, and reports changes as Events.

mod call;
mod facts;
mod probe;
mod reading;
mod reporter;
mod verify;

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{Semaphore, mpsc};
use tracing::{Instrument, info_span};

pub use reporter::Reporter;

use crate::cluster::registry::Cluster;
use crate::config;
use crate::control::source::Refresher;
use crate::model::ClusterId;
use crate::net::listener::Workers;

pub struct Monitor {
    settings: config::HealthSettings,
    refresher: Refresher,
    /// Tells the renewal task which clusters have rejected a credential.
    rejections: mpsc::UnboundedSender<ClusterId>,
    probes: Semaphore,
    reporter: Option<Reporter>,
    /// Probes have their own thread, since a tenant's server decides what they cost.
    thread: Workers,
}

impl Monitor {
    pub fn new(
        settings: config::HealthSettings,
        refresher: Refresher,
        rejections: mpsc::UnboundedSender<ClusterId>,
        reporter: Option<Reporter>,
        thread: Workers,
    ) -> Arc<Self> {
        let probes = Semaphore::new(settings.max_concurrent_probes.get() as usize);
        Arc::new(Self { settings, refresher, rejections, probes, reporter, thread })
    }

    /// Starts a task that lasts as long as the cluster.
    pub fn watch(self: &Arc<Self>, cluster: Arc<Cluster>) {
        let monitor = self.clone();
        let span = info_span!("cluster", id = %cluster.id);
        let task = async move {
            let reporter =
                monitor.reporter.as_ref().filter(|_| cluster.spec().meta.object.is_some());
            tokio::select! {
                () = cluster.closed.cancelled() => {}
                () = monitor.probe_forever(&cluster) => {}
                () = monitor.verify_forever(&cluster) => {}
                () = monitor.read_on_request(&cluster) => {}
                Some(()) = OptionFuture::from(reporter.map(|to| to.report_forever(&cluster))) => {}
            }
        };
        self.thread.spawn(task.instrument(span));
    }
}
