//! The verbs of RBAC.

use strum::{EnumCount, EnumString, IntoStaticStr, VariantNames};

/// A closed set, so that no caller can invent a metric label or the verb `use`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    EnumCount,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Proxy,
    // kube-apiserver names a request outside the resource paths by its method.
    Head,
    Post,
    Put,
    Options,
    // The rest appear only in reviews, never in a request. `use` is for using a cluster at all.
    Use,
    Impersonate,
    Escalate,
    Bind,
    Approve,
    Sign,
    Attest,
    #[strum(serialize = "unsafe-delete-ignore-read-errors")]
    UnsafeDelete,
    #[strum(serialize = "arbitrary-node:update")]
    UpdateFromAnyNode,
    #[strum(serialize = "arbitrary-node:patch")]
    PatchFromAnyNode,
    #[strum(serialize = "*")]
    Every,
}

impl Verb {
    /// The verb of a question about a resource. An unknown one is taken for `*`, which a grant
    /// covers only if it covers every verb.
    pub fn asked_about(text: &str) -> Self {
        text.parse().unwrap_or(Self::Every)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
