//! A resource, as a cluster's discovery describes it.

use serde_json::Value;

use crate::cli::Fallible;
use crate::cli::connection::Client;
use crate::model::is_label;
use crate::util::json::{each, text};

pub const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub group: String,
    version: String,
    pub plural: String,
    pub kind: String,
    pub is_namespaced: bool,
}

impl Resource {
    /// Resolves `typed` by one cluster's discovery.
    pub async fn find_in(client: &Client, cluster: &str, typed: &str) -> Fallible<Self> {
        for root in ["api", "apis"] {
            let discovery =
                client.get_as(&format!("/clusters/{cluster}/{root}"), AGGREGATED).await?;
            if let Some(found) = Self::in_discovery(&discovery, &typed.to_ascii_lowercase()) {
                return Ok(found);
            }
        }
        Err("the cluster has no such resource".into())
    }

    /// The resource as a grant names it, such as `deployments.apps`.
    pub fn name_in_roles(&self) -> String {
        format!("{}.{}", self.plural, self.group).trim_end_matches('.').into()
    }

    /// An object's name with its kind, such as `deployment.apps/web`.
    pub fn qualify(&self, name: &str) -> String {
        let kind = format!("{}.{}", self.kind.to_lowercase(), self.group);
        format!("{}/{name}", kind.trim_end_matches('.'))
    }

    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version).trim_start_matches('/').into()
    }

    pub fn path(&self, namespace: Option<&str>) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let scope =
            namespace.filter(|_| self.is_namespaced).map(|name| format!("/namespaces/{name}"));
        format!("/{root}/{}{}/{}", self.api_version(), scope.unwrap_or_default(), self.plural)
    }

    /// Whether the resource is part of Kubernetes. Groups such as gateway.networking.k8s.io are
    /// not, since they come from CRDs.
    pub(super) fn is_built_in(&self) -> bool {
        let name = self.group.trim_end_matches(".k8s.io");
        !name.contains('.') || self.group == "rbac.authorization.k8s.io"
    }

    /// `typed` is `NAME`, `NAME.GROUP` or `NAME.VERSION.GROUP`. As in kubectl, a full name comes
    /// before a short one, and then the server's order decides.
    pub(super) fn in_discovery(discovery: &Value, typed: &str) -> Option<Self> {
        let (name, qualifier) = typed.split_once('.').unwrap_or((typed, ""));
        let qualified = || {
            Self::all_in(discovery).filter(|(found, _)| {
                let full = format!("{}.{}", found.version, found.group);
                ["", &found.group, full.trim_end_matches('.')].contains(&qualifier)
            })
        };
        let by_name = qualified().find(|(found, entry)| {
            name == found.plural
                || name == text(&entry["singularResource"])
                || name.eq_ignore_ascii_case(&found.kind)
        });
        let by_short_name =
            || qualified().find(|(_, entry)| each(&entry["shortNames"]).any(|short| short == name));
        by_name.or_else(by_short_name).map(|(found, _)| found)
    }

    /// The members of a category. Each group's preferred version comes first.
    pub(super) fn in_category(discovery: &Value, name: &str) -> impl Iterator<Item = Self> {
        let is_member =
            move |entry: &Value| each(&entry["categories"]).any(|category| category == name);
        Self::all_in(discovery).filter(move |(_, entry)| is_member(entry)).map(|(found, _)| found)
    }

    /// Each resource of a discovery document, with its entry there.
    fn all_in(discovery: &Value) -> impl Iterator<Item = (Self, &Value)> {
        let versions = each(&discovery["items"])
            .flat_map(|group| each(&group["versions"]).map(move |version| (group, version)));
        let all = versions.flat_map(|(group, version)| {
            each(&version["resources"]).map(move |entry| {
                let resource = Self {
                    group: text(&group["metadata"]["name"]).into(),
                    version: text(&version["version"]).into(),
                    plural: text(&entry["resource"]).into(),
                    kind: text(&entry["responseKind"]["kind"]).into(),
                    is_namespaced: entry["scope"] == "Namespaced",
                };
                (resource, entry)
            })
        });
        all.filter(|(resource, _)| resource.has_valid_names())
    }

    /// The names go into a path that every other cluster is asked for.
    fn has_valid_names(&self) -> bool {
        let group = self.group.split('.').filter(|_| !self.group.is_empty());
        group.chain([&*self.version, &*self.plural]).all(is_label)
    }
}
