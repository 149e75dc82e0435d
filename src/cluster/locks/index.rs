//! The locks and budgets that cover one cluster, arranged so that a request looks at few of them.

use std::iter::once;
use std::sync::Arc;

use super::deletion_budget::DeletionBudget;
use super::lock::{Act, Lock, without_subresource};
use crate::model::{Identity, LockStatus};

/// Clusters that the same locks and budgets cover share one of these.
#[derive(Default)]
pub struct ClusterLocks {
    /// Whether a namespace that may hold one has not been listed yet.
    pub is_unknown: bool,
    pub budgets: Vec<Arc<DeletionBudget>>,
    locks: Vec<Arc<Lock>>,
    /// Locks by the users and groups that they name, or else by their resources.
    by_name: foldhash::HashMap<String, Vec<Arc<Lock>>>,
    /// Locks that name none of those.
    general: Vec<Arc<Lock>>,
}

impl ClusterLocks {
    pub(super) fn new(locks: Vec<Arc<Lock>>, budgets: Vec<Arc<DeletionBudget>>) -> Self {
        let mut index = Self { budgets, ..Self::default() };
        for lock in &locks {
            let (callers, resources) = (&lock.spec.callers, &lock.spec.resources);
            let mut names =
                Vec::from_iter(callers.users.iter().chain(&callers.groups).map(String::as_str));
            if names.is_empty() && !resources.iter().any(|resource| resource == "*") {
                names.extend(resources.iter().map(|resource| without_subresource(resource)));
            }
            if names.is_empty() {
                index.general.push(lock.clone());
            }
            for name in names {
                index.by_name.entry(name.into()).or_default().push(lock.clone());
            }
        }
        Self { locks, ..index }
    }

    pub(super) fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.locks.is_empty() && !self.is_unknown
    }

    /// A lock that stops the caller from doing this.
    pub fn stopping(&self, caller: &Identity, act: Act<'_>) -> Option<&Lock> {
        let stops = |lock: &&Arc<Lock>| lock.stops(caller, act);
        if act.resource == "*" {
            return self.locks.iter().find(stops).map(Arc::as_ref);
        }
        let names = once(&caller.user).chain(&caller.groups).map(String::as_str);
        let names = names.chain(once(without_subresource(act.resource)));
        let named = names.filter_map(|name| self.by_name.get(name)).flatten();
        named.chain(&self.general).find(stops).map(Arc::as_ref)
    }

    pub fn statuses(&self) -> Vec<Arc<LockStatus>> {
        self.locks.iter().map(|lock| lock.status.clone()).collect()
    }

    /// Whether both have the very same members. An object that is read again unchanged keeps its `Arc`.
    pub fn is_same(&self, other: &Self) -> bool {
        fn same<T>(these: &[Arc<T>], those: &[Arc<T>]) -> bool {
            these.iter().map(Arc::as_ptr).eq(those.iter().map(Arc::as_ptr))
        }
        self.is_unknown == other.is_unknown
            && same(&self.locks, &other.locks)
            && same(&self.budgets, &other.budgets)
    }
}
