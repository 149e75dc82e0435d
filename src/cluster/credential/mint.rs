//! How a credential is obtained, where it is not simply read.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::cluster::kubeconfig::{ExecConfig, Profile};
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
    pub role: Option<Role>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Role {
    pub arn: String,
    pub external_id: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Plugin {
    pub exec: Exec,
    pub api_version: String,
    /// The value of `KUBERNETES_EXEC_INFO`.
    pub info: String,
    /// The plugin is from the user's own kubeconfig, so it gets the user's environment and standard
    /// error.
    pub is_own: bool,
    /// It gets standard input too, so that it can ask its user.
    pub is_interactive: bool,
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

impl Plugin {
    /// A plugin of the user's own kubeconfig, which gets all that client-go would give it.
    pub fn own(config: &ExecConfig, profile: &Profile, is_interactive: bool) -> Self {
        let exec = Exec {
            command: (&config.command).into(),
            args: config.args.clone(),
            env: config.env.clone(),
            pass_cluster_config: true,
        };
        let mut cluster = cluster_info(&exec, config, profile, &profile.server);
        cluster["tls-server-name"] = json!(profile.tls_server_name);
        cluster["proxy-url"] = json!(profile.proxy_url.as_ref().map(ExposeSecret::expose_secret));
        cluster["insecure-skip-tls-verify"] = profile.insecure.into();
        let info = exec_info(config, cluster, is_interactive);
        Self { exec, api_version: config.api_version.clone(), info, is_own: true, is_interactive }
    }

    /// The operator's plugin, for a Secret that names it.
    pub fn allowed(exec: &Exec, config: &ExecConfig, profile: &Profile, server: &str) -> Self {
        Self {
            exec: exec.clone(),
            api_version: config.api_version.clone(),
            info: exec_info(config, cluster_info(exec, config, profile, server), false),
            is_own: false,
            is_interactive: false,
        }
    }
}

impl Registration {
    pub const ACCOUNT_NAMESPACE: &str = "kube-system";
    pub const TOKEN_KEY: &str = "token";
}

fn cluster_info(exec: &Exec, config: &ExecConfig, profile: &Profile, server: &str) -> Value {
    let ca = profile.ca.as_ref().map(|ca| STANDARD.encode(ca));
    let mut cluster = json!({"server": server, "certificate-authority-data": ca});
    if let Some(extension) = config.cluster_config.as_ref().filter(|_| exec.pass_cluster_config) {
        cluster["config"] = extension.clone();
    }
    cluster
}

fn exec_info(config: &ExecConfig, cluster: Value, is_interactive: bool) -> String {
    let mut spec = json!({"interactive": is_interactive});
    if config.wants_cluster_info {
        spec["cluster"] = cluster;
    }
    json!({"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec}).to_string()
}
