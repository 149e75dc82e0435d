//! Connects to the management cluster, by a kubeconfig or as a pod.
//!
//! `KUBECONFIG` and `~/.kube/config` are never consulted, since a proxy must not guess its cluster.

use std::path::Path;

use super::{ClientError, Mounted, OwnContext, endpoint_of};
use crate::cluster::kubeconfig::{Disk, Kubeconfig, MAX_OWN_SIZE};
use crate::config;
use crate::net::management::Management;
use crate::net::tls;
use crate::net::upstream::DialTimeout;
use crate::util::text::BadFile;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} needs a management cluster, and this is not a pod; set management.kubeconfig")]
    Needed(&'static str),
    #[error("management.kubeconfig {0}")]
    Kubeconfig(#[from] BadFile),
    #[error("cannot make a client for the management cluster: {0}")]
    Client(ClientError),
}

/// Returns `None` if there is no kubeconfig, and this is not a pod.
pub async fn connect_management(
    settings: &config::ManagementSettings,
) -> Result<Option<Management>, Error> {
    let timeout = DialTimeout { duration: settings.timeout.get(), name: "management.timeout" };
    let (context, client) = match (&settings.kubeconfig, kube::Config::incluster()) {
        (Some(path), _) => {
            let context = read(path, settings.context.as_deref())?;
            let client =
                context.client(timeout).await.map_err(|cause| BadFile::new(path, cause))?;
            (context, client)
        }
        (None, Ok(pod)) => {
            let mounted = Mounted {
                server: pod.cluster_url.to_string(),
                ca_file: pod.root_cert_file,
                token_file: pod.auth_info.token_file.unwrap_or_default().into(),
                namespace: pod.default_namespace,
            };
            mounted.connect(timeout).await.map_err(Error::Client)?
        }
        (None, Err(_)) => return Ok(None),
    };
    let authority = tls::bundle_digest(&context.profile.ca.unwrap_or_default());
    Ok(Some(Management::new(client, authority, settings)))
}

/// For `check`: why `serve` could not use the kubeconfig. It runs no plugin and calls no server.
pub fn check_management(path: &Path, context: Option<&str>) -> Result<(), Error> {
    endpoint_of(&read(path, context)?.profile, true).map_err(|cause| BadFile::new(path, cause))?;
    Ok(())
}

fn read(path: &Path, context: Option<&str>) -> Result<OwnContext, BadFile> {
    let kubeconfig = Kubeconfig::merge(&[path.into()], &Disk::new(MAX_OWN_SIZE))?;
    let mut names = kubeconfig.contexts().map(|(name, _)| name);
    let only = names.next().filter(|_| names.next().is_none());
    let name = context.filter(|name| !name.is_empty()).or(kubeconfig.current_context()).or(only);
    let name = name
        .ok_or_else(|| BadFile::new(path, "it has no current-context; set management.context"))?;
    OwnContext::read(&kubeconfig, name).map_err(|cause| BadFile::new(path, cause))
}
