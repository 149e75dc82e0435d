//! The RBAC rules that can give a caller one right in one cluster, and the review that asks about
//! each.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use quick_cache::Equivalent;
use serde_json::json;

use super::caller::Caller;
use super::request::Right;
use crate::config::FileSource;
use crate::model::{ClusterId, Failure, Refusal, SourceKind, Verb};
use crate::util::digest::Digest;
use crate::util::text::excerpt;

/// The rules of which any one gives a caller a right in a cluster.
pub struct GrantRules<'a> {
    pub caller: &'a Caller,
    pub right: &'a Right<'a>,
    pub cluster: &'a ClusterId,
    /// The cluster's name in `resourceNames`.
    pub name: &'a str,
    pub sets: &'a [Arc<str>],
    /// `authorization.broadReviews`.
    pub broad: bool,
    /// Whether rules that name the cluster itself count.
    pub by_name: bool,
}

/// One SubjectAccessReview.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ReviewKey<'a> {
    caller: Digest,
    source: SourceKind,
    verb: Verb,
    resource: Cow<'a, str>,
    /// The namespace of the RoleBinding. It is empty for a ClusterRoleBinding.
    binding: Cow<'a, str>,
    clusters: CoveredClusters<'a>,
    /// The one namespace of the managed cluster that the rule is for.
    namespace: Option<Cow<'a, str>>,
}

