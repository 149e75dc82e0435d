//! The configuration of `fleetgate publish`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use strum::IntoEnumIterator;

use super::InvalidSetting;
use super::load::ConfigFile;
use super::units::{Grace, Span};
use super::{ApiVersion, LogSettings, ManagementSettings, default_admin_listen, section};
use crate::model::{ClusterId, Selector, SourceKind, is_label_key, is_namespace, names};

const ALL: &str = "*";
const OWN_NAMESPACE: &str = "{namespace}";
const MAX_TARGETS: usize = 100;
/// The Lease holds the time of each change in the last hour, and must stay small.
const MAX_PER_HOUR: usize = 10_000;

/// The configuration of `fleetgate publish`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PublishConfig {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: PublishKind,
    #[serde(default, deserialize_with = "section")]
    pub management: ManagementSettings,
    /// Address of the listener for health and metrics, which has no authentication.
    #[serde(default = "default_admin_listen")]
    pub admin_listen: SocketAddr,
    pub proxy: ProxySettings,
    #[serde(deserialize_with = "section")]
    pub targets: Vec<PublishTarget>,
    #[serde(default, deserialize_with = "section")]
    pub prune: Prune,
    #[serde(default, deserialize_with = "section")]
    pub lease: LeaseSettings,
    #[serde(default, deserialize_with = "section")]
    pub log: LogSettings,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
enum PublishKind {
    PublishConfig,
}

/// The proxy, as both the publisher and the readers of its pointers reach it.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ProxySettings {
    pub server: String,
    /// The CA bundle, which each pointer gets a copy of. The default is the system's roots.
    pub ca_file: Option<PathBuf>,
    /// The publisher's own token. The default is the pod's.
    #[serde(default = "default_token_file")]
    pub token_file: PathBuf,
}

/// One controller, and the clusters that it gets.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PublishTarget {
    /// The value of the label `fleetgate.dev/target` on its pointers.
    pub name: String,
    pub form: Form,
    /// The namespace of the pointers, in which `{namespace}` stands for the cluster's own.
    into_namespace: String,
    /// The sources whose clusters it trusts. `*` is all.
    sources: Vec<String>,
    /// The namespaces whose clusters it trusts. `*` is all.
    namespaces: Vec<String>,
    #[serde(default)]
    pub label_selector: Selector,
    /// The keys of the labels that a pointer takes from its cluster. No other is copied.
    #[serde(default, deserialize_with = "section")]
    pub copy_labels: Vec<String>,
    /// Where the reader finds its token. The default is its pod's.
    pub token_file: Option<String>,
    /// For `flux`: the ServiceAccount beside the pointer whose token is sent, in place of Flux's own.
    pub service_account: Option<String>,
    /// The manager does not act on the clusters' own objects, so labels need no hand-over.
    #[serde(default)]
    pub originals_ignored: bool,
}

/// Where a target's pointers go. The Lease remembers these, since a pointer outlives its target.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub target: String,
    pub form: Form,
    into_namespace: String,
}

/// The kind of controller that reads a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    Argocd,
    Sveltos,
    Flux,
    Secret,
    MulticlusterRuntime,
    Clusterprofile,
}

#[derive(Clone, Copy, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Prune {
    /// How long a cluster must be known to be gone or unselected before its pointer is deleted.
    #[default(Grace::secs(600))]
    pub after: Grace,
    /// How many pointers may be deleted, or lose labels through a change of this file, in any hour.
    #[default(5)]
    pub max_per_hour: usize,
}

/// The Lease by which one replica is chosen. It also remembers what `prune.maxPerHour` has counted.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LeaseSettings {
    /// The default is `fleetgate-publish-` and the first target's name.
    pub name: Option<String>,
    /// The default is the pod's namespace, or that of the kubeconfig's context.
    pub namespace: Option<String>,
    /// How long the others wait for a replica that has stopped renewing it.
    #[default(Span::secs(15))]
    pub duration: Span<1000>,
}

impl ConfigFile for PublishConfig {
    const KIND: &str = "PublishConfig";

    fn validate(&self) -> Result<(), InvalidSetting> {
        self.management.validate()?;
        self.proxy.address()?;
        if !(1..=MAX_TARGETS).contains(&self.targets.len()) {
            return Err(format!("targets must list between 1 and {MAX_TARGETS} targets").into());
        }
        let mut seen = BTreeSet::new();
        for target @ PublishTarget { name, .. } in &self.targets {
            target.validate().map_err(|why| format!("target {name:?}: {why}"))?;
            if !seen.insert(name) {
                return Err(format!("targets lists {name:?} twice").into());
            }
        }
        if self.prune.max_per_hour > MAX_PER_HOUR {
            return Err(format!("prune.maxPerHour is over {MAX_PER_HOUR}").into());
        }
        let namespace = self.lease.namespace.as_deref().unwrap_or("default");
        let lease = ClusterId::new(SourceKind::Secret, namespace, &self.lease_name());
        lease.map(drop).map_err(|error| format!("lease: {error}").into())
    }

