//! File descriptors and connections, shared by the same rule as memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::account::{Account, AccountKind, OverBudget, Party, Supply};
use super::shares::{self, Need, Share};

/// Connections that a cluster's probes may open beyond its limit, so that load does not look like a
/// fault.
const PROBE_CONNECTIONS: usize = 2;

/// One connection of a caller, a cluster or an agent.
#[derive(Default)]
pub struct Descriptor {
    parties: Vec<Arc<Party>>,
    supplies: Vec<Arc<Supply>>,
}

/// What a connection to a cluster is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opener {
    Requests,
    Probe,
}

impl Account {
    /// Counts a caller's connection to the proxy, against `connections` too.
    pub fn open_caller_socket(&self, connections: &Arc<Supply>) -> Result<Descriptor, OverBudget> {
        let mut descriptor = self.open_socket(Need::NewWork)?;
        let others = descriptor.parties[0].sockets.load(Relaxed) - 1;
        let drawn = descriptor.draw(connections, [(others, shares::CALLER)], Need::NewWork);
        drawn.then_some(descriptor).ok_or(OverBudget::CallerConnections)
    }

    /// Counts a socket of a caller, or of all tunnels.
    pub fn open_socket(&self, need: Need) -> Result<Descriptor, OverBudget> {
        let [_, caller, _] = self.parties()?;
        let mut descriptor = Descriptor::default();
        let others = descriptor.count(caller);
        let drawn = descriptor.draw(&self.sockets, [(others, shares::CALLER)], need);
        drawn.then_some(descriptor).ok_or(OverBudget::Descriptors)
    }

    /// Counts a connection against the cluster's limit. One through a tunnel needs no more.
    pub fn open_cluster_connection(&self, opener: Opener) -> Result<Descriptor, OverBudget> {
        let [_, _, cluster] = self.parties()?;
        let extra = if opener == Opener::Probe { PROBE_CONNECTIONS } else { 0 };
        let mut descriptor = Descriptor::default();
        let has_room = descriptor.count(cluster) < cluster.max_sockets.saturating_add(extra);
        has_room.then_some(descriptor).ok_or(OverBudget::ClusterConnections)
    }

    /// Also counts its socket, against the cluster and its namespace.
    pub fn open_cluster_socket(&self, opener: Opener) -> Result<Descriptor, OverBudget> {
        let [_, namespace, _] = self.parties()?;
        let mut descriptor = self.open_cluster_connection(opener)?;
        let share = match opener {
            Opener::Requests => shares::NAMESPACE_SOCKETS,
            Opener::Probe => shares::NAMESPACE_SOCKETS_FOR_PROBE,
        };
        let of_cluster = if opener == Opener::Probe { 0 } else { self.cluster_sockets() - 1 };
        let held = [(descriptor.count(namespace), share), (of_cluster, shares::CALLER)];
        let drawn = descriptor.draw(&self.sockets, held, Need::NewWork);
        drawn.then_some(descriptor).ok_or(OverBudget::Descriptors)
    }

    pub fn cluster_sockets(&self) -> usize {
        self.parties().map_or(0, |[_, _, cluster]| cluster.sockets.load(Relaxed))
    }

    pub fn may_keep_idle_socket(&self, opener: Opener) -> bool {
        let share =
            if opener == Opener::Probe { shares::IDLE_PROBE_SOCKETS } else { shares::IDLE_SOCKETS };
        self.sockets.used() <= share.of(self.sockets.limit)
    }

    /// Counts a request that has one of a cluster's connections to itself.
    pub fn use_exclusively(&self) -> Result<Descriptor, OverBudget> {
        let [both, _, cluster] = self.parties()?;
        let limit = cluster.max_sockets - shares::KEPT_FROM_ONE_CALLER.of(cluster.max_sockets);
        let mut descriptor = Descriptor::default();
        let has_room = descriptor.count(both) < limit;
        has_room.then_some(descriptor).ok_or(OverBudget::ClusterConnections)
    }

    /// The caller on the cluster, the caller or the namespace, and the cluster. An anonymous
    /// connection opens no socket.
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

// Both count before they check, so that threads which ask at once cannot all get the last socket.
// Dropping the descriptor undoes a refused one.
impl Descriptor {
    /// Returns how many others the party has.
    fn count(&mut self, party: &Arc<Party>) -> usize {
        self.parties.push(party.clone());
        party.sockets.fetch_add(1, Relaxed)
    }

    /// Whether every party may have one more. Each entry of `held` is a party's count, and its limit as a
    /// multiple of a caller's. The reserve may be used if the first party is small.
    fn draw<const N: usize>(
        &mut self,
        supply: &Arc<Supply>,
        held: [(usize, Share); N],
        need: Need,
    ) -> bool {
        self.supplies.push(supply.clone());
        supply.level.tab().add(1);
        let is_small = held[0].0 < shares::SMALL_PARTY_SOCKETS + supply.small_party();
        let ceiling = supply.ceiling(supply.used() - 1, need, is_small);
        held.iter().all(|(held, share)| *held < share.of(ceiling))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        for party in &self.parties {
            party.sockets.fetch_sub(1, Relaxed);
        }
        self.supplies.iter().for_each(|supply| supply.level.tab().add(-1));
    }
}
