//! File descriptors, shared by the same rule as memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::account::{Account, AccountKind, Need, OverBudget};

/// Sockets that a cluster's probes may open beyond its limit, so that load does not look like a fault.
const PROBE_SOCKETS: usize = 2;

/// One socket of a caller or a cluster.
pub struct Descriptor(Arc<Account>);

/// A request that has one of a cluster's connections to itself.
pub struct ExclusiveUse(Arc<Account>);

impl Account {
    /// Counts a caller's connection to the proxy.
    pub fn open_caller_socket(self: &Arc<Self>) -> Result<Descriptor, OverBudget> {
        match &self.kind {
            AccountKind::Pair { caller, .. } => caller.open_socket(0, Need::NewWork),
            _ => self.open_socket(0, Need::NewWork),
        }
    }

    pub fn open_cluster_socket(self: &Arc<Self>) -> Result<Descriptor, OverBudget> {
        self.cluster().open_socket(0, Need::NewWork)
    }

    pub fn open_probe_socket(self: &Arc<Self>) -> Result<Descriptor, OverBudget> {
        self.cluster().open_socket(PROBE_SOCKETS, Need::OpenConnection)
    }

    pub fn cluster_sockets(self: &Arc<Self>) -> usize {
        self.cluster().sockets.load(Relaxed)
    }

    /// One caller gets three quarters of a cluster's connections, which leaves some for the others.
    pub fn use_exclusively(self: &Arc<Self>) -> Result<ExclusiveUse, OverBudget> {
        let limit = self.cluster().max_sockets();
        let claim = ExclusiveUse(self.clone());
        match self.sockets.fetch_add(1, Relaxed) < limit - limit / 4 {
            true => Ok(claim),
            false => Err(OverBudget::ClusterConnections),
        }
    }

    fn cluster(self: &Arc<Self>) -> &Arc<Self> {
        match &self.kind {
            AccountKind::Pair { cluster, .. } => cluster,
            _ => self,
        }
    }

    fn max_sockets(&self) -> usize {
        match self.kind {
            AccountKind::Party { max_sockets } => max_sockets,
            _ => usize::MAX,
        }
    }

    fn open_socket(self: &Arc<Self>, extra: usize, need: Need) -> Result<Descriptor, OverBudget> {
        // Count the socket before the check, so that dropping the descriptor undoes a refused one
        // too.
        let held = self.sockets.fetch_add(1, Relaxed) + 1;
        self.socket_pool.used.fetch_add(1, Relaxed);
        let descriptor = Descriptor(self.clone());
        if held > self.max_sockets().saturating_add(extra) {
            return Err(OverBudget::ClusterConnections);
        }
        // A party's first four sockets may come from the pool's reserve.
        if held > self.socket_pool.ceiling(held.saturating_sub(4), 0, need) {
            return Err(OverBudget::Descriptors);
        }
        Ok(descriptor)
    }
}

impl Descriptor {
    /// Counts one more socket for the same party.
    pub fn another(&self) -> Result<Self, OverBudget> {
        self.0.open_socket(PROBE_SOCKETS, Need::NewWork)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Relaxed);
        self.0.socket_pool.used.fetch_sub(1, Relaxed);
    }
}

impl Drop for ExclusiveUse {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Relaxed);
    }
}
