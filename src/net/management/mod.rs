//! The client for the management cluster.

mod discovery;
mod event;
mod heartbeat;
mod origin;
mod review;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tracing::{debug, warn};

pub use event::Occurrence;
pub use heartbeat::Heartbeat;
pub use origin::{Origin, version_of};
pub use watch::{Watch, WatchProgress};

use crate::config;
use crate::net::tls;
use crate::util::backoff::Backoff;
use crate::util::digest::Digest;
use crate::util::text::excerpt;

#[derive(Clone)]
pub struct Management {
    pub client: kube::Client,
    /// A digest of its CA, which tells it from other management clusters.
    pub authority: Digest,
    /// The runtime on which calls run, so that none takes time from a data thread.
    pub runtime: Handle,
    pub timeout: Duration,
    pub watch_timeout: Duration,
    pub max_concurrent_calls: usize,
    pub heartbeat: Arc<Heartbeat>,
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
    /// Calls run on the runtime from which this is called.
    pub fn new(
        client: kube::Client,
        authority: Digest,
        settings: &config::ManagementSettings,
    ) -> Self {
        Self {
            client,
            authority,
            heartbeat: Arc::default(),
            runtime: Handle::current(),
            timeout: settings.timeout.get(),
            watch_timeout: settings.watch_timeout.get(),
            max_concurrent_calls: settings.max_concurrent_calls.get().into(),
        }
    }

    /// Gives a call the deadline of `management.timeout`.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, CallError> {
        within(self.timeout, call).await
    }

    /// The UID of the management cluster's `kube-system`. This retries until it can be read.
    /// `is_needed` means that no cluster is served until then.
    pub async fn uid(self, is_needed: bool) -> String {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let longest_pause = Duration::from_secs(if is_needed { 2 } else { 600 });
        let mut backoff = Backoff::new(Duration::from_secs(1), longest_pause);
        loop {
            match self.call(namespaces.get("kube-system")).await {
                Ok(namespace) => return namespace.metadata.uid.unwrap_or_default(),
                Err(error) if is_needed => warn!(
                    error = error.to_string(),
                    "no cluster is served until the namespace kube-system of the management \
                     cluster can be read, since that cluster itself must be told apart"
                ),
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
        other => tls::explain(other),
    }
}

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
