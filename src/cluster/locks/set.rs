//! Every lock and budget that this replica has read.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use tracing::{info, warn};

use super::deletion_budget::DeletionBudget;
use super::index::ClusterLocks;
use super::lock::Lock;
use super::stored::{BrakeKind, ClusterScope};
use crate::model::{ClusterId, Labels, LockLevel};

/// The locks and budgets that are kept whole for one tenant's namespace. Of any further one, only the
/// name is kept.
const MAX_PER_NAMESPACE: usize = 1000;

#[derive(Default)]
pub struct LockSet {
    /// The namespace whose objects cover every cluster. `None` if `locks` is off.
    own_namespace: Option<String>,
    namespaces: HashMap<String, BTreeMap<(BrakeKind, String), Brake>>,
    /// The watches that have yet to list, by their namespace. An empty one stands for all.
    unlisted: BTreeSet<(String, BrakeKind)>,
    /// The namespaces in which something has changed since [`Self::take_changes`].
    changed: BTreeSet<String>,
    /// Each index that has been made since then, by the addresses of its members.
    indexes: HashMap<Vec<usize>, Arc<ClusterLocks>>,
    /// Whether every watch works.
    pub is_watched: bool,
}

#[derive(Clone)]
pub enum Brake {
    Lock(Arc<Lock>),
    Budget(Arc<DeletionBudget>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BrakeKey {
    pub kind: BrakeKind,
    pub namespace: String,
    pub name: String,
}

impl LockSet {
    pub fn new(own_namespace: &str, watched: &[String]) -> Self {
        let both = |namespace: &String| BrakeKind::BOTH.map(|kind| (namespace.clone(), kind));
        let unlisted = watched.iter().flat_map(both).collect();
        Self { own_namespace: Some(own_namespace.into()), unlisted, ..Self::default() }
    }

    pub fn is_on(&self) -> bool {
        self.own_namespace.is_some()
    }

    pub fn brakes(&self) -> impl Iterator<Item = &Brake> {
        self.namespaces.values().flat_map(BTreeMap::values)
    }

    /// Takes an object that is new or may have changed.
    pub fn put(&mut self, kind: BrakeKind, object: &DynamicObject) {
        let BrakeKey { namespace, name, .. } = BrakeKey::of(kind, object);
        let is_own = self.own_namespace.as_ref() == Some(&namespace);
        let brakes = self.namespaces.entry(namespace.clone()).or_default();
        let key = (kind, name);
        let others = brakes.len() - usize::from(brakes.contains_key(&key));
        let new = Brake::read(kind, object, is_own || others < MAX_PER_NAMESPACE);
        match (brakes.get(&key), &new) {
            (Some(Brake::Lock(old)), Brake::Lock(new)) if old == new => return,
            (Some(Brake::Budget(old)), Brake::Budget(new)) if old.has_terms_of(new) => {
                return old.counts.store(new.counts.load_full());
            }
            _ if new.has_ended(Timestamp::now()) => {
                return self.remove(&BrakeKey { kind, namespace, name: key.1 });
            }
            (_, Brake::Lock(lock)) => {
                info!(lock = lock.status.name, stops = lock.status.summary(), "lock in force");
            }
            _ => {}
        }
        brakes.insert(key, new);
        self.changed.insert(namespace);
    }

    pub fn remove(&mut self, BrakeKey { kind, namespace, name }: &BrakeKey) {
        self.remove_if(namespace, |key, _| key.0 == *kind && key.1 == *name);
    }

    /// Ends a list of one namespace or, if that is empty, of all. What it did not have is gone.
    pub fn set_listed(
        &mut self,
        kind: BrakeKind,
        watched: &str,
        was_seen: impl Fn(&BrakeKey) -> bool,
    ) {
        let covered = self.namespaces.keys().filter(|it| watched.is_empty() || *it == watched);
        for namespace in Vec::from_iter(covered.cloned()) {
            self.remove_if(&namespace, |(its_kind, name), _| {
                let key = BrakeKey { kind, namespace: namespace.clone(), name: name.clone() };
                *its_kind == kind && !was_seen(&key)
            });
        }
        if self.unlisted.remove(&(watched.into(), kind)) {
            self.changed.insert(watched.into());
        }
    }

    /// Drops the locks whose time is over, and returns when the next one's is.
    pub fn expire(&mut self, now: Timestamp) -> Option<Timestamp> {
        for namespace in Vec::from_iter(self.namespaces.keys().cloned()) {
            self.remove_if(&namespace, |_, brake| brake.has_ended(now));
        }
        self.brakes().filter_map(Brake::until).min()
    }

    fn remove_if(
        &mut self,
        namespace: &str,
        is_gone: impl Fn(&(BrakeKind, String), &Brake) -> bool,
    ) {
        let Some(brakes) = self.namespaces.get_mut(namespace) else { return };
        for (_, brake) in brakes.extract_if(.., |key, brake| is_gone(key, brake)) {
            if let Brake::Lock(lock) = brake {
                info!(lock = lock.status.name, "lock lifted");
            }
            self.changed.insert(namespace.into());
        }
        if brakes.is_empty() {
            self.namespaces.remove(namespace);
        }
    }

    /// A test for the clusters that the changes since the last call may concern, unless there were none.
    pub fn take_changes(&mut self) -> Option<impl Fn(&ClusterId) -> bool + use<>> {
        let changed = Some(std::mem::take(&mut self.changed)).filter(|it| !it.is_empty())?;
        self.indexes.clear();
        let is_fleet_wide = changed.iter().any(|namespace| self.covers_fleet(namespace));
        Some(move |id: &ClusterId| is_fleet_wide || changed.contains(id.namespace()))
    }

    pub fn is_fleet_listed(&self) -> bool {
        !self.unlisted.iter().any(|(namespace, _)| self.covers_fleet(namespace))
    }

    pub fn is_all_listed(&self) -> bool {
        self.unlisted.is_empty()
    }

    fn covers_fleet(&self, watched: &str) -> bool {
        watched.is_empty() || self.own_namespace.as_deref() == Some(watched)
    }

    pub fn of_cluster(&mut self, id: &ClusterId, labels: &Labels) -> Arc<ClusterLocks> {
        let concerns_it = |watched: &str| self.covers_fleet(watched) || watched == id.namespace();
        if self.unlisted.iter().any(|(watched, _)| concerns_it(watched)) {
            return Arc::new(ClusterLocks::unknown());
        }
        let own = self.own_namespace.as_deref().filter(|own| *own != id.namespace());
        let namespaces = own.into_iter().chain([id.namespace()]);
        let brakes = namespaces.filter_map(|it| self.namespaces.get(it)).flat_map(BTreeMap::values);
        let (mut locks, mut budgets) = (Vec::new(), Vec::new());
        for brake in brakes.filter(|brake| brake.clusters().covers(id, labels)) {
            match brake {
                Brake::Lock(lock) => locks.push(lock.clone()),
                Brake::Budget(budget) => budgets.push(budget.clone()),
            }
        }
        let addresses = locks.iter().map(|lock| Arc::as_ptr(lock).addr());
        let addresses = addresses.chain(budgets.iter().map(|budget| Arc::as_ptr(budget).addr()));
        let index = self.indexes.entry(addresses.collect());
        index.or_insert_with(|| Arc::new(ClusterLocks::new(locks, budgets))).clone()
    }
}

impl Brake {
    fn read(kind: BrakeKind, object: &DynamicObject, has_room: bool) -> Self {
        let (level, read) = match kind {
            BrakeKind::Lock => (LockLevel::All, Lock::read(object).map(|it| Self::Lock(it.into()))),
            BrakeKind::DeletionBudget => (
                LockLevel::Deletions,
                DeletionBudget::read(object).map(|it| Self::Budget(it.into())),
            ),
        };
        let cause = match read {
            Ok(brake) if has_room => return brake,
            Ok(_) => format!(
                "its namespace had over {MAX_PER_NAMESPACE} locks and budgets, so write it again once there are fewer"
            ),
            Err(error) => format!("its spec cannot be read: {error}"),
        };
        let lock = Lock::in_place_of(object, level, &cause);
        warn!(?kind, name = lock.status.name, cause, "locking all that this object might cover");
        Self::Lock(lock.into())
    }

    fn clusters(&self) -> &ClusterScope {
        match self {
            Self::Lock(lock) => &lock.spec.clusters,
            Self::Budget(budget) => &budget.spec.clusters,
        }
    }

    fn until(&self) -> Option<Timestamp> {
        match self {
            Self::Lock(lock) => lock.spec.until,
            Self::Budget(_) => None,
        }
    }

    fn has_ended(&self, now: Timestamp) -> bool {
        self.until().is_some_and(|until| until <= now)
    }
}

impl BrakeKey {
    pub fn of(kind: BrakeKind, object: &DynamicObject) -> Self {
        Self { kind, namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}
