//! From what the user typed to a resource, by the clusters' own discovery.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::lines::{Line, Lines};
use crate::cli::Fallible;
use crate::cli::connection::Client;
use crate::model::is_label;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

const QUORUM: usize = 3;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub group: String,
    version: String,
    plural: String,
    pub kind: String,
    pub is_namespaced: bool,
}

impl Resource {
    /// Resolves `typed` by the clusters' discovery. A few clusters suffice for a built-in resource,
    /// which is the same everywhere. For any other, all are asked, and the version that most prefer
    /// is taken.
    pub async fn find(client: &Client, typed: &str, parameters: &str) -> Fallible<Self> {
        let typed = typed.to_ascii_lowercase();
        let mut votes = BTreeMap::<Self, usize>::new();
        let mut first_error = None;
        let mut misses = 0;
        for root in ["/api", "/apis"] {
            let mut lines = Lines::ask(client, &format!("{root}?{parameters}"), AGGREGATED).await?;
            while root == "/apis" || misses < QUORUM {
                match lines.next().await? {
                    Line::Page { result, .. } => {
                        let Some(found) = Self::in_discovery(&result, &typed) else {
                            misses += 1;
                            continue;
                        };
                        let count = votes.entry(found.clone()).or_default();
                        *count += 1;
                        if *count == QUORUM && found.is_built_in() {
                            return Ok(found);
                        }
                    }
                    Line::Failure { cluster, error } => {
                        first_error.get_or_insert(format!("{cluster}: {}", error.message));
                    }
                    Line::End { .. } => break,
                }
            }
            // As in kubectl, the core group comes first.
            if !votes.is_empty() && misses == 0 {
                break;
            }
        }
        if votes.keys().any(|found| found.plural == typed) {
            votes.retain(|found, _| found.plural == typed);
        }
        let names = BTreeSet::from_iter(
            votes.keys().map(|found| format!("{}.{}", found.plural, found.group)),
        );
        if names.len() > 1 {
            let names = Vec::from_iter(names).join(", ");
            return Err(format!("clusters differ on what {typed} is; choose from {names}").into());
        }
        let most = votes.into_iter().max_by_key(|(_, votes)| *votes).map(|(found, _)| found);
        most.ok_or_else(|| match first_error {
            Some(error) => {
                format!("no cluster that answered has a resource {typed}; not all did ({error})")
                    .into()
            }
            None if misses > 0 => format!("no cluster has a resource {typed}").into(),
            None => "no cluster that you may use matches".into(),
        })
    }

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
    fn is_built_in(&self) -> bool {
        let name = self.group.trim_end_matches(".k8s.io");
        !name.contains('.') || self.group == "rbac.authorization.k8s.io"
    }

    /// `typed` is `NAME`, `NAME.GROUP` or `NAME.VERSION.GROUP`. As in kubectl, a full name comes
    /// before a short one, and then the server's order decides.
    fn in_discovery(discovery: &Value, typed: &str) -> Option<Self> {
        let (name, qualifier) = typed.split_once('.').unwrap_or((typed, ""));
        let mut by_short_name = None;
        for group in each(&discovery["items"]) {
            for version in each(&group["versions"]) {
                let group = text(&group["metadata"]["name"]);
                let number = text(&version["version"]);
                let full = format!("{number}.{group}");
                if !["", group, full.trim_end_matches('.')].contains(&qualifier) {
                    continue;
                }
                for entry in each(&version["resources"]) {
                    let plural = text(&entry["resource"]);
                    let kind = text(&entry["responseKind"]["kind"]);
                    let found = || Self {
                        group: group.into(),
                        version: number.into(),
                        plural: plural.into(),
                        kind: kind.into(),
                        is_namespaced: entry["scope"] == "Namespaced",
                    };
                    // Validate the names, since they go into a path that every other cluster is
                    // asked for.
                    let mut parts =
                        group.split('.').filter(|_| !group.is_empty()).chain([number, plural]);
                    if !parts.all(is_label) {
                        continue;
                    }
                    if name == plural
                        || name == text(&entry["singularResource"])
                        || name.eq_ignore_ascii_case(kind)
                    {
                        return Some(found());
                    }
                    if each(&entry["shortNames"]).any(|short| short == name) {
                        by_short_name.get_or_insert_with(found);
                    }
                }
            }
        }
        by_short_name
    }
}

pub fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
