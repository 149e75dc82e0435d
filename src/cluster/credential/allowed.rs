//! Decides whether a Secret's request for a minted credential is granted. The Secret's author
//! chooses the server, but the identity is the proxy's own, so the operator must allow the pair.

use std::path::Path;

use super::mint::{Eks, Mint, Plugin, Role};
use crate::cluster::kubeconfig::{Cloud, CredentialRequest, ExecConfig, Profile};
use crate::config::{Allowance, Credentials, Exec};
use crate::model::{ClusterId, SourceKind};
use crate::net::upstream::Endpoint;

const EXEC_VERSIONS: [&str; 2] =
    ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

/// The entries of `credentials.allow` that cover one cluster's source and namespace.
pub struct Allowed {
    entries: Vec<Allowance>,
    runs_own_plugins: bool,
}

/// Why a request is denied. No message quotes the Secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("it uses `auth-provider`, which Kubernetes has retired; use exec, or store a token")]
    AuthProvider,
    #[error(
        "it gets its credential from {0}, which no entry of credentials.allow gives this namespace"
    )]
    Namespace(&'static str),
    #[error(
        "it gets its credential from {0}, but no entry of credentials.allow that gives it to this namespace lists its server"
    )]
    Server(&'static str),
    #[error(
        "it gets its credential from {0}, which cannot be combined with proxy-url, tls-server-name or skipping TLS verification"
    )]
    Detour(&'static str),
    #[error(
        "it gets its credential from {0}, which goes through an agent only if its entry of credentials.allow sets throughAgents"
    )]
    Agent(&'static str),
    #[error("its exec has no apiVersion of client.authentication.k8s.io/v1 or v1beta1")]
    ExecVersion,
    #[error("its EKS cluster name or region is not valid")]
    EksName,
}

impl Allowed {
    pub fn new(settings: &Credentials, id: &ClusterId) -> Self {
        Self {
            entries: settings.allow.iter().filter(|entry| entry.covers(id)).cloned().collect(),
            runs_own_plugins: settings.runs_own_plugins && id.source() == SourceKind::File,
        }
    }

    pub fn has(&self, is_wanted: fn(&Allowance) -> bool) -> bool {
        self.entries.iter().any(is_wanted)
    }

    pub fn grant(
        &self,
        request: &CredentialRequest,
        profile: &Profile,
        endpoint: &Endpoint,
    ) -> Result<Mint, Denial> {
        let recognised;
        let (config, cloud) = match request {
            CredentialRequest::AuthProvider(_) => return Err(Denial::AuthProvider),
            CredentialRequest::Cloud(cloud) => (None, Some(cloud)),
            CredentialRequest::Exec(config) if self.runs_own_plugins => {
                return checked(Plugin::own(config, profile, false));
            }
            CredentialRequest::Exec(config) => {
                recognised = config.as_cloud();
                (Some(config), recognised.as_ref())
            }
        };
        let what = match cloud {
            Some(Cloud::Aws { .. }) => "an AWS identity",
            Some(Cloud::Azure { .. }) => "an Azure identity",
            Some(Cloud::Gcp) => "a Google Cloud identity",
            None => "`exec` with a command, arguments and environment",
        };
        let mut denial = Denial::Namespace(what);
        for entry in &self.entries {
            let mint = match (&entry.exec, config) {
                (Some(exec), Some(config)) if names(config, exec) => {
                    let server = endpoint.server.to_string();
                    Some(checked(Plugin::allowed(exec, config, profile, &server)))
                }
                _ => cloud.and_then(|cloud| native(cloud, entry, endpoint)),
            };
            let Some(mint) = mint else { continue };
            if endpoint.is_through_agent() && !entry.through_agents {
                denial = Denial::Agent(what);
                continue;
            }
            if entry.servers.iter().any(|server| endpoint.leads_only_to(server))
                && !profile.insecure
            {
                return mint;
            }
            let has_detour = profile.insecure || endpoint.has_detour();
            denial = if has_detour { Denial::Detour(what) } else { Denial::Server(what) };
        }
        Err(denial)
    }
}

