//! `/fleet/v1/clusters/{id}?confirm=true`: a status that is known to be the newest.
//!
//! A replica whose watch has gone silent shows old statuses for half a minute, and cannot know it.
//! That is harmless to a reader, but a program that acts on labels would undo a newer change.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::registry::Registry;
use crate::model::{ClusterId, Failure, Refusal, Status};
use crate::net::management::{CallError, Management};

/// The cluster's status, if the objects that it was made from are still the same. That the cluster
/// is unknown is said only while the management cluster answers.
pub async fn status(
    registry: &Registry,
    management: &Management,
    id: &ClusterId,
) -> Result<Status, Refusal> {
    let asked = management.clone();
    let cluster = match registry.look_up(id).await {
        Ok(cluster) => cluster,
        Err(absent) => {
            ask(management, id, async move { asked.ping().await }).await?;
            return Err(absent);
        }
    };
    // No pointer is to be made for the management cluster while it is still being told apart.
    cluster.check_not_left_out().await?;
    let spec = cluster.spec();
    let status = cluster.status();
    let is_of_spec = Arc::ptr_eq(&spec, &cluster.spec());
    let verdicts = async move {
        try_join_all(spec.origins.iter().map(|origin| asked.is_current(origin))).await
    };
    if !is_of_spec || ask(management, id, verdicts).await?.contains(&false) {
        return Err(unconfirmed(id, "this replica has not seen its latest change yet"));
    }
    Ok(status)
}

/// The error leaves out its cause, which names the management cluster's address.
async fn ask<T: Send + 'static>(
    management: &Management,
    id: &ClusterId,
    call: impl Future<Output = Result<T, CallError>> + Send + 'static,
) -> Result<T, Refusal> {
    let call = AbortOnDropHandle::new(management.runtime.spawn(call));
    let answer = call.await.ok().and_then(Result::ok);
    answer.ok_or_else(|| unconfirmed(id, "the management cluster does not answer this replica"))
}

fn unconfirmed(id: &ClusterId, why: &str) -> Refusal {
    Failure::NotReady.because(format!("the status of cluster {id} cannot be confirmed: {why}"))
}
