//! A kubeconfig of the operator's or the user's own, as kube reads it.

use std::path::Path;

use kube::config::{Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::Error;
use crate::util::text::{self, excerpt, yaml};

/// For `check`: why `serve` could not use the kubeconfig. It runs no plugin and calls no server.
pub fn check_kubeconfig(path: &Path, context: Option<&str>) -> Result<(), Error> {
    let check = || {
        let kubeconfig = read_trusted(path)?;
        let cluster = chosen_cluster(&kubeconfig, context)?;
        match cluster.server.as_deref().map(str::parse::<http::Uri>) {
            Some(Ok(_)) => Ok(()),
            _ => Err("its cluster has no server, or one that is not a URL".to_owned()),
        }
    };
    check().map_err(|cause| Error::Kubeconfig(path.display().to_string(), cause))
}

fn chosen_cluster<'a>(
    kubeconfig: &'a Kubeconfig,
    context: Option<&str>,
) -> Result<&'a Cluster, String> {
    let name = context.or(kubeconfig.current_context.as_deref()).filter(|name| !name.is_empty());
    let name = name.ok_or("it has no current-context; set management.context")?;
    let missing = |what| format!("it has no {what} \"{}\"", excerpt(name, 253));
    let context = kubeconfig.contexts.iter().find(|entry| entry.name == name);
    let context =
        context.and_then(|entry| entry.context.as_ref()).ok_or_else(|| missing("context"))?;
    let cluster = kubeconfig.clusters.iter().find(|entry| entry.name == context.cluster);
    cluster.and_then(|entry| entry.cluster.as_ref()).ok_or_else(|| missing("cluster for context"))
}

pub(super) async fn from_file(
    path: &Path,
    context: Option<String>,
) -> Result<kube::Config, String> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    client_config(read_trusted(path)?, &options).await
}

/// Reads a kubeconfig that the operator vouches for, so kube may follow its references and run its
/// plugins.
pub fn read_trusted(path: &Path) -> Result<Kubeconfig, String> {
    let bytes = text::read_file(path, 16 << 20).map_err(|error| error.to_string())?;
    // kube panics on UTF-16 of an odd length, so check the text first.
    text::decode(&bytes).map_err(|error| error.to_string())?;
    Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser's own message may quote the file.
        KubeconfigError::Parse(error) => yaml::Malformed::new(&error).to_string(),
        _ => "it is not a valid kubeconfig".into(),
    })
}

pub async fn client_config(
    kubeconfig: Kubeconfig,
    options: &KubeConfigOptions,
) -> Result<kube::Config, String> {
    let names_a_proxy = chosen_cluster(&kubeconfig, options.context.as_deref())
        .is_ok_and(|cluster| cluster.proxy_url.as_ref().is_some_and(|url| !url.is_empty()));
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, options).await;
    let mut config = config.map_err(|error| excerpt(&error.to_string(), 400))?;
    // As in Go, HTTPS_PROXY does not apply to a server on this machine.
    let is_local = matches!(config.cluster_url.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    if is_local && !names_a_proxy {
        config.proxy_url = None;
    }
    Ok(config)
}
