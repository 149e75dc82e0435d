//! From a host's label to a cluster, without telling a caller what it may not know.

use std::sync::Arc;

use crate::model::{ClusterId, Failure, Refusal, SourceKind};
use crate::proxy::access::{Caller, GrantTarget};
use crate::proxy::pipeline::Pipeline;

/// A label that is unknown and one that the caller may not use get the same answer, in the
/// same circumstances. That answer cannot name the cluster, as other refusals do.
pub async fn resolve(
    pipeline: &Pipeline,
    label: &str,
    caller: &Arc<Caller>,
) -> Result<ClusterId, Refusal> {
    let known = pipeline.registry.look_up_label(label).await?;
    let stand_in = || ClusterId::new(SourceKind::Secret, "default", label).ok();
    if let Some(id) = known.clone().or_else(stand_in) {
        let spec = pipeline.registry.get(id.as_str()).map(|cluster| cluster.spec());
        let target = GrantTarget { id, spec };
        match pipeline.access.may_use(caller, &target).await {
            Ok(()) if known.is_some() => return Ok(target.id),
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
