//! A cluster's status: what its Secret says, and what the probes found.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::cluster::{Cluster, View};
use super::identity::UidCheck;
use crate::model::{Api, Stage, State, Status, Warning, WarningReason};

const IDENTITY_WARNING_LASTS: Duration = Duration::from_hours(24);

#[derive(Clone, Default)]
pub struct Findings {
    pub outcome: Outcome,
    pub version: Option<String>,
    pub missing_apis: Vec<Api>,
    /// What the cluster said when it refused to let the credential impersonate a caller.
    pub impersonation_refusal: Option<String>,
    /// The credential could read `kube-system`, and now gets 403.
    pub has_lost_access: bool,
    uid: Option<String>,
    former_uid: Option<(String, Instant)>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    NotProbed,
    Ready,
    Failed(Stage, String),
}

type Verdict = (State, Option<Stage>, String);

impl Findings {
    pub fn has_read_uid(&self) -> bool {
        self.uid.is_some()
    }

    pub(super) fn note_uid(&mut self, uid: &str) {
        self.has_lost_access = false;
        if let Some(former) = self.uid.replace(uid.into()).filter(|former| former != uid) {
            self.former_uid = Some((former, Instant::now()));
        }
    }
}

impl Cluster {
    pub fn status(&self) -> Status {
        let locked = self.findings.lock();
        let (view, findings) = (self.view.load_full(), locked.clone());
        let verdict = self.observe(&view, &locked);
        drop(locked);
        let mut status = view.serving.status(view.active().unwrap_or(0), Timestamp::now());
        (status.state, status.stage, status.message) = verdict;
        let history = self.history.lock();
        status.since = Some(history.since);
        status.previous_fault = history.previous_fault.as_deref().cloned();
        drop(history);
        if !status.warnings.iter().any(|warning| warning.reason == WarningReason::SourceDown) {
            status.warnings.extend(self.source_warning());
        }
        status.warnings.extend(findings.has_lost_access.then(|| {
            WarningReason::AccessLost.because(
                "the credential could get the namespace kube-system, and now gets 403; check its \
                 RBAC in the managed cluster",
            )
        }));
        status.warnings.extend(last_good_warning(&view));
        status.warnings.extend(self.identity_warnings(&view, &findings).into_iter().flatten());
        status.warnings.extend(findings.impersonation_refusal.map(|refusal| {
            WarningReason::ImpersonationRefused.because(format!(
                "in the managed cluster, the stored credential needs a ClusterRole with the rule \
                 {{apiGroups: [\"\"], resources: [users, groups], verbs: [impersonate]}}; the \
                 cluster said: {refusal}"
            ))
        }));
        if let Some((_, error @ Some(_))) = &view.latest.renewal {
            status.credential.renewal_error.clone_from(error);
        }
        status.labels = view.latest.meta.labels.clone();
        status.version = findings.version;
        status.uid = findings.uid;
        status.credential.rotated_at = self.rotation.lock().at;
        status
    }

    /// The state, stage and message, which also go into the history. Called under the lock on
    /// `findings`, so that the history sees them in order.
    pub(super) fn observe(&self, view: &View, findings: &Findings) -> Verdict {
        let (state, stage, message) = match self.shared.coverage.check_served(&self.id) {
            Ok(()) => verdict(view, findings),
            Err(unwatched) => (State::Unhealthy, Some(Stage::Resolve), unwatched.message),
        };
        self.history.lock().observe(state, stage, &message, Timestamp::now());
        (state, stage, message)
    }

    fn source_warning(&self) -> Option<Warning> {
        let scope = self.shared.coverage.down_scope(&self.id).filter(|scope| scope.has_failed)?;
        Some(WarningReason::SourceDown.because(format!(
            "a rotation or a deletion would not be seen, since {} is down: {}",
            scope.status.name(),
            scope.status.cause_for_tenants()
        )))
    }

