//! The memory and sockets that callers and clusters can make the process hold.
//!
//! Whatever outside input makes large or numerous holds a [`Charge`] on an [`Account`] for as long
//! as it lives. `limits.memoryBudget` is divided as follows.
//!
//! | Part | Share | For |
//! |---|---|---|
//! | anonymous | 1/8 | Connections on which no caller has authenticated yet |
//! | caches | 1/8 | Remembered reviews, which evict their own entries |
//! | admin | 1/32 | Large replies of the admin listener that have not been read |
//! | shared | 23/32 | Authenticated callers and clusters, by the rule in [`account`] |
//!
//! The [`Extras`] that are turned on come out of the shared part.

mod account;
mod sockets;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

pub use account::{ANONYMOUS_ALLOWANCE, Account, Charge, Need, OverBudget, Supply};
pub use sockets::{Descriptor, ExclusiveUse};

use crate::config::Limits;
use crate::model::ClusterId;
use crate::util::digest::Digest;

/// Enough for one anonymous request with the largest headers, however small the budget.
const MIN_ANONYMOUS_OVERFLOW: usize = 2 << 20;
/// Descriptors kept for files, runtimes, plugins and token services.
const OWN_DESCRIPTORS: usize = 64;
const MAX_ADMIN_CONNECTIONS: usize = 512;

pub struct Budget {
    pub shared: Arc<Supply>,
    /// What anonymous connections hold beyond [`ANONYMOUS_ALLOWANCE`] each.
    pub anonymous: Arc<Supply>,
    pub sockets: Arc<Supply>,
    pub max_anonymous_connections: usize,
    pub max_unchecked_agents: usize,
    pub max_admin_connections: usize,
    pub admin_reply_bytes: usize,
    pub token_cache_bytes: usize,
    pub decision_cache_bytes: usize,
    max_connections_per_cluster: usize,
    callers: DashMap<Digest, Arc<Account>>,
    clusters: DashMap<ClusterId, Arc<Account>>,
    /// An account for each namespace, which pays in place of a caller for what its clusters cause
    /// by themselves. A tenant can name one server in any number of Secrets.
    namespaces: DashMap<String, Arc<Account>>,
    evicted: AtomicU64,
}

/// The memory and descriptors that the budget divides.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub memory: usize,
    pub descriptors: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// The listener for agents gets a sixteenth, for connections whose token is not checked yet.
    pub has_agents: bool,
    /// The size of the document cache, which is at most a quarter.
    pub document_bytes: usize,
}

impl Capacity {
    /// `limits.memoryBudget`, or else half of what the container or the machine has.
    pub fn of_this_process(limits: &Limits) -> Option<Self> {
        let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let memory = match limits.memory_budget {
            Some(size) => size.get(),
            None => usize::try_from(memory_limit()? / 2).ok()?,
        };
        Some(Self {
            memory,
            descriptors: open_files.unwrap_or(u64::MAX).min(u32::MAX.into()) as usize,
        })
    }
}

fn memory_limit() -> Option<u64> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    let cgroup = system.process(pid).and_then(Process::cgroup_limits);
    Some(cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory))
}

impl Budget {
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn new(capacity: Capacity, limits: &Limits) -> Self {
        Self::with_extras(capacity, limits, Extras::default())
    }

    pub fn with_extras(capacity: Capacity, limits: &Limits, extras: Extras) -> Self {
        let memory = capacity.memory.max(Limits::MIN_MEMORY_BUDGET);
        let overflow = (memory / 32).max(MIN_ANONYMOUS_OVERFLOW);
        let allowances = memory / 32 * 3;
        let token_cache_bytes = memory / 32;
        let decision_cache_bytes = memory / 32 * 3;
        let admin_reply_bytes = memory / 32;
        let for_agents = if extras.has_agents { memory / 16 } else { 0 };
        let shared = memory
            - for_agents
            - extras.document_bytes
            - overflow
            - allowances
            - admin_reply_bytes
            - token_cache_bytes
            - decision_cache_bytes;

        let max_admin_connections = (capacity.descriptors / 16).clamp(4, MAX_ADMIN_CONNECTIONS);
        // An eighth of the descriptors is kept for connections to the management cluster.
        let kept = OWN_DESCRIPTORS + max_admin_connections + capacity.descriptors / 8;
        let sockets = capacity.descriptors.saturating_sub(kept).max(8);
        let max_anonymous_connections = (allowances / ANONYMOUS_ALLOWANCE).min(sockets / 8);
        let max_unchecked_agents = (for_agents / ANONYMOUS_ALLOWANCE).min(sockets / 8);

        let shared = Supply::new(shared);
        let sockets = Supply::new(sockets - max_anonymous_connections - max_unchecked_agents);
        Self {
            shared,
            anonymous: Supply::new(overflow),
            sockets,
            max_anonymous_connections,
            max_unchecked_agents,
            max_admin_connections,
            admin_reply_bytes,
            token_cache_bytes,
            decision_cache_bytes,
            max_connections_per_cluster: limits.max_connections_per_cluster.get() as usize,
            callers: DashMap::new(),
            clusters: DashMap::new(),
            namespaces: DashMap::new(),
            evicted: AtomicU64::new(0),
        }
    }

    /// A new account for one anonymous connection.
    pub fn anonymous_connection(&self) -> Arc<Account> {
        Account::anonymous(&self.anonymous, &self.sockets)
    }

    pub fn caller(&self, user: &Digest) -> Arc<Account> {
        let new = || Account::party(&self.shared, &self.sockets, usize::MAX);
        self.callers.entry(*user).or_insert_with(new).clone()
    }

    /// The account for one caller's requests to one cluster. Its charges count against both.
    pub fn caller_on_cluster(&self, user: &Digest, cluster: &ClusterId) -> Arc<Account> {
        Account::pair(self.caller(user), self.cluster(cluster))
    }

    /// The account for a cluster's connections and probes.
    pub fn cluster_itself(&self, cluster: &ClusterId) -> Arc<Account> {
        let new = || Account::party(&self.shared, &self.sockets, usize::MAX);
        let namespace =
            self.namespaces.entry(cluster.namespace().into()).or_insert_with(new).clone();
        Account::pair(namespace, self.cluster(cluster))
    }

    /// Forgets the accounts that nothing refers to.
    pub fn prune(&self) {
        self.callers.retain(|_, account| Arc::strong_count(account) > 1);
        self.namespaces.retain(|_, account| Arc::strong_count(account) > 1);
        self.clusters.retain(|_, account| Arc::strong_count(account) > 1);
    }

    pub fn count_eviction(&self) {
        self.evicted.fetch_add(1, Relaxed);
    }

    /// Anonymous connections that were closed to make room for newer ones.
    pub fn evictions(&self) -> u64 {
        self.evicted.load(Relaxed)
    }

    fn cluster(&self, id: &ClusterId) -> Arc<Account> {
        let new = || Account::party(&self.shared, &self.sockets, self.max_connections_per_cluster);
        self.clusters.entry(id.clone()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests;
