//! The rule that every selector must keep: it matches exactly one side at rest, and neither in between.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::findings::{HandoverFindings, set};
use super::inventory::Stored;
use super::moving::{ClusterMove, Side};
use crate::model::{Labels, names};
use crate::util::json::each;

/// One label selector in a manager's object.
pub struct Selecting<'a> {
    pub object: &'a Stored,
    /// A JSON pointer.
    pub path: String,
    /// The only namespace whose clusters it sees, or empty for all.
    pub namespace: &'a str,
    /// Whether an empty selector matches every cluster, or none.
    pub empty_matches: bool,
}

impl Selecting<'_> {
    /// `None` if Kubernetes would refuse it.
    fn parse(&self) -> Option<Selector> {
        let selector = Option::<LabelSelector>::deserialize(self.object.at(&self.path)).ok()?;
        let selector = selector.unwrap_or_default();
        let has_right_values = selector.match_expressions.iter().flatten().all(|it| {
            it.values.as_ref().is_some_and(|values| !values.is_empty())
                == matches!(&*it.operator, "In" | "NotIn")
        });
        Selector::try_from(selector).ok().filter(|_| has_right_values)
    }

    fn matches(&self, namespace: Option<&str>, labels: &Labels) -> bool {
        let sees = self.namespace.is_empty() || namespace.is_none_or(|its| its == self.namespace);
        sees && self
            .parse()
            .is_some_and(|it| (self.empty_matches || !it.selects_all()) && it.matches(labels))
    }

    pub fn selects(&self, side: &Side) -> bool {
        self.matches(Some(side.object.namespace()), &side.labels)
    }

    /// Whether it matches the original at `pending` and at `true`.
    pub fn keeps_original(&self, cluster: &ClusterMove) -> [bool; 2] {
        ["pending", "true"].map(|value| {
            let mut labels = cluster.original.labels.clone();
            labels.insert(names::HANDED_OVER.into(), value.into());
            self.matches(Some(cluster.original.object.namespace()), &labels)
        })
    }

    pub fn selects_bare_pointer(&self, cluster: &ClusterMove) -> bool {
        // Until there is a pointer its namespace is not known, so it may be this one.
        let namespace = cluster.pointer.as_ref().map(|pointer| pointer.object.namespace());
        cluster.bare_pointer.iter().any(|labels| self.matches(namespace, labels))
    }

    pub fn selects_either(&self, cluster: &ClusterMove) -> bool {
        self.selects(&cluster.original)
            || cluster.pointer.as_ref().is_some_and(|it| self.selects(it))
    }

    /// A command that makes it pass over the clusters which have this label.
    pub fn excluding(&self, label: &str) -> Option<String> {
        let requirement = json!({"key": label, "operator": "DoesNotExist"});
        set(self.object, &format!("{}/matchExpressions/-", self.path), &requirement)
    }

    pub fn check(&self, cluster: &ClusterMove, findings: &mut HandoverFindings) {
        let mut find = |cause: &str, remedy| {
            findings.add(
                &cluster.id,
                self.object,
                &format!("{cause} ({})", field_name(&self.path)),
                remedy,
            );
        };
        if self.parse().is_none() || self.object.at(&self.path).to_string().contains("{{") {
            return find("has a selector that cannot be evaluated here", None);
        }
        if self.selects_bare_pointer(cluster) {
            let cause = "matches a pointer that has no copied label, and so acts on the cluster twice; \
                         make it require one of the target's copyLabels";
            return find(cause, None);
        }
        if self.keeps_original(cluster).contains(&true) {
            find("would not let go of the original", self.excluding(names::HANDED_OVER));
        }
        let Some((source, destination)) = cluster.sides() else { return };
        let (role, namespace) = (destination.role, destination.object.namespace());
        match (self.selects(source), self.selects(destination)) {
            (true, false) if self.matches(None, &destination.labels) => {
                let cause = format!(
                    "would not see the {role}, which is in the namespace {namespace}; publish with \
                     intoNamespace: \"{{namespace}}\""
                );
                find(&cause, None);
            }
            (true, false) => {
                let labels = self.differing_labels(source, destination);
                find(
                    &format!(
                        "would not match the {role}, which differs in {labels}; see the target's copyLabels"
                    ),
                    None,
                );
            }
            (false, true) => {
                find(&format!("matches only the {role}, and so would deploy something new"), None)
            }
            _ => {}
        }
    }

    fn differing_labels(&self, one: &Side, other: &Side) -> String {
        let selector = self.object.at(&self.path);
        let plain =
            selector["matchLabels"].as_object().into_iter().flat_map(|labels| labels.keys());
        let in_expressions =
            each(&selector["matchExpressions"]).map(|it| &it["key"]).filter_map(Value::as_str);
        let keys = plain.map(String::as_str).chain(in_expressions);
        Vec::from_iter(keys.filter(|key| one.labels.get(*key) != other.labels.get(*key))).join(", ")
    }
}

/// A JSON pointer as people write a field.
pub fn field_name(path: &str) -> String {
    path.trim_start_matches('/').replace('/', ".")
}
