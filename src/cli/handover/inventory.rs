//! A live copy of the management cluster's objects that a hand-over depends on. Waiting on it costs
//! the API server nothing, however large the fleet.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::future::{pending, ready};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cli::Fallible;
use crate::model::{Labels, names};
use crate::net::management::{CallError, Management, Watch, WatchProgress};
use crate::util::json::{each, text};

const POLL: Duration = Duration::from_millis(100);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchedKind {
    pub kind: &'static str,
    pub group: &'static str,
    /// A label selector, or nothing for every object.
    pub selector: &'static str,
}

/// Finds objects by a key, so that checking one cluster does not read the objects of all the others.
pub struct ObjectIndex {
    pub name: &'static str,
    /// An object with no key is left out.
    pub key_of: fn(&Stored) -> Option<String>,
}

#[derive(Clone, derive_more::Deref)]
pub struct Stored {
    pub kind: &'static WatchedKind,
    #[deref(forward)]
    body: Rc<Value>,
}

pub struct Inventory {
    pub management: Management,
    kinds: RefCell<BTreeMap<&'static WatchedKind, KindState>>,
    /// What [`Self::list_once`] has read, by its kind and namespace.
    lists: RefCell<BTreeMap<(&'static WatchedKind, String), Vec<Stored>>>,
}

#[derive(Default)]
struct KindState {
    objects: BTreeMap<(String, String), Stored>,
    /// Each index that has been used since the last change, by its name.
    indexes: HashMap<&'static str, HashMap<String, Vec<Stored>>>,
    is_listed: bool,
    fault: Option<String>,
}

impl WatchedKind {
    pub const fn new(kind: &'static str, group: &'static str) -> Self {
        Self { kind, group, selector: "" }
    }

    fn in_core_group(&self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, "v1", self.kind))
    }

    /// As kubectl takes it.
    pub fn resource(&self) -> String {
        format!("{}.{}", self.in_core_group().plural, self.group).trim_end_matches('.').into()
    }
}

impl Inventory {
    pub fn new(management: Management) -> Self {
        Self { management, kinds: RefCell::default(), lists: RefCell::default() }
    }

