//! Reading and writing pointers in the management cluster.
//!
//! Every write names the version that it was planned from, so none can land on an object that has
//! changed hands meanwhile.

use std::convert::Infallible;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use derive_more::Display;
use kube::api::{Api, DeleteParams, DynamicObject, ObjectMeta, PostParams, Preconditions};
use serde_json::Value;
use strum::{IntoStaticStr, VariantNames};
use tokio::time::sleep;

use super::fields;
use super::plan::pointer_name;
use crate::cluster::pointer::{self, PointerKind};
use crate::config::{PublishConfig, PublishTarget};
use crate::model::{ClusterId, names};
use crate::net::management::{CallError, Management, Watch, WatchProgress};
use crate::util::json::text;

const MANAGER: &str = "fleetgate-publish";
/// How often to look for a CRD that is not installed.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

/// One watch: a target's objects of one kind, in one namespace or in all.
#[derive(Display)]
#[display("{}s {} of {}", kind.kind, namespace.as_deref().unwrap_or("*"), target.name)]
pub struct Collection {
    pub target: PublishTarget,
    pub kind: &'static PointerKind,
    pub namespace: Option<String>,
}

/// One change to one object.
#[derive(IntoStaticStr, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum PointerChange {
    Create(Value),
    Update { old: Rc<Value>, new: Value },
    Delete { old: Rc<Value>, reason: String },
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
    pub fn name_for(&self, id: &ClusterId) -> (String, String) {
        let name = pointer_name(self.target.form, id) + self.kind.suffix;
        (self.target.pointer_namespace(id.namespace()), name)
    }

    /// Only objects with the target's label are read, so no cluster's own Secret is.
    pub async fn follow<F: Future<Output = ()>>(
        &self,
        management: &Management,
        report: impl Fn(WatchProgress<DynamicObject>) -> F,
    ) -> Infallible {
        let api = &management.api(self.kind.api_version, self.kind.kind, self.namespace.as_deref());
        let selector = &format!("{}={}", names::TARGET, self.target.name);
        loop {
            let not_served = Watch { management, api, selector, report: &report }.run().await;
            report(WatchProgress::Failed(not_served)).await;
            sleep(DISCOVERY_INTERVAL).await;
        }
    }
}

impl PointerChange {
    pub async fn send(&self, management: &Management) -> Result<(), CallError> {
        management.call(self.call(management, false)).await
    }

    /// Asks the server whether it would take the write.
    pub async fn rehearse(&self, management: &Management) -> Result<(), CallError> {
        management.call(self.call(management, true)).await
    }

    async fn call(&self, management: &Management, dry_run: bool) -> kube::Result<()> {
        let (api, name) = locate(management, self.object());
        let parameters = &PostParams { field_manager: Some(MANAGER.into()), dry_run };
        let mut stored = match self {
            Self::Create(new) => api.create(parameters, &typed(new)?).await?,
            Self::Update { old, new } if differ_only_in_status(old, new) => typed(old)?,
            Self::Update { new, .. } => api.replace(name, parameters, &typed(new)?).await?,
            Self::Delete { old, .. } => {
                let ObjectMeta { uid, resource_version, .. } = typed(old)?.metadata;
                let preconditions = Some(Preconditions { uid, resource_version });
                // Foreground deletion would show Sveltos a terminating cluster, and it would uninstall.
                let parameters =
                    DeleteParams { dry_run, preconditions, ..DeleteParams::background() };
                return api.delete(name, &parameters).await.map(drop);
            }
        };
        let status = &self.object()["status"];
        if !dry_run && !status.is_null() && *status != stored.data["status"] {
            stored.data["status"] = status.clone();
            api.replace_status(name, parameters, &stored).await?;
        }
        Ok(())
    }

    fn object(&self) -> &Value {
        match self {
            Self::Create(new) | Self::Update { new, .. } => new,
            Self::Delete { old, .. } => old,
        }
    }
}

impl fmt::Display for PointerChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb: &str = self.into();
        write!(f, "{verb} {}", describe(self.object()))?;
        match self {
            Self::Create(_) => Ok(()),
            Self::Update { old, new } => write!(f, " ({})", fields::differences(old, new)),
            Self::Delete { reason, .. } => write!(f, " ({reason})"),
        }
    }
}

/// Whatever has this object's kind and name now. Only metadata is read, since it may be a Secret
/// with a credential.
pub async fn namesake(
    management: &Management,
    object: &Value,
) -> Result<Option<ObjectMeta>, CallError> {
    let (api, name) = locate(management, object);
    Ok(management.call(api.get_metadata_opt(name)).await?.map(|found| found.metadata))
}

/// An object's kind, namespace and name.
pub fn describe(object: &Value) -> String {
    let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
    format!("{kind} {}/{}", text(&metadata["namespace"]), text(&metadata["name"]))
}

/// The cluster that an object points at, if it says that it was published for `target`.
pub fn published_for(target: &str, metadata: &ObjectMeta) -> Option<ClusterId> {
    let is_labelled = metadata.labels.as_ref()?.get(names::TARGET)? == target;
    let id = metadata.annotations.as_ref()?.get(names::POINTS_AT)?;
    ClusterId::parse(id).ok().filter(|_| is_labelled)
}

fn typed(object: &Value) -> kube::Result<DynamicObject> {
    serde_json::from_value(object.clone()).map_err(kube::Error::SerdeError)
}

fn differ_only_in_status(old: &Value, new: &Value) -> bool {
    new.as_object().into_iter().flatten().all(|(key, value)| key == "status" || old[key] == *value)
}

/// The API for an object's kind and namespace, and its name.
fn locate<'a>(management: &Management, object: &'a Value) -> (Api<DynamicObject>, &'a str) {
    let metadata = &object["metadata"];
    let namespace = Some(text(&metadata["namespace"]));
    let api = management.api(text(&object["apiVersion"]), text(&object["kind"]), namespace);
    (api, text(&metadata["name"]))
}