    fn anchor_paths(&mut self, folder: &Path) {
        let optional = [self.management.kubeconfig.as_mut(), self.proxy.ca_file.as_mut()];
        for path in optional.into_iter().flatten().chain([&mut self.proxy.token_file]) {
            *path = folder.join(&path);
        }
    }
}

impl PublishConfig {
    pub fn lease_name(&self) -> String {
        let first = self.targets.first().map_or("", |target| &target.name);
        self.lease.name.clone().unwrap_or_else(|| format!("fleetgate-publish-{first}"))
    }
}

impl ProxySettings {
    pub fn address(&self) -> Result<Uri, InvalidSetting> {
        let is_bare = |uri: &Uri| {
            uri.scheme_str() == Some("https")
                && uri.path_and_query().is_none_or(|rest| rest == "/")
                && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        let address = self.server.trim().parse().ok().filter(is_bare);
        address.ok_or(
            "proxy.server must be like https://fleetgate.fleetgate.svc:8443, with no path".into(),
        )
    }
}

impl Placement {
    pub fn pointer_namespace(&self, namespace: &str) -> String {
        self.into_namespace.replace(OWN_NAMESPACE, namespace)
    }
}

impl PublishTarget {
    pub fn sources(&self) -> impl Iterator<Item = SourceKind> {
        SourceKind::iter().filter(|source| lists(&self.sources, source.as_str()))
    }

    /// The namespaces whose clusters it trusts. `None` stands for all.
    pub fn namespaces(&self) -> BTreeSet<Option<&str>> {
        match lists(&self.namespaces, ALL) {
            true => [None].into(),
            false => self.namespaces.iter().map(|namespace| Some(&**namespace)).collect(),
        }
    }

    pub fn trusts(&self, id: &ClusterId) -> bool {
        lists(&self.sources, id.source().as_str()) && lists(&self.namespaces, id.namespace())
    }

    /// Where the pointers at the clusters of `namespace` go.
    pub fn pointer_namespace(&self, namespace: &str) -> String {
        self.placement().pointer_namespace(namespace)
    }

    pub fn placement(&self) -> Placement {
        let into_namespace = self.into_namespace.clone();
        Placement { target: self.name.clone(), form: self.form, into_namespace }
    }

    /// Every namespace that its pointers can be in. `None` stands for all.
    pub fn pointer_namespaces(&self) -> BTreeSet<Option<String>> {
        if !self.into_namespace.contains(OWN_NAMESPACE) {
            return [Some(self.into_namespace.clone())].into();
        }
        let of = |namespace: Option<&str>| namespace.map(|its| self.pointer_namespace(its));
        self.namespaces().into_iter().map(of).collect()
    }

    fn validate(&self) -> Result<(), InvalidSetting> {
        const NAME: &str = "at most 63 lower-case letters, digits and dashes";
        if !is_namespace(&self.name) {
            return Err(format!("its name must be {NAME}").into());
        }
        if !is_namespace(&self.pointer_namespace("a")) {
            return Err(format!("intoNamespace must be \"{OWN_NAMESPACE}\", or {NAME}").into());
        }
        if self.sources.is_empty() || self.namespaces.is_empty() {
            return Err("sources and namespaces must each name what it trusts; \"*\" is all".into());
        }
        for source in self.sources.iter().filter(|source| *source != ALL) {
            SourceKind::parse(source).map_err(|error| format!("{source:?}: {error}"))?;
        }
        if let Some(bad) = self.namespaces.iter().find(|name| *name != ALL && !is_namespace(name)) {
            return Err(format!("namespace {bad:?} must be \"*\", or {NAME}").into());
        }
        if let Some(bad) = self.copy_labels.iter().find(|key| !is_label_key(key)) {
            return Err(
                format!("copyLabels takes keys of labels, such as env, and not {bad:?}").into()
            );
        }
        if let Some(own) = self.copy_labels.iter().find(|key| key.starts_with("fleetgate.dev/")) {
            return Err(format!("copyLabels cannot list {own}, which is fleetgate's own").into());
        }
        if self.service_account.is_some() && self.form != Form::Flux {
            return Err("serviceAccount is only for the form flux".into());
        }
        Ok(())
    }
}

impl Form {
    /// Whether its manager deploys to the clusters whose labels match, and uninstalls from the rest.
    pub fn is_selected_by_label(self) -> bool {
        matches!(self, Self::Argocd | Self::Sveltos)
    }

    /// Whether its manager also acts on the own objects of that source's clusters.
    pub fn sees_originals_of(self, source: SourceKind) -> bool {
        matches!(
            (self, source),
            (Self::Sveltos, SourceKind::Capi | SourceKind::Sveltos)
                | (Self::Argocd, SourceKind::Argocd)
        )
    }
}

fn lists(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == ALL || entry == name)
}

fn default_token_file() -> PathBuf {
    names::POD_TOKEN_FILE.into()
}
