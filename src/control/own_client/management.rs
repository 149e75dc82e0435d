//! Connects to the management cluster, by a kubeconfig or as a pod.
//!
//! `KUBECONFIG` and `~/.kube/config` are never consulted, since a proxy must not guess its cluster.

use std::path::Path;
use std::{fs, io};

use super::Context;
use crate::cluster::kubeconfig::{Disk, Kubeconfig, MAX_OWN_SIZE, Profile};
use crate::config::Config;
use crate::net::management::Management;
use crate::net::tls::{self, Trust};
use crate::net::upstream::{Connector, Endpoint, EndpointParts, Timeout};
use crate::util::digest::sha256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} needs a management cluster, and this is not a pod; set management.kubeconfig")]
    Needed(&'static str),
    #[error("management.kubeconfig {0}")]
    Kubeconfig(String),
    #[error("cannot make a client for the management cluster: {0}")]
    Client(String),
}

/// Returns `None` if there is no management cluster, and the configuration needs none.
pub async fn connect_management(config: &Config) -> Result<Option<Management>, Error> {
    let settings = &config.management;
    let timeout = Timeout { duration: settings.timeout.get(), name: "management.timeout" };
    let (context, client) = match (&settings.kubeconfig, kube::Config::incluster()) {
        (Some(path), _) => {
            let context = read(path, settings.context.as_deref())?;
            let client = context.client(timeout).await.map_err(|cause| in_file(path, &cause))?;
            (context, client)
        }
        (None, Ok(pod)) => as_pod(pod, timeout).await.map_err(Error::Client)?,
        (None, Err(_)) => {
            return config
                .needs_management()
                .map_or(Ok(None), |setting| Err(Error::Needed(setting)));
        }
    };
    let ca = tls::certificates(&context.profile.ca.unwrap_or_default());
    Ok(Some(Management::new(client, sha256(ca.iter().map(AsRef::as_ref)), settings)))
}

/// For `check`: why `serve` could not use the kubeconfig. It runs no plugin and calls no server.
pub fn check_management(path: &Path, context: Option<&str>) -> Result<(), Error> {
    read(path, context)?.endpoint().map(drop).map_err(|cause| in_file(path, &cause))
}

fn read(path: &Path, context: Option<&str>) -> Result<Context, Error> {
    let kubeconfig =
        Kubeconfig::merge(&[path.into()], &Disk::new(MAX_OWN_SIZE)).map_err(Error::Kubeconfig)?;
    let mut names = kubeconfig.contexts().map(|(name, _)| name);
    let only = names.next().filter(|_| names.next().is_none());
    let name = context.filter(|name| !name.is_empty()).or(kubeconfig.current_context()).or(only);
    let name =
        name.ok_or_else(|| in_file(path, "it has no current-context; set management.context"))?;
    Context::read(&kubeconfig, name).map_err(|cause| in_file(path, &cause))
}

/// The kubelet replaces a pod's CA file as well as its token, so that is read again for each dial.
async fn as_pod(pod: kube::Config, timeout: Timeout) -> Result<(Context, kube::Client), String> {
    let ca_file = pod.root_cert_file.unwrap_or_default();
    let token_file = pod.auth_info.token_file.unwrap_or_default();
    let unreadable = |error: io::Error| format!("cannot read the pod's ServiceAccount: {error}");
    let profile = Profile {
        server: pod.cluster_url.to_string(),
        ca: Some(fs::read(&ca_file).map_err(unreadable)?),
        token: Some(fs::read_to_string(&token_file).map_err(unreadable)?.trim().into()),
        token_file: Some(token_file),
        ..Profile::default()
    };
    let server = profile.server.clone();
    let current = move || {
        Ok(Endpoint::own(&EndpointParts {
            server: &server,
            tls_server_name: None,
            proxy_url: None,
            // A pod's own API server is inside its cluster, whatever proxy leads outside.
            follows_environment: false,
            trust: Trust::Bundle(&fs::read(&ca_file)?),
            certificate: None,
        })?
        .without_proxy_advice())
    };
    let endpoint = current().map_err(|error: tower::BoxError| error.to_string())?;
    let context = Context { profile, namespace: pod.default_namespace };
    let client = context.client_with(Connector::changing(current, timeout), endpoint).await?;
    Ok((context, client))
}

fn in_file(path: &Path, cause: &str) -> Error {
    Error::Kubeconfig(format!("{}: {cause}", path.display()))
}
