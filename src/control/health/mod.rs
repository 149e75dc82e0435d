//! Looking after each cluster: probing it, finding out what a 401 meant, and reporting changes.

mod call;
mod facts;
mod probe;
mod reporter;
mod verify;

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{Semaphore, mpsc};

pub use reporter::Reporter;

use crate::cluster::registry::Cluster;
use crate::config;
use crate::control::source::Refresher;
use crate::model::ClusterId;
use crate::net::listener::Workers;

pub struct Monitor {
    settings: config::Health,
    refresher: Refresher,
    /// Tells renewal of a cluster that has answered 401.
    rejections: mpsc::UnboundedSender<ClusterId>,
    probes: Semaphore,
    reporter: Option<Reporter>,
    /// A thread of its own, since what a probe costs is up to a tenant's server.
    thread: Workers,
}

impl Monitor {
    pub fn new(
        settings: config::Health,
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
        self.thread.spawn(async move {
            let reporter =
                monitor.reporter.as_ref().filter(|_| cluster.spec().meta.object.is_some());
            tokio::select! {
                () = cluster.closed.cancelled() => {}
                () = monitor.probe_forever(&cluster) => {}
                () = monitor.verify_forever(&cluster) => {}
                Some(()) = OptionFuture::from(reporter.map(|to| to.report_forever(&cluster))) => {}
            }
        });
    }
}
