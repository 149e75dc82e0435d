//! Asking whether an object is still as a watch last showed it. A watch that has gone silent cannot
//! tell, and neither can a comparison of versions, which start again after a restore.

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta};

use super::{CallError, Management};

/// An object of the management cluster, in the version that something was made from.
#[derive(Clone, PartialEq, Eq)]
pub struct Origin {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// What [`version_of`] gave.
    pub version: String,
}

/// What tells one version of an object from another. After a restore, its `resourceVersion` alone
/// may be that of a lost version with other content.
pub fn version_of(metadata: &ObjectMeta) -> Option<String> {
    let writes = metadata.managed_fields.iter().flatten();
    let written_at = writes.filter_map(|write| Some(write.time.as_ref()?.0.as_second())).max();
    let uid = metadata.uid.as_deref().unwrap_or_default();
    Some(format!("{}/{uid}/{}", metadata.resource_version.as_ref()?, written_at.unwrap_or(0)))
}

impl Management {
    /// This lists by name, since the sources' RBAC has `list` for every kind and `get` for one.
    pub async fn is_current(&self, origin: &Origin) -> Result<bool, CallError> {
        let api = self.api(&origin.api_version, &origin.kind, origin.namespace.as_deref());
        let by_name = ListParams::default().fields(&format!("metadata.name={}", origin.name));
        let found = self.call(api.list_metadata(&by_name)).await?.items;
        let mut versions = found.iter().filter_map(|object| version_of(&object.metadata));
        Ok(versions.any(|version| version == origin.version))
    }

    /// The API for a kind, in one namespace or in all.
    pub fn api(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = &ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        }
    }
}