    /// Runs `work` once every kind has been listed, and keeps them current meanwhile.
    pub async fn while_following<T>(
        &self,
        kinds: &[&'static WatchedKind],
        work: impl Future<Output = Fallible<T>>,
    ) -> Fallible<T> {
        self.kinds.borrow_mut().extend(kinds.iter().map(|kind| (*kind, KindState::default())));
        let listed_and_worked = async {
            while self.unlisted().is_some() {
                if let Some(fault) = self.kinds.borrow().values().find_map(|it| it.fault.clone()) {
                    return Err(format!("{fault}; nothing was changed").into());
                }
                sleep(POLL / 10).await;
            }
            work.await
        };
        tokio::select! {
            outcome = listed_and_worked => outcome,
            _ = join_all(kinds.iter().map(|kind| self.follow(kind))) => pending().await,
        }
    }

    pub fn all(&self, kind: &'static WatchedKind) -> Vec<Stored> {
        self.kinds
            .borrow()
            .get(kind)
            .into_iter()
            .flat_map(|it| it.objects.values())
            .cloned()
            .collect()
    }

    pub fn find(&self, kind: &'static WatchedKind, index: &ObjectIndex, key: &str) -> Vec<Stored> {
        let mut kinds = self.kinds.borrow_mut();
        let Some(KindState { objects, indexes, .. }) = kinds.get_mut(kind) else {
            return Vec::new();
        };
        let by_key = indexes.entry(index.name).or_insert_with(|| {
            let mut by_key = HashMap::<_, Vec<_>>::new();
            for (key, object) in objects.values().filter_map(|it| Some(((index.key_of)(it)?, it))) {
                by_key.entry(key).or_default().push(object.clone());
            }
            by_key
        });
        by_key.get(key).cloned().unwrap_or_default()
    }

    pub fn get(&self, kind: &'static WatchedKind, namespace: &str, name: &str) -> Option<Stored> {
        self.kinds.borrow().get(kind)?.objects.get(&(namespace.into(), name.into())).cloned()
    }

    /// Waits until `check` passes on a current copy. Its error says what is still awaited.
    pub async fn until<T>(
        &self,
        limit: Duration,
        check: impl Fn() -> Result<T, String>,
    ) -> Fallible<T> {
        let deadline = Instant::now() + limit;
        loop {
            match self.unlisted().map_or_else(&check, Err) {
                Ok(value) => return Ok(value),
                Err(cause) if Instant::now() >= deadline => {
                    return Err(format!("after {limit:?}, {cause}").into());
                }
                Err(_) => sleep(POLL).await,
            }
        }
    }

    /// The objects of a kind that is not followed, in one namespace or, if that is empty, in all.
    pub async fn list_once(
        &self,
        kind: &'static WatchedKind,
        namespace: &str,
    ) -> Result<Vec<Stored>, CallError> {
        let key = (kind, namespace.to_owned());
        if let Some(known) = self.lists.borrow().get(&key) {
            return Ok(known.clone());
        }
        let mut objects = Vec::new();
        if let Some(api) = self.api(kind, namespace).await? {
            let list = self.management.call(api.list(&ListParams::default())).await?;
            objects.extend(list.into_iter().map(|object| Stored::new(kind, &object)));
        }
        self.lists.borrow_mut().insert(key, objects.clone());
        Ok(objects)
    }

    /// Makes [`Self::list_once`] read anew.
    pub fn forget_lists(&self) {
        self.lists.borrow_mut().clear();
    }

    /// `None` if the kind is not installed.
    pub async fn api(
        &self,
        kind: &WatchedKind,
        namespace: &str,
    ) -> Result<Option<Api<DynamicObject>>, CallError> {
        let resource = match kind.group {
            "" => Some(kind.in_core_group()),
            group => self.management.discover(group, &kind.in_core_group().plural).await?,
        };
        let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
        Ok(resource.map(|it| self.management.api(&it.api_version, &it.kind, namespace)))
    }

    fn unlisted(&self) -> Option<String> {
        let kinds = self.kinds.borrow();
        let (kind, state) = kinds.iter().find(|(_, state)| !state.is_listed)?;
        Some(state.fault.clone().unwrap_or_else(|| format!("{} are being listed", kind.resource())))
    }

    async fn follow(&self, kind: &'static WatchedKind) {
        let report = |progress| {
            self.kinds.borrow_mut().entry(kind).or_default().apply(kind, progress);
            ready(())
        };
        let failure = match self.api(kind, "").await {
            Ok(Some(api)) => {
                let (management, selector) = (&self.management, kind.selector);
                Watch { management, api: &api, selector, report }.run().await
            }
            Ok(None) => return report(WatchProgress::Listed).await,
            Err(error) => error,
        };
        report(WatchProgress::Failed(failure)).await;
    }
}

impl KindState {
    fn apply(&mut self, kind: &'static WatchedKind, progress: WatchProgress<DynamicObject>) {
        let key = |object: &Stored| (object.namespace().to_owned(), object.name().to_owned());
        self.indexes.clear();
        match progress {
            WatchProgress::Listing => (self.objects, self.is_listed) = (BTreeMap::new(), false),
            WatchProgress::Listed => (self.is_listed, self.fault) = (true, None),
            WatchProgress::Watching => {}
            WatchProgress::Failed(error) => {
                self.is_listed = false;
                self.fault = Some(format!("{} cannot be read: {error}", kind.resource()));
            }
            WatchProgress::Present(object) => {
                let object = Stored::new(kind, &object);
                self.objects.insert(key(&object), object);
            }
            WatchProgress::Deleted(object) => {
                drop(self.objects.remove(&key(&Stored::new(kind, &object))))
            }
        }
    }
}

impl Stored {
    fn new(kind: &'static WatchedKind, object: &DynamicObject) -> Self {
        let mut body = json!(object);
        body["metadata"]["managedFields"].take();
        Self { kind, body: body.into() }
    }

    pub fn name(&self) -> &str {
        text(&self["metadata"]["name"])
    }

    /// Empty if it has none.
    pub fn namespace(&self) -> &str {
        text(&self["metadata"]["namespace"])
    }

    pub fn labels(&self) -> Labels {
        Labels::deserialize(&self["metadata"]["labels"]).unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    /// The value at a JSON pointer, or null.
    pub fn at(&self, path: &str) -> &Value {
        self.pointer(path).unwrap_or(&Value::Null)
    }

    pub fn is_terminating(&self) -> bool {
        self["metadata"]["deletionTimestamp"].is_string()
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        each(&self["metadata"]["ownerReferences"]).any(|it| it["uid"] == owner["metadata"]["uid"])
    }

    pub fn points_at(&self) -> Option<&str> {
        self.annotation(names::POINTS_AT)
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace().is_empty() { "" } else { "/" };
        write!(f, "{} {}{separator}{}", self.kind.kind, self.namespace(), self.name())
    }
}
