//! Verifies a credential that met a 401: reads its Secret again, tests it, and forces any renewal.

use std::time::Duration;

use http::StatusCode;
use tracing::warn;

use super::Monitor;
use super::call::Call;
use crate::cluster::registry::{Cluster, Generation};

/// The pause after a credential turns out to work, so that a broken aggregated API cannot cause
/// constant checks.
const REST: Duration = Duration::from_secs(1);

impl Monitor {
    pub(super) async fn verify_forever(&self, cluster: &Cluster) {
        loop {
            cluster.health.next_401().await;
            let mut suspects = cluster.generations();
            suspects.retain(|generation| generation.is_suspect());
            if !suspects.is_empty() {
                self.refresher.refresh(&cluster.id);
            }
            for generation in suspects {
                // If the cluster does not answer, the credential counts as accepted.
                let accepted = self.is_accepted(&generation).await.unwrap_or(true);
                cluster.set_accepted(&generation, accepted);
                match accepted {
                    true => tokio::time::sleep(REST).await,
                    false => {
                        warn!(cluster = %cluster.id, "the cluster rejects a credential");
                        self.force_renewal(cluster, &generation);
                    }
                }
            }
        }
    }

    pub(super) fn force_renewal(&self, cluster: &Cluster, rejected: &Generation) {
        if rejected.is_renewable() {
            let _ = self.rejections.send(cluster.id.clone());
        }
    }

    /// Whether the API server accepts a credential, or `None` if it does not say.
    ///
    /// This asks for `/api`, which the API server answers itself, and which no load balancer treats
    /// as a health check. A 403 counts as yes, since the server knew who was asking.
    pub(super) async fn is_accepted(&self, generation: &Generation) -> Option<bool> {
        let answer = self.call(generation).get("/api").await.ok()?;
        (!answer.code.is_server_error()).then_some(answer.code != StatusCode::UNAUTHORIZED)
    }

    pub(super) fn call<'a>(&self, generation: &'a Generation) -> Call<'a> {
        Call { generation, timeout: self.settings.timeout.get(), acts_as: None }
    }
}
