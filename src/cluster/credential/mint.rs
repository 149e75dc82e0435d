//! How a credential is obtained, where it is not simply read.

use std::time::Duration;

use crate::config::{Azure, Exec};
use crate::model::CredentialKind;

/// A way to obtain a credential. Clusters with equal mints share one credential and one renewal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Mint {
    Eks(Eks),
    Aks(Azure),
    Gke,
    Exec(Plugin),
    Registered(Registration),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Eks {
    pub cluster: String,
    /// The region, or `None` for the proxy's own.
    pub region: Option<String>,
    pub role: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Plugin {
    pub exec: Exec,
    pub api_version: &'static str,
    /// The value of `KUBERNETES_EXEC_INFO`.
    pub info: String,
    /// The plugin is from the user's own kubeconfig, so it gets the user's environment and standard
    /// error.
    pub is_own: bool,
}

/// One version of a Secret that `fleetgate register` made.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Registration {
    pub namespace: String,
    pub name: String,
    pub version: String,
    /// A ServiceAccount in [`Self::ACCOUNT_NAMESPACE`] of the managed cluster.
    pub account: String,
    pub lifetime: Duration,
}

impl Mint {
    pub fn kind(&self) -> CredentialKind {
        match self {
            Self::Eks(_) => CredentialKind::Eks,
            Self::Aks(_) => CredentialKind::Aks,
            Self::Gke => CredentialKind::Gke,
            Self::Exec(_) => CredentialKind::Exec,
            Self::Registered(_) => CredentialKind::Registered,
        }
    }
}

impl Registration {
    pub const ACCOUNT_NAMESPACE: &str = "kube-system";
    pub const TOKEN_KEY: &str = "token";
}
