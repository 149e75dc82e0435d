//! Which tunnels a replica keeps when it has no room for all.
//!
//! A cluster's first tunnel takes the place of another cluster's second. If there is none, it takes
//! that of a tunnel from a namespace that has more than its own.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::model::ClusterId;
use crate::net::budget::{Account, Charge, Descriptor, Need, OverBudget, costs};

/// The most tunnels of one cluster. Two agents need four while they roll.
const MAX_TUNNELS: usize = 8;

pub struct Roster {
    account: Arc<Account>,
    /// Each cluster's tunnels, oldest first.
    clusters: Mutex<HashMap<ClusterId, Vec<Enrolled>>>,
}

struct Enrolled {
    evicted: Arc<CancellationToken>,
    held: (Charge, Descriptor),
}

/// A tunnel's place, until this is dropped.
pub struct TunnelPlace {
    pub evicted: Arc<CancellationToken>,
    roster: Arc<Roster>,
    cluster: ClusterId,
}

impl Roster {
    pub fn new(account: Arc<Account>) -> Arc<Self> {
        Arc::new(Self { account, clusters: Mutex::default() })
    }

    /// The error says which limit has been reached.
    pub fn admit(self: &Arc<Self>, cluster: &ClusterId) -> Result<TunnelPlace, &'static str> {
        let mut clusters = self.clusters.lock();
        let others = clusters.get(cluster).map_or(0, Vec::len);
        if others == MAX_TUNNELS {
            return Err("a cluster may have eight tunnels to one replica");
        }
        let need = if others == 0 { Need::OpenConnection } else { Need::NewWork };
        let hold =
            || Ok((self.account.charge(costs::TUNNEL, need)?, self.account.open_socket(need)?));
        let held = hold().or_else(|over| {
            let freed = (others == 0).then(|| evict_for(cluster, &mut clusters)).flatten();
            freed.ok_or(match over {
                OverBudget::Memory => "tunnels hold their share of limits.memoryBudget; raise it, or add a replica",
                _ => "tunnels hold their share of fleetgate's file descriptors; raise the process's limit",
            })
        })?;
        let evicted = Arc::<CancellationToken>::default();
        clusters
            .entry(cluster.clone())
            .or_default()
            .push(Enrolled { evicted: evicted.clone(), held });
        Ok(TunnelPlace { evicted, roster: self.clone(), cluster: cluster.clone() })
    }
}

/// Ends a tunnel that ranks below the first of `cluster`, and returns what it held.
fn evict_for(
    cluster: &ClusterId,
    clusters: &mut HashMap<ClusterId, Vec<Enrolled>>,
) -> Option<(Charge, Descriptor)> {
    let of_largest_namespace = || {
        let mut sizes = HashMap::<&str, (usize, &ClusterId)>::new();
        for id in clusters.keys() {
            sizes.entry(id.namespace()).or_insert((0, id)).0 += 1;
        }
        let own = sizes.get(cluster.namespace()).map_or(0, |(size, _)| *size);
        sizes.into_values().max().filter(|(size, _)| *size > own + 1).map(|(_, id)| id)
    };
    let with_spare = clusters.iter().find(|(_, tunnels)| tunnels.len() > 1).map(|(id, _)| id);
    let loser = with_spare.or_else(of_largest_namespace)?.clone();
    let Enrolled { evicted, held } = remove(clusters, &loser, |_| true)?;
    evicted.cancel();
    Some(held)
}

fn remove(
    clusters: &mut HashMap<ClusterId, Vec<Enrolled>>,
    cluster: &ClusterId,
    is_meant: impl Fn(&Enrolled) -> bool,
) -> Option<Enrolled> {
    let tunnels = clusters.get_mut(cluster)?;
    let removed = tunnels.remove(tunnels.iter().position(is_meant)?);
    if tunnels.is_empty() {
        clusters.remove(cluster);
    }
    Some(removed)
}

impl Drop for TunnelPlace {
    fn drop(&mut self) {
        let is_this = |tunnel: &Enrolled| Arc::ptr_eq(&tunnel.evicted, &self.evicted);
        remove(&mut self.roster.clusters.lock(), &self.cluster, is_this);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;
    use crate::net::budget::{Budget, Capacity, Extras};

    fn id(namespace: &str, number: usize) -> ClusterId {
        ClusterId::parse(&format!("capi/{namespace}/c{number}")).unwrap()
    }

    /// The chart's budget.
    fn budget() -> Budget {
        let extras = Extras { threads: 4, has_agents: true, document_bytes: 64 << 20 };
        Budget::with_extras(
            Capacity { memory: 512 << 20, descriptors: 1 << 20 },
            &Limits::default(),
            extras,
        )
    }

    #[test]
    fn the_charts_budget_has_room_for_two_thousand_clusters_with_two_agents_each() {
        let roster = Roster::new(budget().tunnels);
        let places = Vec::from_iter((0..4000).map(|n| roster.admit(&id("a", n / 2)).unwrap()));
        assert!(places.iter().all(|place| !place.evicted.is_cancelled()));
    }

    #[test]
    fn when_it_is_full_second_tunnels_go_first_and_then_the_largest_namespaces() {
        let budget = budget();
        let roster = Roster::new(budget.tunnels.clone());
        let mut places = Vec::new();
        for n in 0.. {
            let Ok(first) = roster.admit(&id("a", n)) else { break };
            places.extend([Ok(first), roster.admit(&id("a", n))].into_iter().flatten());
        }
        assert!(roster.clusters.lock().values().all(|tunnels| tunnels.len() == 1));
        let ceiling = roster.clusters.lock().len();
        assert!(roster.admit(&id("a", 0)).err().unwrap().contains("limits.memoryBudget"));
        let request =
            budget.caller_on_cluster(&[1; 32], &id("a", 0)).charge(8 << 20, Need::NewWork);
        drop(request.unwrap());

        let others = Vec::from_iter((0..).map_while(|n| roster.admit(&id("b", n)).ok()));
        assert_eq!(others.len(), ceiling / 2);
        drop((places, others));
        assert_eq!((budget.shared.used(), roster.clusters.lock().len()), (0, 0));
    }
}
