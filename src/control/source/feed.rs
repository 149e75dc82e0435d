//! Watches on the management cluster. Each object is reduced at once to the few fields that the
//! catalog keeps.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use kube::api::{Api, ApiResource, DynamicObject, ObjectMeta, PartialObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::manager::{self, CustomResource, Enrolment, UntypedObject};
use crate::config::Sources;
use crate::net::management::{CallError, Management, Origin, Watch, WatchProgress, version_of};
use crate::util::backoff::Backoff;

/// One watch: a kind of object, in one namespace or in all.
pub struct Feed {
    pub index: usize,
    /// The watched resource, or `None` for Secrets.
    pub resource: Option<&'static CustomResource>,
    pub namespace: Option<String>,
    context: Arc<FeedContext>,
}

pub enum SourceEvent {
    /// A full list begins. An object counts as deleted only if the list ends without it.
    Listing,
    /// `is_watched` is false for a resource that is not installed, and so has nothing to list.
    Listed { is_watched: bool },
    /// A watch is open, and has not failed at once.
    Watching,
    /// A call failed for this reason, and will be tried again.
    Failed(String),
    Seen {
        namespace: String,
        name: String,
        /// `None` if the object was deleted.
        version: Option<String>,
        enrolments: Vec<Enrolment>,
    },
}

pub struct FeedContext {
    pub management: Management,
    pub sources: Sources,
    pub discovery_interval: Duration,
    pub events: mpsc::Sender<(usize, SourceEvent)>,
}

/// The watches that the context's sources need.
pub fn plan(context: &Arc<FeedContext>) -> Vec<Feed> {
    let sources = &context.sources;
    let mut scopes = vec![(None, sources.secret_namespaces())];
    for resource in manager::CUSTOM_RESOURCES {
        if let Some(scope) = (resource.scope)(sources) {
            let mut namespaces = scope.namespaces.named().to_vec();
            namespaces.retain(|_| resource.namespaced);
            namespaces.sort();
            namespaces.dedup();
            scopes.push((Some(resource), namespaces));
        }
    }
    let mut feeds = Vec::new();
    for (resource, namespaces) in scopes {
        let everywhere = namespaces.is_empty().then_some(None);
        for namespace in namespaces.into_iter().map(Some).chain(everywhere) {
            feeds.push(Feed { index: feeds.len(), resource, namespace, context: context.clone() });
        }
    }
    feeds
}

impl Feed {
    pub async fn run(self: Arc<Self>) {
        match self.resource {
            Some(resource) => self.follow_custom(resource).await,
            None => self.follow_secrets().await,
        }
    }

    /// Watches only the Secrets' metadata, since a management cluster has gigabytes of unrelated
    /// ones.
    async fn follow_secrets(&self) {
        let client = self.context.management.client.clone();
        let api: Api<PartialObjectMeta<Secret>> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let kind = ApiResource::erase::<Secret>(&());
        loop {
            let not_found = self.watch(&api, &kind, |secret| (secret.metadata, Value::Null)).await;
            self.fail(&not_found).await;
            tokio::time::sleep(self.context.discovery_interval).await;
        }
    }

    async fn follow_custom(&self, resource: &CustomResource) {
        let name = format!("{}.{}", resource.plural, resource.group);
        let mut backoff = Backoff::new(Duration::from_millis(250), self.context.discovery_interval);
        let mut known_missing = false;
        loop {
            match self.context.management.discover(resource.group, resource.plural).await {
                Ok(Some(kind)) => {
                    info!(resource = name, version = kind.version, "watching");
                    let client = self.context.management.client.clone();
                    let api = match &self.namespace {
                        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
                        None => Api::all_with(client, &kind),
                    };
                    let split = |object: DynamicObject| (object.metadata, object.data);
                    // A 404 marks the source as down. Its clusters are removed only once discovery
                    // confirms that the CRD is gone.
                    let not_found = self.watch(&api, &kind, split).await;
                    self.send(SourceEvent::Failed(self.describe(&not_found))).await;
                    known_missing = false;
                    backoff.reset();
                }
                Ok(None) => {
                    if !std::mem::replace(&mut known_missing, true) {
                        info!(resource = name, "not installed; it is picked up when it appears");
                    }
                    self.send(SourceEvent::Listing).await;
                    self.send(SourceEvent::Listed { is_watched: false }).await;
                }
                Err(error) => self.fail(&error).await,
            }
            backoff.wait().await;
        }
    }

    /// Returns once the resource is no longer served. `split` gives an object's metadata and body.
    async fn watch<K: kube::Resource + Clone + Debug + DeserializeOwned>(
        &self,
        api: &Api<K>,
        kind: &ApiResource,
        split: fn(K) -> (ObjectMeta, Value),
    ) -> CallError {
        let report = |progress| async move {
            let event = match progress {
                WatchProgress::Listing => SourceEvent::Listing,
                WatchProgress::Listed => SourceEvent::Listed { is_watched: true },
                WatchProgress::Watching => SourceEvent::Watching,
                WatchProgress::Failed(error) => return self.fail(&error).await,
                WatchProgress::Present(object) => self.seen(kind, split(object), true),
                WatchProgress::Deleted(object) => self.seen(kind, split(object), false),
            };
            self.send(event).await;
        };
        Watch { management: &self.context.management, api, selector: "", report }.run().await
    }

    async fn fail(&self, error: &CallError) {
        let (resource, namespace) = (self.plural(), &self.namespace);
        warn!(resource, namespace, error = error.to_string(), "watch failed; retrying");
        self.send(SourceEvent::Failed(self.describe(error))).await;
    }

    fn describe(&self, error: &CallError) -> String {
        format!("cannot watch {}: {error}", self.plural())
    }

    fn plural(&self) -> &'static str {
        self.resource.map_or("secrets", |resource| resource.plural)
    }

    async fn send(&self, event: SourceEvent) {
        // The send cannot fail, since the catalog outlives its feeds.
        let _ = self.context.events.send((self.index, event)).await;
    }

    fn seen(
        &self,
        kind: &ApiResource,
        (meta, body): (ObjectMeta, Value),
        exists: bool,
    ) -> SourceEvent {
        let version = version_of(&meta).filter(|_| exists);
        let origin = version.clone().map(|version| Origin {
            api_version: kind.api_version.clone(),
            kind: kind.kind.clone(),
            namespace: meta.namespace.clone(),
            name: meta.name.clone().unwrap_or_default(),
            version,
        });
        let object = UntypedObject {
            reference: ObjectReference {
                api_version: Some(kind.api_version.clone()),
                kind: Some(kind.kind.clone()),
                namespace: meta.namespace.clone(),
                name: meta.name.clone(),
                uid: meta.uid,
                ..ObjectReference::default()
            },
            namespace: meta.namespace.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            labels: meta.labels.unwrap_or_default(),
            annotations: meta.annotations.unwrap_or_default(),
            body,
        };
        let mut enrolments = match self.resource {
            _ if !exists => Vec::new(),
            Some(resource) => Vec::from_iter(resource.enrol(&object, &self.context.sources)),
            None => manager::enrol_secret(&object, &self.context.sources),
        };
        enrolments.iter_mut().for_each(|enrolment| enrolment.origin.clone_from(&origin));
        let UntypedObject { namespace, name, .. } = object;
        SourceEvent::Seen { namespace, name, version, enrolments }
    }
}
