//! What is said about a cluster, in health replies and by `fleetgate check`.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AgentStatus, Labels, LockStatus, ManagementStatus, Restrictions, SourceStatus, names};

/// A cluster's status. No field can hold credential material.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub id: String,
    pub labels: Labels,
    /// The `authorization.clusterSets` that it is in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sets: Vec<String>,
    /// `None` if they are not known, as when the Secret that holds them cannot be read.
    pub restrictions: Option<Arc<Restrictions>>,
    pub state: State,
    /// When this replica saw it enter that state.
    pub since: Option<Timestamp>,
    pub stage: Option<Stage>,
    pub message: String,
    /// The last fault that has ended.
    pub previous_fault: Option<PastFault>,
    pub warnings: Vec<Warning>,
    /// The locks in force on it. They do not change its state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub locks: Vec<Arc<LockStatus>>,
    /// The cluster's path at the proxy.
    pub url: Option<String>,
    /// Its host at the proxy, if host routing is on.
    pub host: Option<String>,
    pub server: Option<String>,
    /// `None` if the cluster is dialled directly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentStatus>,
    pub version: Option<String>,
    pub uid: Option<String>,
    pub credential: CredentialStatus,
    pub keys: Vec<KeyVerdict>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PastFault {
    pub state: State,
    pub stage: Option<Stage>,
    pub message: String,
    pub since: Timestamp,
    pub until: Timestamp,
}

#[derive(Default, Deserialize, Serialize)]
pub struct StatusList {
    pub items: Vec<Status>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub management: Option<ManagementStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Healthy,
    Unhealthy,
    Invalid,
    /// The Secret is usable, and the cluster has not been probed yet.
    #[default]
    Pending,
}

/// The step at which reaching a cluster fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Resolve,
    Credential,
    Dns,
    Connect,
    Tls,
    Authenticate,
    Ready,
    Identity,
    Apis,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Warning {
    pub reason: WarningReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum WarningReason {
    /// The key in use is not the one that the cluster's object asks for.
    FallbackKey,
    /// The Secret is unusable, and an earlier version is still in use.
    LastGoodSecret,
    CredentialExpiring,
    CredentialExpired,
    RenewalPaused,
    /// Sveltos renews nothing while the key that the SveltosCluster names is missing.
    RenewalStopped,
    /// The last attempt to renew the credential failed, and the old one is still in use.
    RenewalFailing,
    InsecureTls,
    /// The server's certificate is accepted, and kubectl would refuse it.
    FlawedCertificate,
    /// An annotation that would redirect the credential is not obeyed.
    AnnotationIgnored,
    ImpersonationRefused,
    /// The cluster's UID is the management cluster's.
    ManagementCluster,
    IdentityChanged,
    /// A UID is expected, and the credential may not read it.
    IdentityUnverified,
    BadRequiredApis,
    /// Changes to the cluster's object or Secret are not being seen.
    SourceDown,
    /// The credential could read `kube-system`, and no longer can.
    AccessLost,
    /// `check` read a Secret that no configured source would pick up.
    NotSelected,
    /// A reason that this client does not know, from a newer proxy.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CredentialStatus {
    /// `namespace/name`, or the path of a file source.
    pub secret: Option<String>,
    pub key: Option<String>,
    pub kind: Option<CredentialKind>,
    pub expires_at: Option<Timestamp>,
    pub rotated_at: Option<Timestamp>,
    /// Why the last attempt to mint or renew it failed, until one succeeds.
    pub renewal_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CredentialKind {
    Token,
    Certificate,
    Basic,
    TokenAndCertificate,
    BasicAndCertificate,
    Eks,
    Aks,
    Gke,
    Exec,
    Registered,
}

/// Why one key of a Secret is, or is not, the one in use.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct KeyVerdict {
    pub secret: String,
    pub key: String,
    pub chosen: bool,
    pub reason: String,
}

impl Status {
    /// Sorts faults first, and the healthy with no warning last.
    pub fn urgency(&self) -> u8 {
        match self.state {
            State::Invalid | State::Unhealthy => 0,
            _ if !self.warnings.is_empty() => 1,
            State::Pending => 2,
            State::Healthy => 3,
        }
    }

    pub fn is_handed_over(&self) -> bool {
        self.labels.get(names::HANDED_OVER).is_some_and(|value| value == "true")
    }

    /// Whether the cluster is on its way between its original and its pointer.
    pub fn is_hand_over_pending(&self) -> bool {
        self.labels.get(names::HANDED_OVER).is_some_and(|value| value == "pending")
    }

    /// Keeps only what the metrics also show, for a reader who has not authenticated.
    pub fn without_details(self) -> Self {
        let reason_only = |warning: Warning| warning.reason.because("");
        let without_reason = |lock: &Arc<LockStatus>| {
            Arc::new(LockStatus { reason: String::new(), ..(**lock).clone() })
        };
        Self {
            locks: self.locks.iter().map(without_reason).collect(),
            id: self.id,
            state: self.state,
            since: self.since,
            stage: self.stage,
            agent: self.agent,
            previous_fault: self
                .previous_fault
                .map(|fault| PastFault { message: String::new(), ..fault }),
            warnings: self.warnings.into_iter().map(reason_only).collect(),
            credential: CredentialStatus {
                expires_at: self.credential.expires_at,
                ..CredentialStatus::default()
            },
            ..Self::default()
        }
    }
}

impl StatusList {
    /// Keeps only what the metrics also show, for a reader who has not authenticated.
    pub fn without_details(mut self) -> Self {
        self.items = self.items.into_iter().map(Status::without_details).collect();
        self.sources.iter_mut().for_each(|source| source.message.clear());
        self.management.iter_mut().for_each(|management| management.message.clear());
        self
    }

    /// A sentence for the management cluster and for each source, if it is not up.
    pub fn own_faults(&self) -> Vec<String> {
        let line = |what: &str, since: Timestamp, cause: &str| match cause {
            "" => format!("{what} since {since:.0}"),
            cause => format!("{what} since {since:.0}: {cause}"),
        };
        let management = self.management.iter().filter(|management| !management.up);
        let management = management.map(|status| {
            line("the management cluster has not answered", status.since, &status.message)
        });
        let sources = self.sources.iter().filter(|source| !source.up).map(|source| {
            let what = format!("{} has not been up to date", source.name());
            line(&what, source.since, &source.message)
        });
        management.chain(sources).collect()
    }
}

impl WarningReason {
    pub fn because(self, message: impl Into<String>) -> Warning {
        Warning { reason: self, message: message.into() }
    }
}

/// Displays a unit variant as it is spelled in JSON, so that there is one spelling.
macro_rules! display_as_serialized {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_serialized!(State, Stage, WarningReason, CredentialKind);