/// An owned key. It is a distinct type, so that a borrowed key can look it up without allocating.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OwnedReviewKey(pub ReviewKey<'static>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum CoveredClusters<'a> {
    All,
    Set(Cow<'a, Arc<str>>),
    Named(Cow<'a, str>),
}

impl<'a> GrantRules<'a> {
    /// Offers each rule's review, from broad to narrow, and returns the first that `accept` takes.
    ///
    /// A rule that is shared by many clusters comes before any that is not. A caller with a role for
    /// the fleet or for a set so costs a few reviews in all, and not a few for each cluster.
    pub fn find(&self, mut accept: impl FnMut(&ReviewKey<'a>) -> bool) -> Option<ReviewKey<'a>> {
        let Self { right, cluster, .. } = *self;
        let mut key = ReviewKey {
            caller: self.caller.digest,
            source: cluster.source(),
            verb: right.verb,
            resource: "*".into(),
            binding: "".into(),
            clusters: CoveredClusters::All,
            namespace: None,
        };
        if self.broad && right.verb != Verb::Use && accept(&key) {
            return Some(key);
        }
        let own = binding_namespace(cluster);
        let cluster_wide = (self.broad && !own.is_empty()).then_some("");
        for binding in cluster_wide.into_iter().chain([own]) {
            key.binding = binding.into();
            let sets = self.sets.iter().map(|set| CoveredClusters::Set(Cow::Borrowed(set)));
            let named =
                (self.by_name && binding == own).then(|| CoveredClusters::Named(self.name.into()));
            for clusters in [CoveredClusters::All].into_iter().chain(sets).chain(named) {
                key.clusters = clusters;
                if self.find_for_clusters(&mut key, &mut accept) {
                    return Some(key);
                }
            }
        }
        None
    }

    /// Like [`Self::find`], but first tries only the rule at position `usual`. Also returns the position
    /// of the rule that was taken.
    pub fn find_from(
        &self,
        usual: usize,
        accept: impl Fn(&ReviewKey<'a>) -> bool,
    ) -> Option<(ReviewKey<'a>, usize)> {
        [Some(usual), None].into_iter().find_map(|only| {
            let mut position = 0;
            let found = self.find(|key| {
                position += 1;
                only.is_none_or(|only| only == position) && accept(key)
            });
            found.map(|key| (key, position))
        })
    }

    /// Whether [`Self::find`] offers this rule of the same caller. It is quicker than looking.
    pub fn include(&self, OwnedReviewKey(rule): &OwnedReviewKey) -> bool {
        let Self { right, cluster, .. } = *self;
        if rule.verb != right.verb || rule.source != cluster.source() {
            return false;
        }
        let is_whole_fleet = rule.clusters == CoveredClusters::All && rule.namespace.is_none();
        let is_everything = is_whole_fleet && rule.binding.is_empty() && rule.resource == "*";
        if is_everything && rule.verb != Verb::Use && self.broad {
            return true;
        }
        let is_own_binding = rule.binding == binding_namespace(cluster);
        let covers_cluster = match &rule.clusters {
            CoveredClusters::All => self.broad || !is_whole_fleet,
            CoveredClusters::Set(set) => self.sets.contains(set),
            CoveredClusters::Named(name) => self.by_name && is_own_binding && name == self.name,
        };
        covers_cluster
            && (is_own_binding || (self.broad && rule.binding.is_empty()))
            && (rule.resource == right.resource || Some(&*rule.resource) == right.wider)
            && rule.namespace.as_deref().is_none_or(|namespace| Some(namespace) == right.namespace)
    }

    pub fn all(&self) -> Vec<ReviewKey<'a>> {
        let mut all = Vec::new();
        self.find(|key| {
            all.push(key.clone());
            false
        });
        all
    }

    /// The refusal for a caller that has none of the rules. It names the narrowest, and never a
    /// set, so that it is the same for an absent cluster.
    pub fn refusal(&self) -> Refusal {
        let Self { right, cluster, .. } = *self;
        let role = match binding_namespace(cluster) {
            "" => "a ClusterRole, bound cluster-wide,".into(),
            namespace => format!("a Role in namespace {namespace}"),
        };
        Failure::Forbidden.because(format!(
            "user \"{}\" lacks a grant for cluster {cluster}; in the management cluster it needs {role} \
             with the rule {{apiGroups: [{}], resources: [{}], resourceNames: [{}], verbs: [{}]}}",
            self.caller.short_name(),
            api_group(cluster.source()),
            yaml_item(&excerpt(&right.resource, 512)),
            resource_name(self.name, right.namespace),
            yaml_item(right.verb.as_str()),
        ))
    }

    /// Offers the rules for `key`'s clusters: for all their namespaces, and then for the one.
    fn find_for_clusters(
        &self,
        key: &mut ReviewKey<'a>,
        accept: &mut impl FnMut(&ReviewKey<'a>) -> bool,
    ) -> bool {
        let right = self.right;
        let whole = (self.broad || key.clusters != CoveredClusters::All).then_some(None);
        for namespace in whole.into_iter().chain(right.namespace.map(Some)) {
            key.namespace = namespace.map(Into::into);
            for resource in right.wider.into_iter().chain([&*right.resource]) {
                key.resource = resource.into();
                if accept(key) {
                    return true;
                }
            }
        }
        false
    }
}

impl ReviewKey<'_> {
    /// The set that the rule is for.
    pub fn set(&self) -> Option<&Arc<str>> {
        match &self.clusters {
            CoveredClusters::Set(set) => Some(set),
            _ => None,
        }
    }

    /// The bytes of the names in the key.
    pub fn text_size(&self) -> usize {
        self.resource.len() + self.binding.len() + self.name().len()
    }

    pub fn stored(&self) -> OwnedReviewKey {
        let own = |text: &str| Cow::Owned(text.to_owned());
        OwnedReviewKey(ReviewKey {
            resource: own(&self.resource),
            binding: own(&self.binding),
            clusters: match &self.clusters {
                CoveredClusters::All => CoveredClusters::All,
                CoveredClusters::Set(set) => CoveredClusters::Set(Cow::Owned(Arc::clone(set))),
                CoveredClusters::Named(name) => CoveredClusters::Named(own(name)),
            },
            namespace: self.namespace.as_deref().map(own),
            ..*self
        })
    }

    pub fn attributes(&self) -> ResourceAttributes {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        ResourceAttributes {
            group: Some(api_group(self.source)),
            verb: Some(self.verb.as_str().into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: Some(self.binding.to_string()),
            name: Some(self.name()),
            ..ResourceAttributes::default()
        }
    }

    /// The rule's entry in `resourceNames`. It is empty for a rule that has none.
    fn name(&self) -> String {
        let namespace = self.namespace.as_deref();
        match &self.clusters {
            CoveredClusters::All if namespace.is_none() => String::new(),
            CoveredClusters::All => resource_name("*", namespace),
            CoveredClusters::Set(set) => resource_name(&format!("set:{set}"), namespace),
            CoveredClusters::Named(name) => resource_name(name, namespace),
        }
    }
}

impl Equivalent<OwnedReviewKey> for ReviewKey<'_> {
    fn equivalent(&self, OwnedReviewKey(stored): &OwnedReviewKey) -> bool {
        self == stored
    }
}

fn api_group(source: SourceKind) -> String {
    format!("{source}.fleetgate.dev")
}

fn resource_name(clusters: &str, namespace: Option<&str>) -> String {
    namespace.map_or_else(|| clusters.into(), |namespace| format!("{clusters}/{namespace}"))
}

/// The namespace in which a cluster's access is reviewed. It is empty for a file, so no tenant's
/// Role can reach one.
fn binding_namespace(cluster: &ClusterId) -> &str {
    match cluster.source() {
        SourceKind::File => "",
        _ => cluster.namespace(),
    }
}

/// The names in grants of the file clusters that share their own name with another. No review of a
/// file cluster has its namespace, so a rule for that name would cover them all.
pub fn qualified_names(files: &[FileSource]) -> HashMap<ClusterId, String> {
    let mut namesakes = HashMap::<_, Vec<_>>::new();
    for file in files {
        namesakes.entry(file.id.name()).or_default().push(&file.id);
    }
    let shared = namesakes.into_values().filter(|ids| ids.len() > 1).flatten();
    shared.map(|id| (id.clone(), format!("{}:{}", id.name(), id.namespace()))).collect()
}

/// `text` as one item of a YAML list, so that an administrator who pastes a caller's 403 grants
/// nothing more than it seems to ask for.
fn yaml_item(text: &str) -> Cow<'_, str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"./-_".contains(&byte);
    if text.bytes().all(is_plain) { text.into() } else { json!(text).to_string().into() }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::caller::Proof;
    use super::*;
    use crate::model::Identity;

    #[test]
    fn the_quick_test_takes_exactly_the_rules_that_are_offered() {
        let identity = Identity { user: "ann".into(), ..Identity::default() };
        let caller = &*Caller::new(identity, Proof::token("")).unwrap();
        let clusters = ["capi/a/x", "capi/a/y", "capi/b/x", "file/a/x"]
            .map(|id| ClusterId::parse(id).unwrap());
        let sets = ["one", "two"].map(Arc::from);
        let get = |resource: &'static str, wider, namespace| Right {
            verb: Verb::Get,
            resource: resource.into(),
            wider,
            namespace,
        };
        let rights = [
            Right::USE,
            get("*", None, None),
            get("pods", None, None),
            get("pods", None, Some("web")),
            get("pods", None, Some("db")),
            get("users/bob", Some("users"), None),
        ];
        let mut cases = Vec::new();
        for (cluster, right) in clusters.iter().flat_map(|id| rights.iter().map(move |it| (id, it)))
        {
            for choice in 0..12 {
                let (broad, by_name, sets) =
                    (choice & 1 == 0, choice & 2 == 0, &sets[..choice / 4]);
                let name = cluster.name();
                cases.push(GrantRules { caller, right, cluster, name, sets, broad, by_name });
            }
        }
        let every_rule: HashSet<_> =
            cases.iter().flat_map(GrantRules::all).map(|it| it.stored()).collect();
        for rules in &cases {
            let included =
                HashSet::from_iter(every_rule.iter().filter(|it| rules.include(it)).cloned());
            let offered: HashSet<_> = rules.all().iter().map(ReviewKey::stored).collect();
            assert!(included == offered, "{} on {}", rules.right.resource, rules.cluster);
        }
    }
}
