//! What the publisher has been told of the clusters, of its pointers and of the CA.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use kube::api::DynamicObject;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::fleet::{News, WatchedScope};
use super::objects::{Collection, published_for};
use super::watches::ViewEvent;
use crate::config::{Form, PublishConfig, PublishTarget};
use crate::model::{ClusterId, Status, WarningReason};
use crate::net::management::WatchProgress;

pub struct FleetView {
    scopes: Vec<(InputHealth, WatchedScope, HashMap<ClusterId, Rc<Status>>)>,
    collections: Vec<(InputHealth, Collection, Pointers)>,
    ca_health: InputHealth,
    /// The last bundle that could be read, if `proxy.caFile` is set. It is `None` until then.
    ca: Option<Option<Rc<str>>>,
}

struct InputHealth {
    name: String,
    /// `None` until the watch has first worked or failed.
    outcome: Option<Result<(), String>>,
}

#[derive(Default)]
struct Pointers {
    /// `None` until the first list has ended.
    known: Option<ByName>,
    /// What a list in progress has found.
    listed: Option<ByName>,
}

/// Each object, with its cluster, by its namespace and name.
type ByName = HashMap<(String, String), (ClusterId, Rc<Value>)>;

/// What an event has changed.
pub enum Change {
    Clusters(Vec<ClusterId>),
    /// A watch's health, or something else that concerns every cluster.
    Everything,
}

/// One cluster's part of the view.
pub struct ViewSnapshot<'a> {
    /// `None` unless the proxy has a current one, and shows it.
    pub status: Option<Rc<Status>>,
    /// The watch that would report the cluster is not working, or the CA has not been read.
    pub is_blind: bool,
    pub ca: Option<Rc<str>>,
    /// The targets that select the cluster, or have a pointer at it.
    pub targets: Vec<TargetView<'a>>,
    /// A Sveltos target may have a pointer at it that is not known yet.
    pub is_any_sveltos_unlisted: bool,
}

pub struct TargetView<'a> {
    pub target: &'a PublishTarget,
    pub is_selected: bool,
    /// An entry for each of the form's kinds, or `None` if those have not been listed.
    pub objects: Option<Vec<Option<Rc<Value>>>>,
}

impl FleetView {
    pub fn new(config: &PublishConfig) -> Self {
        let scope = |scope: WatchedScope| (InputHealth::new(&scope), scope, HashMap::new());
        let collection = |it: Collection| (InputHealth::new(&it), it, Pointers::default());
        Self {
            scopes: WatchedScope::all(config).into_iter().map(scope).collect(),
            collections: Collection::all(config).into_iter().map(collection).collect(),
            ca_health: InputHealth::new(&"proxy.caFile"),
            ca: None,
        }
    }

    pub fn apply(&mut self, event: ViewEvent) -> Change {
        match event {
            ViewEvent::Fleet(index, news) => self.apply_news(index, news),
            ViewEvent::Pointers(index, progress) => self.apply_progress(index, *progress),
            ViewEvent::Ca(Err(cause)) => self.ca_health.set(Err(cause.to_string())),
            ViewEvent::Ca(Ok(ca)) => {
                let change = self.ca_health.set(Ok(()));
                let ca = Some(ca.map(Rc::from));
                let is_same = std::mem::replace(&mut self.ca, ca) == self.ca;
                if is_same { change } else { Change::Everything }
            }
        }
    }

    /// Every cluster that has a status or a pointer.
    pub fn ids(&self) -> BTreeSet<ClusterId> {
        let with_status = self.scopes.iter().flat_map(|(.., statuses)| statuses.keys());
        let objects = self.collections.iter().flat_map(|(.., pointers)| &pointers.known);
        with_status.chain(objects.flat_map(HashMap::values).map(|(id, _)| id)).cloned().collect()
    }

