//! A cluster's status, as a pure function of what its Secret says and what the probes found.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::generations::GenerationSet;
use super::health_state::{Findings, ProbeOutcome};
use super::identity::UidCheck;
use crate::cluster::spec::ScopeState;
use crate::model::{AgentStatus, Api, Refusal, Stage, State, Status, Warning, WarningReason};

const IDENTITY_WARNING_LASTS: Duration = Duration::from_hours(24);

/// All that a status is made from.
pub struct StatusInputs<'a> {
    pub view: Arc<GenerationSet>,
    pub(super) findings: Findings,
    pub verdict: StateAndCause,
    /// The cluster's source, if that is not up.
    pub down_scope: Option<ScopeState>,
    pub management_uid: Option<&'a String>,
    pub rotated_at: Option<Timestamp>,
    pub agent: Option<AgentStatus>,
    pub now: Timestamp,
    /// The same moment on the monotonic clock.
    pub instant: Instant,
}

/// A cluster's state, the stage at which it fails, and the message.
type StateAndCause = (State, Option<Stage>, String);

pub fn of(snapshot: StatusInputs<'_>) -> Status {
    let view = &snapshot.view;
    let mut status = view.serving.status(view.active().unwrap_or(0), snapshot.now);
    if !status.warnings.iter().any(|warning| warning.reason == WarningReason::SourceDown) {
        status.warnings.extend(snapshot.source_warning());
    }
    let warnings = [
        snapshot.lost_access_warning(),
        snapshot.last_good_warning(),
        snapshot.management_cluster_warning(),
        snapshot.changed_uid_warning(),
        snapshot.unverified_uid_warning(),
        snapshot.impersonation_warning(),
        snapshot.certificate_warning(),
    ];
    status.warnings.extend(warnings.into_iter().flatten());
    if let Some((_, Some(error))) = &view.latest.renewal {
        status.credential.renewal_error = Some(error.clone());
    }
    view.latest.describe_object(&mut status);
    status.agent = snapshot.agent;
    status.credential.rotated_at = snapshot.rotated_at;
    (status.state, status.stage, status.message) = snapshot.verdict;
    status.since = Some(snapshot.findings.history.since);
    status.previous_fault = snapshot.findings.history.previous_fault.map(|fault| *fault);
    status.version = snapshot.findings.version;
    // The last UID may be another cluster's, until an endpoint that is now in use has been asked.
    let is_checked = view.generations.iter().any(|generation| generation.has_uid_check());
    status.uid = snapshot.findings.uid.filter(|_| is_checked);
    status
}

impl StatusInputs<'_> {
    fn source_warning(&self) -> Option<Warning> {
        let scope = self.down_scope.as_ref().filter(|scope| scope.has_failed)?;
        Some(WarningReason::SourceDown.because(format!(
            "a rotation or a deletion would not be seen, since {} is down: {}",
            scope.status.name(),
            scope.status.cause_for_tenants()
        )))
    }

    fn lost_access_warning(&self) -> Option<Warning> {
        if !self.findings.has_lost_access {
            return None;
        }
        Some(WarningReason::AccessLost.because(
            "the credential could get the namespace kube-system, and now gets 403; check its RBAC \
             in the managed cluster",
        ))
    }

    fn last_good_warning(&self) -> Option<Warning> {
        let until = self.view.last_good_until?;
        let fault = self.view.latest.fault()?;
        if self.view.active().is_none() || self.view.latest.is_minting() {
            return None;
        }
        let left = until.saturating_duration_since(self.instant).as_secs();
        Some(WarningReason::LastGoodSecret.because(format!(
            "{}; the last good version stays in use for at most {left}s more",
            fault.message
        )))
    }

    fn management_cluster_warning(&self) -> Option<Warning> {
        if self.view.latest.refuses_management || self.unexpected_uid()? != self.management_uid? {
            return None;
        }
        Some(WarningReason::ManagementCluster.because(
            "this is the management cluster itself; if that is meant, set \
             fleetgate.dev/expected-uid to its UID, and if not, remove serveManagementCluster: true",
        ))
    }

    fn changed_uid_warning(&self) -> Option<Warning> {
        let (former, changed_at) = self.findings.former_uid.as_ref()?;
        if self.unexpected_uid().is_none() || self.instant >= *changed_at + IDENTITY_WARNING_LASTS {
            return None;
        }
        Some(WarningReason::IdentityChanged.because(format!(
            "this id used to lead to the cluster with UID {former}; if the change is meant, set \
             fleetgate.dev/expected-uid to the new UID"
        )))
    }

    fn unverified_uid_warning(&self) -> Option<Warning> {
        let is_expected = self.view.latest.meta.expectations.uid.is_some();
        let active = &self.view.generations[self.view.active()?];
        if !is_expected || **active.uid_check.load() != UidCheck::Unreadable {
            return None;
        }
        Some(WarningReason::IdentityUnverified.because(
            "fleetgate.dev/expected-uid is not enforced; let the credential get the namespace \
             kube-system",
        ))
    }

    fn impersonation_warning(&self) -> Option<Warning> {
        let refusal = self.findings.impersonation_refusal.as_ref()?;
        Some(WarningReason::ImpersonationRefused.because(format!(
            "in the managed cluster, the stored credential needs a ClusterRole with the rule \
             {{apiGroups: [\"\"], resources: [users, groups], verbs: [impersonate]}}; the cluster \
             said: {refusal}"
        )))
    }

    fn certificate_warning(&self) -> Option<Warning> {
        let flaw = self.view.generations[self.view.active()?].pool.endpoint().certificate_flaw()?;
        Some(WarningReason::FlawedCertificate.because(format!(
            "kubectl would refuse the server's certificate, because {flaw}; reissue that certificate"
        )))
    }

    /// The cluster's UID, unless it matches `fleetgate.dev/expected-uid` and so needs no warning.
    fn unexpected_uid(&self) -> Option<&String> {
        let expected = self.view.latest.meta.expectations.uid.as_ref();
        self.findings.uid.as_ref().filter(|uid| Some(*uid) != expected)
    }
}

/// `served` is an error if the cluster's source has been down for too long.
pub(super) fn verdict(
    view: &GenerationSet,
    findings: &Findings,
    served: Result<(), Refusal>,
) -> StateAndCause {
    if let Err(unwatched) = served {
        return (State::Unhealthy, Some(Stage::Resolve), unwatched.message);
    }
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
        (_, ProbeOutcome::Failed(Stage::Connect, why)) if view.latest.route.is_some() => {
            (Stage::Connect, format!("{why}; see the log of the cluster's agent"))
        }
        (_, ProbeOutcome::Failed(stage, why)) => (*stage, format!("{why}{}", remedy(*stage))),
        (_, ProbeOutcome::NotProbed) => return (State::Pending, None, "not probed yet".into()),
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
