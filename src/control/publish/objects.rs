//! Reading and writing pointers in the management cluster.
//!
//! Every write names the version that it was planned from, so none can land on an object that has
//! changed hands meanwhile.

use std::convert::Infallible;
use std::fmt;
use std::time::Duration;

use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, PostParams,
    Preconditions,
};
use serde_json::Value;
use tokio::time::sleep;

use super::plan::pointer_name;
use crate::cluster::pointer::{self, Kind};
use crate::config::{PublishConfig, Target};
use crate::model::{ClusterId, names};
use crate::net::management::{CallError, Management, Progress, Watch};

const MANAGER: &str = "fleetgate-publish";
/// How often to look for a CRD that is not installed.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

/// One watch: a target's objects of one kind, in one namespace or in all.
pub struct Collection {
    pub target: Target,
    pub kind: &'static Kind,
    pub namespace: Option<String>,
}

/// The objects of one kind in one namespace.
pub struct Objects<'a> {
    management: &'a Management,
    api: Api<DynamicObject>,
}

impl Collection {
    pub fn all(config: &PublishConfig) -> Vec<Self> {
        let mut all = Vec::new();
        for target in &config.targets {
            for namespace in target.pointer_namespaces() {
                let of = |kind| Self { target: target.clone(), kind, namespace: namespace.clone() };
                all.extend(pointer::kinds(target.form).iter().map(of));
            }
        }
        all
    }

    /// The namespace and name of the object that points at this cluster.
    pub fn place_of(&self, id: &ClusterId) -> (String, String) {
        let name = pointer_name(self.target.form, id) + self.kind.suffix;
        (self.target.pointer_namespace(id.namespace()), name)
    }

    /// Only objects with the target's label are read, so no cluster's own Secret is.
    pub async fn follow<F: Future<Output = ()>>(
        &self,
        management: &Management,
        report: impl Fn(Progress<DynamicObject>) -> F,
    ) -> Infallible {
        let api = &Objects::new(management, self.kind, self.namespace.as_deref()).api;
        let selector = &format!("{}={}", names::TARGET, self.target.name);
        loop {
            let not_served = Watch { management, api, selector, report: &report }.run().await;
            report(Progress::Failed(not_served)).await;
            sleep(DISCOVERY_INTERVAL).await;
        }
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_deref().unwrap_or("*");
        write!(f, "{}s {namespace} of {}", self.kind.kind, self.target.name)
    }
}

impl<'a> Objects<'a> {
    pub fn new(management: &'a Management, kind: &Kind, namespace: Option<&str>) -> Self {
        let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
        let resource = &ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind.kind));
        let client = management.client.clone();
        let api = match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, resource),
            None => Api::all_with(client, resource),
        };
        Self { management, api }
    }

    /// Reads only metadata, since the name may be that of a Secret with a credential.
    pub async fn metadata(&self, name: &str) -> Result<Option<ObjectMeta>, CallError> {
        let found = self.management.call(self.api.get_metadata_opt(name)).await?;
        Ok(found.map(|object| object.metadata))
    }

    /// Creates the object if there is no `old`, and otherwise replaces that.
    pub async fn write(&self, old: Option<&Value>, new: &Value) -> Result<(), CallError> {
        let parameters = &PostParams { field_manager: Some(MANAGER.into()), dry_run: false };
        let name = new["metadata"]["name"].as_str().unwrap_or_default();
        let is_same_but_for_status = |old: &Value| {
            let mut fields = new.as_object().into_iter().flatten();
            fields.all(|(key, value)| key == "status" || old[key] == *value)
        };
        let write = async {
            let mut stored = match old {
                None => self.api.create(parameters, &typed(new)?).await?,
                Some(old) if is_same_but_for_status(old) => typed(old)?,
                Some(_) => self.api.replace(name, parameters, &typed(new)?).await?,
            };
            if new.get("status").is_some_and(|status| *status != stored.data["status"]) {
                stored.data["status"] = new["status"].clone();
                self.api.replace_status(name, parameters, &stored).await?;
            }
            Ok(())
        };
        self.management.call(write).await
    }

    pub async fn delete(&self, object: &Value) -> Result<(), CallError> {
        let text = |field: &str| object["metadata"][field].as_str().map(String::from);
        let preconditions =
            Preconditions { uid: text("uid"), resource_version: text("resourceVersion") };
        // Sveltos uninstalls from a cluster that it sees terminating, as foreground deletion shows it.
        let parameters = DeleteParams::background().preconditions(preconditions);
        let name = text("name").unwrap_or_default();
        self.management.call(self.api.delete(&name, &parameters)).await.map(drop)
    }
}

/// The cluster that an object points at, if it says that it was published for `target`.
pub fn published_for(target: &Target, metadata: &ObjectMeta) -> Option<ClusterId> {
    let is_labelled = metadata.labels.as_ref()?.get(names::TARGET)? == &target.name;
    ClusterId::parse(metadata.annotations.as_ref()?.get(names::POINTS_AT)?)
        .ok()
        .filter(|_| is_labelled)
}

fn typed(object: &Value) -> kube::Result<DynamicObject> {
    serde_json::from_value(object.clone()).map_err(kube::Error::SerdeError)
}
