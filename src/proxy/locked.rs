//! Whether a lock stops a request that a grant allows.

use super::access::{ApiRequest, Caller};
use crate::cluster::locks::{ClusterLocks, Lock};
use crate::model::{ClusterId, Failure, Refusal};

/// The lock that stops the request, if one does. It fails while the cluster's locks are not known.
pub fn stopping<'a>(
    locks: &'a ClusterLocks,
    id: &ClusterId,
    caller: &Caller,
    api: &ApiRequest,
) -> Result<Option<&'a Lock>, Refusal> {
    if locks.is_empty() {
        return Ok(None);
    }
    if locks.is_unknown {
        return Err(Failure::NotReady.because(format!(
            "the locks of cluster {id} have not been read from the management cluster; see \
             fleetgate's log"
        )));
    }
    Ok(api.act().and_then(|act| locks.stopping(caller.identity(), act)))
}

/// The refusal that the request would get for a lock.
pub fn denial(
    locks: &ClusterLocks,
    id: &ClusterId,
    caller: &Caller,
    api: &ApiRequest,
) -> Result<Option<Refusal>, Refusal> {
    Ok(stopping(locks, id, caller, api)?.map(|lock| lock.refusal(id)))
}
