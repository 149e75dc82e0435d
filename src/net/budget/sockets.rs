//! File descriptors, shared by the same rule as memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::account::{Account, AccountKind, OverBudget, Party, Supply};
use super::shares::{self, Need};

/// Sockets that a cluster's probes may open beyond its limit, so that load does not look like a fault.
const PROBE_SOCKETS: usize = 2;

/// One socket of a caller or a cluster.
pub struct Descriptor {
    party: Arc<Party>,
    supply: Arc<Supply>,
}

/// A request that has one of a cluster's connections to itself.
pub struct ExclusiveUse(Arc<Party>);

impl Account {
    /// Counts a caller's connection to the proxy.
    pub fn open_caller_socket(&self) -> Result<Descriptor, OverBudget> {
        let [_, caller, _] = self.parties()?;
        Descriptor::open(caller, &self.sockets, 0, Need::NewWork)
    }

    pub fn open_cluster_socket(&self) -> Result<Descriptor, OverBudget> {
        let [_, _, cluster] = self.parties()?;
        Descriptor::open(cluster, &self.sockets, 0, Need::NewWork)
    }

    pub fn open_probe_socket(&self) -> Result<Descriptor, OverBudget> {
        let [_, _, cluster] = self.parties()?;
        Descriptor::open(cluster, &self.sockets, PROBE_SOCKETS, Need::OpenConnection)
    }

    pub fn cluster_sockets(&self) -> usize {
        self.parties().map_or(0, |[_, _, cluster]| cluster.sockets.load(Relaxed))
    }

    pub fn use_exclusively(&self) -> Result<ExclusiveUse, OverBudget> {
        let [both, _, cluster] = self.parties()?;
        let exclusive = ExclusiveUse(both.clone());
        let limit = cluster.max_sockets - shares::KEPT_FROM_ONE_CALLER.of(cluster.max_sockets);
        if both.sockets.fetch_add(1, Relaxed) >= limit {
            return Err(OverBudget::ClusterConnections);
        }
        Ok(exclusive)
    }

    /// The caller on the cluster, the caller, and the cluster. An anonymous connection opens no
    /// socket.
    fn parties(&self) -> Result<[&Arc<Party>; 3], OverBudget> {
        match &self.kind {
            AccountKind::Anonymous(_) => Err(OverBudget::Descriptors),
            AccountKind::Single(only) => Ok([&only.party; 3]),
            AccountKind::Pair { both, caller, cluster } => {
                Ok([both, caller, cluster].map(|it| &it.party))
            }
        }
    }
}

impl Descriptor {
    /// Counts one more socket for the same party.
    pub fn another(&self) -> Result<Self, OverBudget> {
        Self::open(&self.party, &self.supply, PROBE_SOCKETS, Need::NewWork)
    }

    /// `extra` is how far the party may go over its own limit.
    fn open(
        party: &Arc<Party>,
        supply: &Arc<Supply>,
        extra: usize,
        need: Need,
    ) -> Result<Self, OverBudget> {
        // Count the socket before the check, so that dropping the descriptor undoes a refused one
        // too.
        let held = party.sockets.fetch_add(1, Relaxed) + 1;
        supply.level.tab().add(1);
        let descriptor = Self { party: party.clone(), supply: supply.clone() };
        if held > party.max_sockets.saturating_add(extra) {
            return Err(OverBudget::ClusterConnections);
        }
        let is_small = held <= shares::SMALL_PARTY_SOCKETS + supply.small_party();
        if held > supply.ceiling(supply.used(), need, is_small) {
            return Err(OverBudget::Descriptors);
        }
        Ok(descriptor)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.party.sockets.fetch_sub(1, Relaxed);
        self.supply.level.tab().add(-1);
    }
}

impl Drop for ExclusiveUse {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Relaxed);
    }
}
