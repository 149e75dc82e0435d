//! The memory and sockets that callers and clusters can make the process hold.
//!
//! Whatever outside input makes large or numerous holds a [`Charge`] on an [`Account`] for as long
//! as it lives. [`shares`] says how the budget is divided, [`account`] has the rule by which parties
//! share a part, and [`costs`] has what hyper, h2 and rustls are taken to hold.

mod account;
pub mod costs;
mod level;
mod shares;
mod sockets;

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

pub use account::{ANONYMOUS_ALLOWANCE, Account, Charge, OverBudget, Supply};
pub use shares::Need;
pub use sockets::{Descriptor, Opener};

use crate::config::Limits;
use crate::model::ClusterId;
use crate::util::digest::Digest;
use account::{AccountKind, Holder, Party};

/// Enough for one anonymous request with the largest headers, however small the budget.
const MIN_ANONYMOUS_OVERFLOW: usize = 2 << 20;
/// Descriptors kept for files, runtimes, plugins and token services.
const OWN_DESCRIPTORS: usize = 64;
const MAX_ADMIN_CONNECTIONS: usize = 512;
const MAX_LOBBY: usize = 4096;

pub struct Budget {
    pub shared: Arc<Supply>,
    /// What anonymous connections hold beyond [`ANONYMOUS_ALLOWANCE`] each.
    pub anonymous: Arc<Supply>,
    pub sockets: Arc<Supply>,
    /// `limits.maxConnections`.
    pub connections: Arc<Supply>,
    pub for_callers: AnonymousRoom,
    /// Agents have room of their own, so that a flood from the internet delays no caller.
    pub for_agents: AnonymousRoom,
    /// All tunnels are one party, so together they leave room for requests.
    pub tunnels: Arc<Account>,
    pub max_admin_connections: usize,
    pub admin_reply_bytes: usize,
    pub token_cache_bytes: usize,
    pub decision_cache_bytes: usize,
    max_connections_per_cluster: usize,
    callers: DashMap<Digest, Arc<Party>>,
    clusters: DashMap<ClusterId, Arc<Party>>,
    /// Each caller on each cluster. With no caller, it is the cluster's namespace on that cluster.
    pairs: DashMap<(Option<Digest>, ClusterId), Arc<Party>>,
    /// A namespace pays in place of a caller for its clusters' connections and probes. Limits for
    /// each cluster are not enough, since a tenant can name one server in any number of Secrets.
    namespaces: DashMap<String, Arc<Party>>,
    evicted: AtomicU64,
}

/// How many connections one listener has at a time before they have authenticated.
#[derive(Clone, Copy, Default)]
pub struct AnonymousRoom {
    pub lobby: usize,
    pub places: usize,
}

