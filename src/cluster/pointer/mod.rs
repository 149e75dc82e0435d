//! Pointers: the objects by which a controller reaches a cluster through the proxy.

mod forms;
mod originals;

use http::Uri;

pub use forms::{PointerKind, kinds, render};
pub use originals::replaced_by;

use crate::config::Form;
use crate::model::{ClusterId, Labels, Restrictions};

pub const USUAL_DIGITS: usize = 12;
pub const UNKNOWN_RESTRICTIONS: &str = "the cluster's restrictions are not known, so a pointer would \
    lack them; its Secret cannot be read, or they are over 64 KiB";

/// How a reader reaches the proxy. It is the same for every cluster.
pub struct PointerReader {
    pub address: Uri,
    pub tls_server_name: Option<String>,
    pub ca: Option<String>,
    pub ca_file: Option<String>,
    pub token_file: String,
    /// The ServiceAccount whose token Flux sends in place of its own.
    pub service_account: Option<String>,
}

/// One cluster, and the place of the objects that will point at it.
pub struct Pointer {
    pub id: ClusterId,
    pub server: String,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub restrictions: Restrictions,
}

impl PointerReader {
    pub fn server_by_path(&self, id: &ClusterId) -> String {
        format!("{}/clusters/{id}", self.address.to_string().trim_end_matches('/'))
    }

    /// `host` is the cluster's, if the proxy has host routing.
    pub fn server_by_host(&self, host: Option<&str>) -> Result<String, &'static str> {
        let host = host.ok_or("the proxy has no hostRouting.domain, which this needs")?;
        let port = self.address.port().map(|port| format!(":{port}")).unwrap_or_default();
        Ok(format!("https://{host}{port}"))
    }
}

/// A pointer's name: the cluster's host label, with only this many of the 32 digits of its hash.
pub fn name(form: Form, id: &ClusterId, digits: usize) -> String {
    let mut name = id.host_label();
    name.truncate(name.len() - 32 + digits);
    // The form argocd has a Secret with the plain name, and may share the namespace.
    if form == Form::MulticlusterRuntime { name + "-runtime" } else { name }
}

/// Removes the labels by which another controller would take the copy for its own.
pub fn portable(mut labels: Labels) -> Labels {
    const OWNERS: [&str; 6] = [
        "fleetgate.dev",
        "app.kubernetes.io",
        "argocd.argoproj.io",
        "toolkit.fluxcd.io",
        "cluster.x-k8s.io",
        "helm.sh",
    ];
    let is_owned = |prefix: &str| OWNERS.iter().any(|owner| prefix.ends_with(owner));
    labels.retain(|key, _| !key.split_once('/').is_some_and(|(prefix, _)| is_owned(prefix)));
    labels
}
