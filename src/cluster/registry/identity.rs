//! Which cluster an endpoint leads to, judged by the UID of its `kube-system` namespace.

use super::generation::Generation;
use super::generations::View;
use crate::model::{Failure, Refusal};
use crate::net::wire::Via;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum UidCheck {
    /// No probe has checked the UID yet.
    #[default]
    Pending,
    /// The cluster could not be asked, for this reason.
    Unanswered(String),
    /// The credential may not read the UID.
    Unreadable,
    Uid(String),
    /// The UID is the management cluster's, which is not to be served.
    Management,
}

impl UidCheck {
    /// Whether this should replace `earlier`. A check that tells less never undoes one that told more.
    pub(super) fn supersedes(&self, earlier: &Self) -> bool {
        match (earlier, self) {
            (Self::Uid(_) | Self::Management, Self::Unreadable | Self::Unanswered(_)) => false,
            (Self::Unreadable, Self::Unanswered(_)) => false,
            _ => earlier != self,
        }
    }
}

impl View {
    /// Whether requests may go through `generation`, or `None` until a probe has said.
    pub fn admits(&self, generation: &Generation) -> Option<Result<(), Refusal>> {
        if !self.latest.needs_uid_check() {
            return Some(Ok(()));
        }
        let id = &self.latest.id;
        let wrong = |why| Failure::WrongCluster.because(format!("cluster {id}: {why}"));
        match &**generation.uid_check.load() {
            UidCheck::Pending => None,
            UidCheck::Unanswered(cause) => Some(Err(self.unconfirmed(cause))),
            check => Some(self.mismatch_of(check).map(wrong).map_or(Ok(()), Err)),
        }
    }

    pub fn mismatch(&self, generation: &Generation) -> Option<String> {
        self.mismatch_of(&generation.uid_check.load())
    }

    fn mismatch_of(&self, check: &UidCheck) -> Option<String> {
        match (check, &self.latest.meta.expectations.uid) {
            (UidCheck::Management, _) => Some(
                "the server has the management cluster's UID, or has its CA and hides its UID from \
                 the credential; the management cluster is served only with serveManagementCluster: \
                 true"
                    .into(),
            ),
            (UidCheck::Uid(uid), Some(expected)) if !uid.eq_ignore_ascii_case(expected) => {
                Some(format!(
                    "the server is the cluster with UID {uid}, and {expected} is expected, so no request \
                 is sent to it; mend the kubeconfig, or fleetgate.dev/expected-uid if the cluster \
                 was rebuilt"
                ))
            }
            _ => None,
        }
    }

    pub fn unconfirmed(&self, cause: &str) -> Refusal {
        let id = &self.latest.id;
        if cause == Via::REMEDY {
            return Failure::Loop.because(format!("cluster {id}: {cause}"));
        }
        Failure::Unreachable.because(format!(
            "cluster {id} is unreachable: {cause}; see /health/{id} on fleetgate's admin listener"
        ))
    }
}
