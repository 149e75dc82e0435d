//! Whether a custom resource is installed, and in which version.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::api::{ApiResource, GroupVersionKind};

use super::{CallError, Management};

impl Management {
    /// The best served version, or `None` if the resource is surely not installed.
    ///
    /// This asks for the group by name. An API server that is starting answers that with 503, whereas
    /// its list of all groups is simply short of those that it has not loaded yet.
    pub async fn discover(
        &self,
        group: &str,
        plural: &str,
    ) -> Result<Option<ApiResource>, CallError> {
        let versions = async {
            let request = http::Request::get(format!("/apis/{group}")).body(Vec::new());
            self.client.request::<APIGroup>(request.map_err(kube::Error::HttpError)?).await
        };
        let versions = match self.call(versions).await {
            Err(error) if error.code == Some(404) => return Ok(None),
            outcome => outcome?,
        };
        for version in versions.preferred_version.iter().chain(&versions.versions) {
            let served =
                self.call(self.client.list_api_group_resources(&version.group_version)).await?;
            if let Some(found) = served.resources.iter().find(|resource| resource.name == plural) {
                let kind = GroupVersionKind::gvk(group, &version.version, &found.kind);
                return Ok(Some(ApiResource::from_gvk_with_plural(&kind, plural)));
            }
        }
        Ok(None)
    }
}
