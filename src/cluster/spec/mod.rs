//! What a source has worked out about one cluster.

mod report;
mod update;

use std::fmt::Display;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;

pub use update::{ScopeState, Update};

use crate::cluster::credential::{Credential, Mint};
use crate::config::IdentityModes;
use crate::model::{
    AgentTokens, ClusterId, CredentialKind, Expectations, KeyVerdict, Labels, Restrictions, Stage,
    State, Warning,
};
use crate::net::management::Origin;
use crate::net::reverse::TunnelRoute;
use crate::net::upstream::Endpoint;

#[derive(Clone)]
pub struct ClusterSpec {
    pub id: ClusterId,
    pub meta: ClusterMeta,
    pub host: Option<String>,
    /// The way to a cluster behind an agent, unless `agents` is off.
    pub route: Option<Arc<TunnelRoute>>,
    /// The `authorization.clusterSets` that its labels put it in.
    pub sets: Vec<Arc<str>>,
    pub modes: IdentityModes,
    /// It is not to be served if it turns out to be the management cluster.
    pub refuses_management: bool,
    pub resolution: Resolution,
    /// The kind of the first credential that is minted or renewed, and why its last renewal failed.
    pub renewal: Option<(CredentialKind, Option<String>)>,
    pub notes: Vec<Warning>,
    /// The object and the Secrets that it was made from. A file has none.
    pub origins: Vec<Origin>,
}

/// What a cluster's object says of it, apart from where its Secret is.
#[derive(Clone, Default)]
pub struct ClusterMeta {
    pub labels: Labels,
    pub expectations: Expectations,
    /// `None` if the cluster is dialled directly.
    pub agent: Option<AgentTokens>,
    /// `None` if they are not known.
    pub restrictions: Option<Arc<Restrictions>>,
    /// The object to write Events on, or `None` for a file.
    pub object: Option<ObjectReference>,
}

/// The outcome of reading a cluster's Secrets.
#[derive(Clone)]
pub struct Resolution {
    /// The Secret or file that was read first.
    pub secret: Option<String>,
    /// The usable credentials, best first. The list is never empty.
    pub candidates: Result<Vec<Candidate>, Fault>,
    /// The Secrets that exist and cannot be used. Only their last good version may stand in.
    pub unusable: Vec<String>,
    pub passed_over: Vec<KeyVerdict>,
    /// The key that should be in use. Any other draws a warning.
    pub wanted_key: Option<String>,
    /// The owner has stopped renewing the credential.
    pub renewal_paused: bool,
    /// Sveltos should renew the credential, and cannot, since the Secret lacks `wanted_key`.
    pub renewal_lacks_key: bool,
    pub notes: Vec<Warning>,
}

/// One way to reach a cluster. Endpoint and credential come from one version of one Secret and
/// are never parted, so a token cannot reach another version's server.
#[derive(Clone)]
pub struct Candidate {
    pub secret: String,
    pub key: Option<String>,
    /// The reason that a status gives for this key when it is the one in use.
    pub why: &'static str,
    pub endpoint: Arc<Endpoint>,
    pub credential: Credential,
    /// How to fill `credential`, or to renew it.
    pub mint: Option<Arc<Mint>>,
    pub insecure: bool,
}

/// Why a cluster has no candidate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub stage: Stage,
    pub message: String,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Unusable,
    /// The Secret was deleted or is no longer referred to, so its last good version must not be
    /// used.
    Withdrawn,
    /// The management cluster keeps failing to give the Secret, so nothing is known of it.
    Unread,
    /// The Secret is usable, and its first credential is being minted.
    Minting,
    /// The Secret is usable, and minting its first credential has failed so far.
    Unminted,
}

impl ClusterSpec {
    pub fn candidates(&self) -> &[Candidate] {
        self.resolution.candidates.as_deref().unwrap_or_default()
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.resolution.candidates.as_ref().err()
    }

    /// Whether requests wait until a probe has read the cluster's UID.
    pub fn needs_uid_check(&self) -> bool {
        self.refuses_management || self.meta.expectations.uid.is_some()
    }

    pub fn is_minting(&self) -> bool {
        self.fault().is_some_and(|fault| fault.kind == FaultKind::Minting)
    }
}

impl Resolution {
    pub fn new(secret: Option<&str>, candidates: Result<Vec<Candidate>, Fault>) -> Self {
        let is_unusable = candidates.as_ref().is_err_and(|fault| fault.kind == FaultKind::Unusable);
        Self {
            secret: secret.map(Into::into),
            unusable: secret.filter(|_| is_unusable).into_iter().map(Into::into).collect(),
            candidates,
            passed_over: Vec::new(),
            wanted_key: None,
            renewal_paused: false,
            renewal_lacks_key: false,
            notes: Vec::new(),
        }
    }
}

impl Candidate {
    /// The Secret and key that it was read from, for a message.
    pub fn place(&self) -> String {
        match &self.key {
            Some(key) => format!("key \"{key}\" of Secret {}", self.secret),
            None => self.secret.clone(),
        }
    }

    /// The mint that must run before the candidate can be used. A registered Secret has a token
    /// already.
    pub fn awaited_mint(&self) -> Option<&Mint> {
        self.mint.as_deref().filter(|mint| !matches!(mint, Mint::Registered(_)))
    }

    /// Whether both have the same endpoint and credential, so that a cluster could not tell them
    /// apart.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint
            && self.credential == other.credential
            && self.awaited_mint() == other.awaited_mint()
    }
}

impl Fault {
    pub fn unusable(message: impl Display) -> Self {
        Self { stage: Stage::Resolve, message: message.to_string(), kind: FaultKind::Unusable }
    }

    pub fn withdrawn(message: impl Display) -> Self {
        Self { kind: FaultKind::Withdrawn, ..Self::unusable(message) }
    }

    pub fn credential(message: impl Display) -> Self {
        Self { stage: Stage::Credential, ..Self::unusable(message) }
    }

    /// The state, stage and message of a cluster that has this fault.
    pub fn verdict(&self) -> (State, Option<Stage>, String) {
        let (state, stage) = match self.kind {
            FaultKind::Unusable | FaultKind::Withdrawn | FaultKind::Unread => {
                (State::Invalid, Some(self.stage))
            }
            FaultKind::Minting => (State::Pending, None),
            FaultKind::Unminted => (State::Unhealthy, Some(self.stage)),
        };
        (state, stage, self.message.clone())
    }

    /// Puts the fault's place before its message.
    pub fn within(mut self, place: &str) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}
