//! Whether a fleet manager's custom resource is installed, and in which version.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::api::{ApiResource, GroupVersionKind};

use crate::control::source::manager::CustomResource;
use crate::net::management::{CallError, Management};

/// The best served version, or `None` if the resource is surely not installed.
///
/// This asks for the group by name. An API server that is starting answers that with 503, whereas
/// its list of all groups is simply short of those that it has not loaded yet.
pub async fn discover(
    management: &Management,
    wanted: &CustomResource,
) -> Result<Option<ApiResource>, CallError> {
    let client = &management.client;
    let group = async {
        let request = http::Request::get(format!("/apis/{}", wanted.group)).body(Vec::new());
        client.request::<APIGroup>(request.map_err(kube::Error::HttpError)?).await
    };
    let group = match management.call(group).await {
        Err(error) if error.code == Some(404) => return Ok(None),
        outcome => outcome?,
    };
    for version in group.preferred_version.iter().chain(&group.versions) {
        let served =
            management.call(client.list_api_group_resources(&version.group_version)).await?;
        if served.resources.iter().any(|resource| resource.name == wanted.plural) {
            let kind = GroupVersionKind::gvk(wanted.group, &version.version, wanted.kind);
            return Ok(Some(ApiResource::from_gvk_with_plural(&kind, wanted.plural)));
        }
    }
    Ok(None)
}
