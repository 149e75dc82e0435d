//! Reaching the management cluster and a managed one with the user's own kubeconfig.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use kube::client::retry::RetryPolicy;
use tokio::time::timeout;
use tower::retry::RetryLayer;
use tower::{BoxError, Layer, service_fn};

use super::Fallible;
use super::connection::{CONNECT_TIMEOUT, load_kubeconfig, named_or_current};
use super::writer::explain;
use crate::control::own_client::OwnContext;

#[derive(Args)]
pub struct Contexts {
    /// The kubeconfig context of the management cluster. The default is the current one.
    #[arg(long, value_name = "NAME")]
    management_context: Option<String>,
    /// The default is $KUBECONFIG, or else ~/.kube/config.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Contexts {
    pub async fn management(&self) -> Fallible<(OwnContext, kube::Client)> {
        self.connect(self.management_context.as_deref()).await
    }

    pub async fn connect(&self, name: Option<&str>) -> Fallible<(OwnContext, kube::Client)> {
        let context = named_or_current(&load_kubeconfig(self.kubeconfig.clone())?, name)?;
        let context =
            context.ok_or("the kubeconfig has no current-context; give --management-context")?;
        let client = context.client(CONNECT_TIMEOUT).await;
        let client = client.map_err(|cause| format!("cannot use the kubeconfig: {cause}"))?;
        Ok((context, patient(client)))
    }
}

/// The UID of a managed cluster's `kube-system`.
pub async fn cluster_uid(client: &kube::Client) -> Fallible<String> {
    let namespace = Api::<Namespace>::all(client.clone()).get("kube-system").await;
    let namespace = namespace.map_err(|error| explain("managed cluster", &error))?;
    Ok(namespace.metadata.uid.unwrap_or_default())
}

/// Repeats a call that the server asks to have repeated, and gives up on one that gets no answer.
fn patient(client: kube::Client) -> kube::Client {
    let namespace = client.default_namespace().to_owned();
    let send = service_fn(move |request| {
        let client = client.clone();
        async move {
            let reply = timeout(Duration::from_mins(1), client.send(request)).await;
            Ok::<_, BoxError>(reply.map_err(|_| "no answer within a minute")??)
        }
    });
    kube::Client::new(RetryLayer::new(RetryPolicy::server_retry()).layer(send), namespace)
}
