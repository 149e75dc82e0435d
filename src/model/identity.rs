//! Who a caller is.

use std::collections::BTreeMap;

/// A user as kube-apiserver describes one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub user: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl Identity {
    /// Whether this is one of `users`, or a member of one of `groups`.
    pub fn is_among(&self, users: &[String], groups: &[String]) -> bool {
        users.contains(&self.user) || groups.iter().any(|group| self.groups.contains(group))
    }

    /// The pod that a ServiceAccount token is bound to.
    pub fn pod(&self) -> Option<&str> {
        let names = self.extra.get("authentication.kubernetes.io/pod-name")?;
        names.first().map(String::as_str)
    }
}
