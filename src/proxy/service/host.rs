//! From a host's label to a cluster, without telling a caller what it may not know.

use std::sync::Arc;

use crate::model::{ClusterId, Failure, Refusal, SourceKind};
use crate::proxy::access::{Caller, GrantTarget};
use crate::proxy::pipeline::Pipeline;

/// An unknown label gets the same refusal as one that the caller may not use, after the same reviews.
/// Unlike other refusals it does not name the cluster, which would show that the label is in use.
pub async fn resolve(
    pipeline: &Pipeline,
    label: &str,
    caller: &Arc<Caller>,
) -> Result<ClusterId, Refusal> {
    let known = pipeline.registry.look_up_label(label).await?;
    let stand_in = || ClusterId::new(SourceKind::Secret, "default", label).ok();
    if let Some(id) = known.clone().or_else(stand_in) {
        let found = pipeline.registry.view(id.as_str());
        let target = GrantTarget::new(&id, found.as_deref());
        match pipeline.access.may_use(caller, target).await {
            Ok(()) if known.is_some() => return Ok(id),
            Err(refusal) if refusal.failure != Failure::Forbidden => return Err(refusal),
            _ => pipeline.registry.synced().await?,
        }
    }
    if pipeline.registry.shared.coverage.gap(None, None).is_some() {
        return Err(Failure::NotReady.because(
            "this host may belong to a cluster of a source that cannot be read; try again shortly",
        ));
    }
    Err(Failure::Forbidden.because(format!(
        "either no cluster has this host, or user \"{}\" lacks a grant for it; check the host \
             in the cluster's status, and that a Role in the cluster's namespace has the rule \
             {{apiGroups: [SOURCE.fleetgate.dev], resources: [clusters], verbs: [use]}}",
        caller.short_name()
    )))
}
