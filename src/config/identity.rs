//! Settings for as whom a caller's requests reach a cluster.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{ClusterId, Identity, Labels, Selector, SourceKind};

/// As whom requests reach a cluster.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct IdentityRules {
    pub mode: IdentityMode,
    /// The first entry that matches a request's cluster and caller wins over `mode`.
    pub overrides: Vec<Arc<IdentityOverride>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct IdentityOverride {
    /// The default is every source.
    pub source: Option<SourceKind>,
    /// The default is every namespace.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// A selector on the cluster's labels, such as `env=prod`.
    #[serde(default)]
    pub label_selector: Selector,
    /// Callers by user name. With neither this nor `groups`, the entry is for every caller.
    #[serde(default)]
    pub users: Vec<String>,
    /// Callers by group, in addition to `users`.
    #[serde(default)]
    pub groups: Vec<String>,
    pub mode: IdentityMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IdentityMode {
    /// As the stored credential.
    #[default]
    Credential,
    /// As the caller, with user and groups prefixed by `fleetgate:`.
    Impersonate,
}

/// The rules as they apply to one cluster.
#[derive(Clone)]
pub struct IdentityModes {
    for_some: Vec<Arc<IdentityOverride>>,
    for_the_rest: IdentityMode,
}

impl IdentityRules {
    pub fn for_cluster(&self, id: &ClusterId, labels: &Labels) -> IdentityModes {
        let mut for_some = Vec::new();
        for rule in self.overrides.iter().filter(|rule| rule.covers(id, labels)) {
            if rule.users.is_empty() && rule.groups.is_empty() {
                return IdentityModes { for_some, for_the_rest: rule.mode };
            }
            for_some.push(rule.clone());
        }
        IdentityModes { for_some, for_the_rest: self.mode }
    }
}

impl IdentityOverride {
    fn covers(&self, id: &ClusterId, labels: &Labels) -> bool {
        self.source.is_none_or(|source| source == id.source())
            && (self.namespaces.is_empty() || self.namespaces.iter().any(|ns| ns == id.namespace()))
            && self.label_selector.matches(labels)
    }
}

impl IdentityModes {
    pub fn of(&self, caller: &Identity) -> IdentityMode {
        let rule = self.for_some.iter().find(|rule| caller.is_among(&rule.users, &rule.groups));
        rule.map_or(self.for_the_rest, |rule| rule.mode)
    }

    /// Whether any caller has this mode.
    pub fn include(&self, mode: IdentityMode) -> bool {
        self.for_the_rest == mode || self.for_some.iter().any(|rule| rule.mode == mode)
    }
}
