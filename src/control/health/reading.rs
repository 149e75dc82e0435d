//! Reads a cluster's UID and revision when a watch resumes. A cluster can be rebuilt behind the same
//! address and CA between two probes, and its watches are the first to come back.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Monitor, facts};
use crate::cluster::registry::{Cluster, Reading};

/// The pause before a reading, so that the watches of a controller's start share one.
const GATHERING: Duration = Duration::from_millis(250);

impl Monitor {
    pub(super) async fn read_on_request(&self, cluster: &Cluster) {
        loop {
            cluster.health.reading_requested().await;
            // Boxed, so that each cluster's idle task does not keep room for this future.
            cluster.health.record_reading(Box::pin(self.read(cluster)).await);
        }
    }

    async fn read(&self, cluster: &Cluster) -> Reading {
        sleep(GATHERING).await;
        let began = Instant::now();
        let Some(generation) = cluster.active_generation() else {
            return Reading { began, revision: None };
        };
        let call = self.call(&generation);
        facts::read_identity(cluster, &call).await;
        Reading { began, revision: facts::read_revision(&call).await }
    }
}