/// Whether the Secret's exec section names the operator's plugin. It may leave out environment
/// variables, since the operator's version is what runs.
fn names(config: &ExecConfig, exec: &Exec) -> bool {
    let command = Path::new(&config.command);
    (command == exec.command || Some(command.as_os_str()) == exec.command.file_name())
        && config.args == exec.args
        && config.env.iter().all(|(name, value)| exec.env.get(name) == Some(value))
}

fn checked(plugin: Plugin) -> Result<Mint, Denial> {
    let is_known = EXEC_VERSIONS.contains(&plugin.api_version.as_str());
    if is_known { Ok(Mint::Exec(plugin)) } else { Err(Denial::ExecVersion) }
}

/// The mint for a cloud's token, if `entry` allows it. A request that names no identity gets the
/// entry's.
fn native(cloud: &Cloud, entry: &Allowance, endpoint: &Endpoint) -> Option<Result<Mint, Denial>> {
    match cloud {
        Cloud::Aws { cluster, region, role, external_id } => {
            let aws = entry.aws.as_ref().filter(|aws| role.is_none() || *role == aws.role_arn)?;
            if external_id.as_ref().zip(aws.external_id.as_ref()).is_some_and(|(a, b)| a != b) {
                return None;
            }
            let region = region.clone().or_else(|| eks_region(endpoint.server.authority.host()));
            let is_valid = is_cluster_name(cluster) && region.as_deref().is_none_or(is_region);
            let role =
                aws.role_arn.clone().map(|arn| Role { arn, external_id: aws.external_id.clone() });
            let eks = Eks { cluster: cluster.clone(), region, role };
            Some(if is_valid { Ok(Mint::Eks(eks)) } else { Err(Denial::EksName) })
        }
        Cloud::Azure { tenant, client } => {
            let azure = entry.azure.as_ref()?;
            let agrees = |requested: &Option<String>, given: &str| {
                requested.as_ref().is_none_or(|requested| requested.eq_ignore_ascii_case(given))
            };
            let is_same = agrees(tenant, &azure.tenant_id) && agrees(client, &azure.client_id);
            is_same.then(|| Ok(Mint::Aks(azure.clone())))
        }
        Cloud::Gcp => entry.gcp.as_ref().map(|_| Ok(Mint::Gke)),
    }
}

fn eks_region(host: &str) -> Option<String> {
    // The first also covers China, and the last two are for IPv6 clusters.
    let domains = [".eks.amazonaws.", ".api.aws", ".api.amazonwebservices.com.cn"];
    let host = host.to_ascii_lowercase();
    let (before, _) = domains.iter().find_map(|domain| host.rsplit_once(domain))?;
    before.rsplit('.').next().filter(|label| is_region(label)).map(Into::into)
}

fn is_cluster_name(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// Validates a region strictly, since it becomes part of the host that receives our identity.
/// `sts.s3-us-west-2` would be a bucket.
fn is_region(text: &str) -> bool {
    let is_letters = |word: &&str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase());
    match &Vec::from_iter(text.split('-'))[..] {
        [words @ .., number] if matches!(words.len(), 2 | 3) && text.len() <= 32 => {
            words[0].len() <= 4
                && words.iter().all(is_letters)
                && number.parse::<u8>().is_ok()
                && !number.starts_with('+')
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_eks_host_gives_its_region() {
        for (host, region) in [
            ("ABC.gr7.eu-west-1.eks.amazonaws.com", Some("eu-west-1")),
            ("abc.yl4.cn-north-1.eks.amazonaws.com.cn", Some("cn-north-1")),
            ("abc.eu-west-1.api.aws", Some("eu-west-1")),
            ("abc.cn-north-1.api.amazonwebservices.com.cn", Some("cn-north-1")),
            ("prod.api.aws.example", None),
        ] {
            assert_eq!(eks_region(host).as_deref(), region, "{host}");
        }
    }
}