    fn identity_warnings(&self, view: &View, findings: &Findings) -> [Option<Warning>; 3] {
        let (uid, expected) = (findings.uid.as_ref(), view.latest.meta.expectations.uid.as_ref());
        // An owner who expects this very UID needs no telling.
        let unexpected = uid.filter(|uid| Some(*uid) != expected);
        let is_management =
            unexpected.is_some_and(|uid| self.shared.management_uid.get() == Some(uid));
        let former = (findings.former_uid.as_ref())
            .filter(|(_, when)| unexpected.is_some() && when.elapsed() < IDENTITY_WARNING_LASTS);
        let is_unreadable =
            |index: usize| **view.generations[index].uid_check.load() == UidCheck::Unreadable;
        [
            is_management.then(|| {
                WarningReason::ManagementCluster.because(
                    "this is the management cluster itself; if that is meant, set \
                     fleetgate.dev/expected-uid to its UID",
                )
            }),
            former.map(|(former, _)| {
                WarningReason::IdentityChanged.because(format!(
                    "this id used to lead to the cluster with UID {former}; if the change is meant, \
                     set fleetgate.dev/expected-uid to the new UID"
                ))
            }),
            (expected.is_some() && view.active().is_some_and(is_unreadable)).then(|| {
                WarningReason::IdentityUnverified.because(
                    "fleetgate.dev/expected-uid is not enforced; let the credential get the \
                     namespace kube-system",
                )
            }),
        ]
    }
}

fn verdict(view: &View, findings: &Findings) -> Verdict {
    let Some(active) = view.active() else {
        return match view.latest.fault() {
            Some(fault) => fault.verdict(),
            None => {
                let message = format!("the cluster {}", view.rejection());
                (State::Unhealthy, Some(Stage::Authenticate), message)
            }
        };
    };
    let required = &view.latest.meta.expectations.apis;
    let missing = findings.missing_apis.iter().filter(|api| required.contains(api));
    let missing = Vec::from_iter(missing.map(Api::to_string)).join(", ");
    let (stage, why) = match (view.mismatch(&view.generations[active]), &findings.outcome) {
        (Some(why), _) => (Stage::Identity, why),
        (_, Outcome::Failed(stage, why)) => (*stage, format!("{why}{}", remedy(*stage))),
        (_, Outcome::NotProbed) => return (State::Pending, None, "not probed yet".into()),
        // The last probe was of another endpoint.
        _ if view.admits(&view.generations[active]).is_none() => {
            return (State::Pending, None, "its UID has not been checked yet".into());
        }
        _ if missing.is_empty() => return (State::Healthy, None, "the API server is ready".into()),
        _ => (Stage::Apis, format!("the cluster does not serve {missing}{}", remedy(Stage::Apis))),
    };
    let state = if stage == Stage::Resolve { State::Invalid } else { State::Unhealthy };
    let place = view.serving.candidates()[active].place();
    (state, Some(stage), format!("{why} (using {place})"))
}

/// For the stages whose cause does not come with a remedy of its own.
fn remedy(stage: Stage) -> &'static str {
    match stage {
        Stage::Dns => "; check the server's name, and that fleetgate's DNS knows it",
        Stage::Connect => "; check that the API server is up, and that no firewall is in the way",
        Stage::Authenticate => "; write a valid credential",
        Stage::Ready => "; see the API server's own log",
        Stage::Apis => "; install what is missing, or check that this is the right cluster",
        Stage::Resolve | Stage::Credential | Stage::Tls | Stage::Identity => "",
    }
}

fn last_good_warning(view: &View) -> Option<Warning> {
    let (until, fault) = (view.last_good_until?, view.latest.fault()?);
    let left = until.saturating_duration_since(Instant::now()).as_secs();
    view.active().filter(|_| !view.latest.is_minting()).map(|_| {
        WarningReason::LastGoodSecret.because(format!(
            "{}; the last good version stays in use for at most {left}s more",
            fault.message
        ))
    })
}