/// The memory and descriptors that the budget divides.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub memory: usize,
    pub descriptors: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// The threads that charge accounts.
    pub threads: usize,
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
        let overflow = shares::ANONYMOUS_OVERFLOW.of(memory).max(MIN_ANONYMOUS_OVERFLOW);
        let allowances = shares::ANONYMOUS_ALLOWANCES.of(memory);
        let token_cache_bytes = shares::TOKEN_CACHE.of(memory);
        let decision_cache_bytes = shares::DECISION_CACHE.of(memory);
        let admin_reply_bytes = shares::ADMIN_REPLIES.of(memory);
        let for_agents = if extras.has_agents { shares::UNCHECKED_AGENTS.of(memory) } else { 0 };
        let lobby = shares::LOBBY.of(memory).min(MAX_LOBBY * costs::IN_LOBBY);
        let shared = memory
            - lobby * (1 + usize::from(extras.has_agents))
            - for_agents
            - extras.document_bytes
            - overflow
            - allowances
            - admin_reply_bytes
            - token_cache_bytes
            - decision_cache_bytes;

        let descriptors = capacity.descriptors;
        let max_admin_connections =
            shares::ADMIN_SOCKETS.of(descriptors).clamp(4, MAX_ADMIN_CONNECTIONS);
        let kept =
            OWN_DESCRIPTORS + max_admin_connections + shares::MANAGEMENT_SOCKETS.of(descriptors);
        let sockets = descriptors.saturating_sub(kept).max(8);
        let room = |bytes: usize| AnonymousRoom {
            lobby: (lobby.min(bytes) / costs::IN_LOBBY).min(shares::LOBBY_SOCKETS.of(sockets)),
            places: (bytes / ANONYMOUS_ALLOWANCE).min(shares::ANONYMOUS_SOCKETS.of(sockets)),
        };
        let rooms = [allowances, for_agents].map(room);
        let anonymous_sockets: usize = rooms.iter().map(|room| room.lobby + room.places).sum();

        let shared = Supply::new(shared, extras.threads);
        let sockets = Supply::new(sockets - anonymous_sockets, 0);
        let tunnels = AccountKind::Single(Party::new(&shared, usize::MAX).on_this_thread());
        Self {
            tunnels: Account::new(tunnels, &shared, &sockets),
            shared,
            anonymous: Supply::new(overflow, 0),
            sockets,
            connections: Supply::new(limits.max_connections.get() as usize, 0),
            for_callers: rooms[0],
            for_agents: rooms[1],
            max_admin_connections,
            admin_reply_bytes,
            token_cache_bytes,
            decision_cache_bytes,
            max_connections_per_cluster: limits.max_connections_per_cluster.get() as usize,
            callers: DashMap::new(),
            clusters: DashMap::new(),
            pairs: DashMap::new(),
            namespaces: DashMap::new(),
            evicted: AtomicU64::new(0),
        }
    }

    /// A new account for one anonymous connection.
    pub fn anonymous_connection(&self) -> Arc<Account> {
        Account::new(AccountKind::Anonymous(0.into()), &self.anonymous, &self.sockets)
    }

    pub fn caller(&self, user: &Digest) -> Arc<Account> {
        let caller = self.holder(&self.callers, *user, usize::MAX);
        Account::new(AccountKind::Single(caller), &self.shared, &self.sockets)
    }

    /// The account for one caller's requests to one cluster. Its charges count against both.
    pub fn caller_on_cluster(&self, user: &Digest, cluster: &ClusterId) -> Arc<Account> {
        self.pair(self.holder(&self.callers, *user, usize::MAX), Some(*user), cluster)
    }

    /// The account for a cluster's connections and probes.
    pub fn cluster_itself(&self, cluster: &ClusterId) -> Arc<Account> {
        self.pair(
            self.holder(&self.namespaces, cluster.namespace().into(), usize::MAX),
            None,
            cluster,
        )
    }

    /// Forgets the parties that nothing refers to.
    pub fn prune(&self) {
        self.callers.retain(|_, party| Arc::strong_count(party) > 1);
        self.clusters.retain(|_, party| Arc::strong_count(party) > 1);
        self.pairs.retain(|_, party| Arc::strong_count(party) > 1);
        self.namespaces.retain(|_, party| Arc::strong_count(party) > 1);
    }

    pub fn count_eviction(&self) {
        self.evicted.fetch_add(1, Relaxed);
    }

    /// Anonymous connections that were closed to make room for newer ones.
    pub fn evictions(&self) -> u64 {
        self.evicted.load(Relaxed)
    }

    fn pair(&self, caller: Holder, user: Option<Digest>, id: &ClusterId) -> Arc<Account> {
        let both = self.holder(&self.pairs, (user, id.clone()), usize::MAX);
        let cluster = self.holder(&self.clusters, id.clone(), self.max_connections_per_cluster);
        Account::new(AccountKind::Pair { both, caller, cluster }, &self.shared, &self.sockets)
    }

    fn holder<K: Eq + Hash>(
        &self,
        parties: &DashMap<K, Arc<Party>>,
        key: K,
        max_sockets: usize,
    ) -> Holder {
        let party =
            parties.entry(key).or_insert_with(|| Party::new(&self.shared, max_sockets)).clone();
        party.on_this_thread()
    }
}

#[cfg(test)]
mod tests;
