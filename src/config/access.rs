//! Settings about callers: who they are, and what they may do.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::InvalidSetting;
use super::section;
use super::units::{Grace, Timeout};
use crate::model::{Labels, Selector, is_namespace};

const MAX_SETS: usize = 1000;

/// How callers prove who they are. There is no anonymous access.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Authentication {
    /// On whenever there is a management cluster.
    pub token_review: Option<TokenReview>,
    /// Static tokens in kube-apiserver's CSV format, reloaded on change.
    pub token_file: Option<PathBuf>,
}

#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TokenReview {
    /// Empty accepts the management cluster's own audience and `fleetgate`.
    pub audiences: Vec<String>,
    /// How long an accepted token is remembered, and never past its expiry. A write takes no answer
    /// that is over two seconds old.
    #[default(Timeout::secs(30))]
    pub cache_accepted_for: Timeout,
    #[default(Grace::secs(5))]
    pub cache_rejected_for: Grace,
}

/// What callers may do. Beyond `allowGroups`, the management cluster's RBAC decides.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Authorization {
    /// Groups that are allowed everything without a review.
    pub allow_groups: Vec<String>,
    /// Let a grant for a whole source or namespace stand for each cluster in it. Turn this off if
    /// the management cluster has an authorizer that denies.
    #[default(true)]
    pub broad_reviews: bool,
    /// Let a grant name one namespace of a managed cluster, as `prod-1/web` or `*/web`. The default is
    /// that of `broadReviews`, since an authorizer that denies `prod-1` would not deny those names.
    managed_namespaces: Option<bool>,
    /// Names for selectors on clusters' labels, such as `prod: env=prod`. A grant can then name
    /// `set:prod`.
    #[serde(deserialize_with = "section")]
    pub cluster_sets: BTreeMap<Arc<str>, Selector>,
    #[default(Timeout::secs(30))]
    pub cache_allowed_for: Timeout,
    #[default(Grace::secs(5))]
    pub cache_denied_for: Grace,
    /// How often the caller and grant of each open stream are checked again.
    #[default(Timeout::secs(10))]
    pub recheck_interval: Timeout,
}

impl Authorization {
    pub fn managed_namespaces(&self) -> bool {
        self.managed_namespaces.unwrap_or(self.broad_reviews)
    }

    /// The sets that a cluster with these labels is in.
    pub fn sets_of(&self, labels: &Labels) -> Vec<Arc<str>> {
        let sets = self.cluster_sets.iter().filter(|(_, selector)| selector.matches(labels));
        sets.map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        if self.cluster_sets.len() > MAX_SETS {
            return Err(format!("authorization.clusterSets has more than {MAX_SETS} sets").into());
        }
        for (name, selector) in &self.cluster_sets {
            let refuse =
                |why| Err(format!("set {name:?} of authorization.clusterSets {why}").into());
            if !is_namespace(name) {
                return refuse("needs a name of at most 63 lower-case letters, digits and dashes");
            }
            if selector.selects_all() {
                return refuse(
                    "has no selector, so it would hold every cluster; give one such as env=prod",
                );
            }
        }
        Ok(())
    }
}