    pub fn snapshot<'a>(&self, config: &'a PublishConfig, id: &ClusterId) -> ViewSnapshot<'a> {
        let scope = self.scopes.iter().find(|(_, scope, _)| scope.covers(id));
        let is_blind = self.ca.is_none() || scope.is_some_and(|(health, ..)| !health.is_up());
        let status = scope.and_then(|(.., statuses)| statuses.get(id));
        let status = status.filter(|status| !is_blind && is_current(status)).cloned();
        let view = |target: &'a PublishTarget| {
            let matches = |status: &Rc<Status>| target.label_selector.matches(&status.labels);
            let is_selected = target.trusts(id) && status.as_ref().is_some_and(matches);
            let view = TargetView { target, is_selected, objects: self.objects(target, id) };
            (is_selected || view.has_pointer()).then_some(view)
        };
        let is_unlisted = |target: &PublishTarget| {
            target.form == Form::Sveltos && self.objects(target, id).is_none()
        };
        ViewSnapshot {
            is_blind,
            ca: self.ca.clone().flatten(),
            targets: config.targets.iter().filter_map(view).collect(),
            is_any_sveltos_unlisted: config.targets.iter().any(is_unlisted),
            status,
        }
    }

    /// Each watch's name, and whether it works.
    pub fn watches(&self) -> impl Iterator<Item = (&str, bool)> {
        self.healths().map(|health| (&*health.name, health.is_up()))
    }

    pub fn has_tried_all(&self) -> bool {
        self.healths().all(|health| health.outcome.is_some())
    }

    pub fn faults(&self) -> impl Iterator<Item = String> {
        self.healths().filter_map(|InputHealth { name, outcome }| {
            Some(format!("cannot read {name}: {}", outcome.as_ref()?.as_ref().err()?))
        })
    }

    fn healths(&self) -> impl Iterator<Item = &InputHealth> {
        let of_scopes = self.scopes.iter().map(|(health, ..)| health);
        of_scopes.chain(self.collections.iter().map(|(health, ..)| health)).chain([&self.ca_health])
    }

    fn objects(&self, target: &PublishTarget, id: &ClusterId) -> Option<Vec<Option<Rc<Value>>>> {
        let namespace = target.pointer_namespace(id.namespace());
        let of_pointer = self.collections.iter().filter(|(_, collection, _)| {
            collection.target.name == target.name
                && collection.namespace.as_ref().is_none_or(|its| *its == namespace)
        });
        let object = |(_, collection, pointers): &(_, Collection, Pointers)| {
            let found = pointers.known.as_ref()?.get(&collection.name_for(id));
            Some(found.filter(|(its, _)| its == id).map(|(_, object)| object.clone()))
        };
        of_pointer.map(object).collect()
    }

    fn apply_news(&mut self, index: usize, news: News) -> Change {
        let (health, _, statuses) = &mut self.scopes[index];
        let keyed = |status: Status| Some((ClusterId::parse(&status.id).ok()?, Rc::new(status)));
        match news {
            News::Failed(cause) => health.set(Err(cause)),
            News::All(all) => {
                *statuses = all.into_iter().filter_map(keyed).collect();
                health.set(Ok(()));
                Change::Everything
            }
            News::Changed(status) => {
                let entry = keyed(*status);
                statuses.extend(entry.clone());
                Change::Clusters(entry.into_iter().map(|(id, _)| id).collect())
            }
            News::OutOfSight(status) => {
                let entry = statuses.remove_entry(&*status.id);
                Change::Clusters(entry.into_iter().map(|(id, _)| id).collect())
            }
        }
    }

    fn apply_progress(&mut self, index: usize, progress: WatchProgress<DynamicObject>) -> Change {
        let (health, collection, pointers) = &mut self.collections[index];
        let (mut object, exists) = match progress {
            WatchProgress::Present(object) => (object, true),
            WatchProgress::Deleted(object) => (object, false),
            WatchProgress::Failed(error) => return health.set(Err(error.to_string())),
            WatchProgress::Watching => return health.set(Ok(())),
            WatchProgress::Listing => {
                pointers.listed = Some(ByName::new());
                return Change::Clusters(Vec::new());
            }
            WatchProgress::Listed => {
                // A later list does not clear a fault, since the watch after it may fail again.
                if std::mem::replace(&mut pointers.known, pointers.listed.take()).is_none() {
                    health.set(Ok(()));
                }
                return Change::Everything;
            }
        };
        let metadata = &mut object.metadata;
        // A write that leaves these out keeps the server's.
        metadata.managed_fields = None;
        let key = (
            metadata.namespace.clone().unwrap_or_default(),
            metadata.name.clone().unwrap_or_default(),
        );
        // A copy under another name has the same label and annotation, and is somebody else's.
        let id = published_for(&collection.target.name, metadata)
            .filter(|id| exists && collection.name_for(id) == key);
        // The items of a list do not say their kind.
        let mut object = json!(object);
        object["apiVersion"] = collection.kind.api_version.into();
        object["kind"] = collection.kind.kind.into();

        let is_listing = pointers.listed.is_some();
        let objects =
            pointers.listed.as_mut().unwrap_or_else(|| pointers.known.get_or_insert_default());
        let former = objects.remove(&key).map(|(id, _)| id);
        objects.extend(id.clone().map(|id| (key, (id, Rc::new(object)))));
        Change::Clusters(former.into_iter().chain(id).filter(|_| !is_listing).collect())
    }
}

impl TargetView<'_> {
    pub fn existing(&self) -> impl DoubleEndedIterator<Item = &Rc<Value>> {
        self.objects.iter().flatten().flatten()
    }

    pub fn has_finalizer(&self) -> bool {
        self.existing().any(|object| object["metadata"].get("finalizers").is_some())
    }

    pub fn has_pointer(&self) -> bool {
        self.existing().next().is_some()
    }
}

impl InputHealth {
    fn new(name: &impl ToString) -> Self {
        Self { name: name.to_string(), outcome: None }
    }

    fn is_up(&self) -> bool {
        self.outcome == Some(Ok(()))
    }

    fn set(&mut self, outcome: Result<(), String>) -> Change {
        let was_up = self.is_up();
        match (&self.outcome, &outcome) {
            (Some(former), _) if *former == outcome => {}
            (_, Err(error)) => warn!(watch = self.name, error, "cannot read; retrying"),
            (_, Ok(())) => info!(watch = self.name, "watching"),
        }
        self.outcome = Some(outcome);
        if self.is_up() == was_up { Change::Clusters(Vec::new()) } else { Change::Everything }
    }
}

/// A replica that cannot see a cluster's source may have labels that are out of date.
pub fn is_current(status: &Status) -> bool {
    status.warnings.iter().all(|warning| warning.reason != WarningReason::SourceDown)
}
