//! What follows a 401: one read of the Secret, one test of the credential, and any renewal.

use std::time::Duration;

use http::StatusCode;
use tracing::warn;

use super::Monitor;
use super::call::Call;
use crate::cluster::registry::{Cluster, Generation};

/// After a false alarm, so that a broken aggregated API cannot keep both clusters busy.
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
                // With no answer, the credential keeps the benefit of the doubt.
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

    /// Asks for `/api`, which the API server answers itself, and which no load balancer treats as
    /// a health check. A 403 counts as yes: the server knew who was asking.
    pub(super) async fn is_accepted(&self, generation: &Generation) -> Option<bool> {
        let answer = self.call(generation).get("/api").await.ok()?;
        (!answer.code.is_server_error()).then_some(answer.code != StatusCode::UNAUTHORIZED)
    }

    pub(super) fn call<'a>(&self, generation: &'a Generation) -> Call<'a> {
        Call { generation, timeout: self.settings.timeout.get(), acts_as: None }
    }
}
