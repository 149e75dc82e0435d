//! Settings about credentials that fleetgate obtains itself.

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::units::{Size, Timeout};
use crate::model::{ClusterId, ServerPattern, SourceKind};

/// Tokens of EKS, AKS and GKE, exec plugins, and the renewal of those and of registered tokens.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Credentials {
    /// Nothing is minted, and no plugin is run, unless an entry allows it. The first that does wins.
    pub allow: Vec<Allowance>,
    /// Deadline of one attempt, be it a plugin's run or a call for a token.
    #[default(Timeout::secs(20))]
    pub timeout: Timeout,
    /// A credential is renewed from half of its life on, and at the latest after this long.
    #[default(Timeout::secs(12 * 3600))]
    pub renew_within: Timeout,
    #[default(const { NonZeroU8::new(4).unwrap() })]
    pub max_concurrent_plugins: NonZeroU8,
    /// What a plugin prints, or a token service answers.
    #[default(Size::kib(256))]
    pub max_output_size: Size,
    /// For `serve --local`, where the kubeconfig's author is the one who runs the proxy.
    #[serde(skip)]
    pub runs_own_plugins: bool,
}

/// Which namespaces may use one identity for which servers. It has one of aws, azure, gcp and exec.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allowance {
    /// `*` is every namespace.
    pub namespaces: Vec<String>,
    /// The default is every source.
    #[serde(default)]
    pub sources: Vec<SourceKind>,
    /// Such as `https://*.eu-west-1.eks.amazonaws.com`. Whoever runs one of them gets the token.
    pub servers: Vec<ServerPattern>,
    /// Also for clusters behind an agent. Whoever can write such a cluster's Secret and object can
    /// then get the token, since `servers` does not say where an agent leads.
    #[serde(default, rename = "throughAgents")]
    pub through_agents: bool,
    #[serde(default, deserialize_with = "super::sources::listed")]
    pub aws: Option<Aws>,
    pub azure: Option<Azure>,
    #[serde(default, deserialize_with = "super::sources::listed")]
    pub gcp: Option<Gcp>,
    pub exec: Option<Exec>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Aws {
    /// A role to assume. The default is the pod's own identity.
    #[serde(rename = "roleARN")]
    pub role_arn: Option<String>,
    /// The external ID that the role requires. A kubeconfig that names another is refused.
    #[serde(rename = "externalID")]
    pub external_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Azure {
    #[serde(rename = "tenantID")]
    pub tenant_id: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
}

/// The pod's own identity.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gcp {}

/// A kubeconfig must name this very command and these very arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// A path, or a name to find on PATH. A kubeconfig may give the file's name alone.
    pub command: PathBuf,
    #[serde(default)]
    pub args: Vec<String>,
    /// All that the plugin gets, beside PATH and KUBERNETES_EXEC_INFO.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Give the plugin the Secret's `spec.cluster.config`, which whoever writes the Secret chooses.
    #[serde(default, rename = "passClusterConfig")]
    pub pass_cluster_config: bool,
}

impl Allowance {
    pub fn covers(&self, id: &ClusterId) -> bool {
        self.namespaces.iter().any(|listed| listed == "*" || listed == id.namespace())
            && (self.sources.is_empty() || self.sources.contains(&id.source()))
    }

    pub(super) fn validate(&self) -> Result<(), &'static str> {
        let kinds =
            [self.aws.is_some(), self.azure.is_some(), self.gcp.is_some(), self.exec.is_some()];
        let is_id = |id: &String| {
            !id.is_empty() && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b))
        };
        if kinds.into_iter().filter(|is_set| *is_set).count() != 1 {
            Err("needs exactly one of aws, azure, gcp and exec")
        } else if self.namespaces.is_empty() || self.servers.is_empty() {
            Err("needs at least one of namespaces and one of servers")
        } else if self.azure.as_ref().is_some_and(|a| !is_id(&a.tenant_id) || !is_id(&a.client_id))
        {
            Err("has a tenantID or clientID that is not valid")
        } else if self.aws.as_ref().is_some_and(|a| a.external_id.is_some() && a.role_arn.is_none())
        {
            Err("has an externalID and no roleARN")
        } else {
            Ok(())
        }
    }
}
