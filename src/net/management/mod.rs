//! The client for the management cluster.

mod heartbeat;
mod kubeconfig;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tracing::debug;

pub use heartbeat::Heartbeat;
pub use kubeconfig::{check_kubeconfig, client_config, read_trusted};

use crate::config::Config;
use crate::util::backoff::Backoff;
use crate::util::digest::{Digest, sha256};
use crate::util::text::{excerpt, root_cause};
use kubeconfig::from_file;

#[derive(Clone)]
pub struct Management {
    pub client: kube::Client,
    /// A digest of its CA, which tells it from other management clusters.
    pub authority: Digest,
    /// The runtime on which calls run, so that none takes time from a data thread.
    pub runtime: Handle,
    pub timeout: Duration,
    pub max_concurrent_calls: usize,
    pub heartbeat: Arc<Heartbeat>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} needs a management cluster, and this is not a pod; set management.kubeconfig")]
    Needed(&'static str),
    #[error("management.kubeconfig {0}: {1}")]
    Kubeconfig(String, String),
    #[error("cannot make a client for the management cluster: {0}")]
    Client(String),
}

/// Why a call failed, in words that cannot quote a Secret or a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub is_timeout: bool,
    message: String,
}

impl CallError {
    /// For a failure that has no HTTP status.
    pub fn unanswered(message: &str) -> Self {
        Self { code: None, is_timeout: false, message: message.into() }
    }
}

impl Management {
    /// Connects to the management cluster. Returns `None` if there is none and the configuration
    /// needs none.
    ///
    /// `KUBECONFIG` and `~/.kube/config` are never consulted, since a proxy must not guess its
    /// cluster.
    pub async fn connect(config: &Config) -> Result<Option<Self>, Error> {
        let settings = &config.management;
        let mut client_config = match (&settings.kubeconfig, config.needs_management()) {
            (Some(path), _) => from_file(path, settings.context.clone())
                .await
                .map_err(|cause| Error::Kubeconfig(path.display().to_string(), cause))?,
            (None, needed) => match (kube::Config::incluster(), needed) {
                (Ok(in_cluster), _) => in_cluster,
                (Err(_), Some(setting)) => return Err(Error::Needed(setting)),
                (Err(_), None) => return Ok(None),
            },
        };
        client_config.connect_timeout = Some(settings.timeout.get());
        // Each call is retried by its own rules. kube's retries would hide the status that it got.
        client_config.default_retry = false;
        let authority = sha256(client_config.root_cert.iter().flatten().map(Vec::as_slice));
        Ok(Some(Self {
            client: client_config.try_into().map_err(|e| Error::Client(describe(&e)))?,
            authority,
            heartbeat: Arc::default(),
            runtime: Handle::current(),
            timeout: settings.timeout.get(),
            max_concurrent_calls: settings.max_concurrent_calls.get().into(),
        }))
    }

    /// Gives a call the deadline of `management.timeout`.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, CallError> {
        within(self.timeout, call).await
    }

    /// The UID of the management cluster's `kube-system`. This retries until it can be read.
    pub async fn uid(&self) -> String {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(10));
        loop {
            match self.call(namespaces.get("kube-system")).await {
                Ok(namespace) => return namespace.metadata.uid.unwrap_or_default(),
                Err(error) => {
                    debug!(error = error.to_string(), "cannot read our own cluster's UID")
                }
            }
            backoff.wait().await;
        }
    }
}

pub async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, CallError> {
    match timeout(deadline, call).await {
        Ok(outcome) => outcome.map_err(|error| CallError::from(&error)),
        Err(_) => {
            let message = format!("no answer within {deadline:?}");
            Err(CallError { code: None, is_timeout: true, message })
        }
    }
}

impl From<&kube::Error> for CallError {
    fn from(error: &kube::Error) -> Self {
        Self { code: status_code(error), is_timeout: false, message: describe(error) }
    }
}

/// A client error in words that cannot quote a Secret or a token.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("{} {}", status.code, excerpt(&status.message, 400)),
        kube::Error::SerdeError(_) => "its reply could not be decoded".into(),
        kube::Error::Auth(_) => "fleetgate's own credential for it could not be loaded".into(),
        other => root_cause(other),
    }
}

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
