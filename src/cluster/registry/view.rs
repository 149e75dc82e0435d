//! A cluster as one thread last saw it.
//!
//! A request clones its thread's view, and reads the spec and the credential from that. It so writes
//! no lock and no reference count that another thread writes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use http::HeaderValue;

use super::generations::GenerationChoice;
use super::{Cluster, Generation, Registry};
use crate::cluster::locks::ClusterLocks;
use crate::cluster::spec::ClusterSpec;

#[derive(derive_more::Deref)]
pub struct ClusterView {
    #[deref(forward)]
    cluster: Arc<Cluster>,
    revision: u64,
    /// The spec when the view was made. [`Cluster::spec`] gives the present one.
    pub seen_spec: Arc<ClusterSpec>,
    /// The locks when the view was made. [`Cluster::locks`] gives the present ones.
    pub seen_locks: Arc<ClusterLocks>,
    /// The generation that a request tries first, unless it must wait for one or be refused.
    pub first_choice: Option<Arc<Generation>>,
    /// The id as a value for `Fleetgate-Cluster`.
    pub header: HeaderValue,
}

impl ClusterView {
    pub fn of(cluster: &Arc<Cluster>) -> Arc<Self> {
        // Read the revision first, so that a change in between makes the view look old.
        let revision = cluster.revision();
        let generations = cluster.generations.view();
        let first_choice = match generations.select(&[]) {
            GenerationChoice::Use(generation) => Some(generation),
            _ => None,
        };
        let header = cluster.id.as_str().try_into().unwrap_or(HeaderValue::from_static(""));
        let (seen_spec, seen_locks) = (generations.latest.clone(), cluster.locks());
        Arc::new(Self {
            cluster: cluster.clone(),
            revision,
            seen_spec,
            seen_locks,
            first_choice,
            header,
        })
    }

    pub fn is_current(&self) -> bool {
        self.revision == self.cluster.revision()
    }

    /// This view, or a new one if the cluster has changed.
    pub fn refreshed(self: Arc<Self>) -> Arc<Self> {
        if self.is_current() { self } else { Self::of(&self.cluster) }
    }
}

impl Cluster {
    /// A number that grows at every change, the cluster's removal included.
    pub fn revision(&self) -> u64 {
        self.revision.load(Acquire)
    }
}

impl Registry {
    /// The calling thread's view of a cluster.
    pub fn view(&self, id: &str) -> Option<Arc<ClusterView>> {
        let mut views = self.views.own().lock();
        if let Some(view) = views.get(id).filter(|view| view.is_current()) {
            return Some(view.clone());
        }
        let view = ClusterView::of(&self.get(id)?);
        // A cluster that was removed meanwhile will never change again, and its id may come back.
        if !view.closed.is_cancelled() {
            views.insert(view.id.clone(), view.clone());
        }
        Some(view)
    }

    /// Drops the calling thread's old views, which keep former credentials and clusters in memory.
    pub fn forget_old_views(&self) {
        self.views.own().lock().retain(|_, view| view.is_current());
    }
}
