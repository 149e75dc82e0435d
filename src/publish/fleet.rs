//! What the proxy's fleet API says of the clusters.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use derive_more::Display;
use futures_util::{AsyncBufReadExt, TryStreamExt};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::PublishError;
use crate::config::PublishConfig;
use crate::control::own_client::Mounted;
use crate::model::{ClusterId, Refusal, SourceKind, Status};
use crate::net::management::{CallError, describe, within};
use crate::net::upstream::DialTimeout;
use crate::util::backoff::Backoff;
use crate::util::text::excerpt;

/// The proxy is asked to end each watch after this long, so a longer silence is a dead connection.
const WATCH_LASTS: Duration = Duration::from_mins(1);
/// The proxy may itself wait five seconds for its sources, and again for a review.
const TIMEOUT: DialTimeout = DialTimeout { duration: Duration::from_secs(15), name: "15 seconds" };
/// The proxy allows a caller 64 watches by default, and a new leader's may overlap the old one's.
const MAX_WATCHES: usize = 32;
/// The proxy allows a caller 16 at once by default.
const MAX_LOOK_UPS: usize = 12;

pub struct FleetClient {
    client: kube::Client,
    look_ups: Semaphore,
}

/// The clusters of one watch. A source that is down fails only the watches that cover it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("clusters {source}/{}", namespace.as_deref().unwrap_or("*"))]
pub struct WatchedScope {
    source: SourceKind,
    namespace: Option<String>,
}

pub enum News {
    /// Every cluster of the scope that the publisher may use.
    All(Vec<Status>),
    Changed(Box<Status>),
    /// The cluster is gone, or the publisher has lost its grant for it.
    OutOfSight(Box<Status>),
    Failed(String),
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum WatchLine {
    #[serde(alias = "MODIFIED")]
    Added(Box<Status>),
    Deleted(Box<Status>),
    Bookmark {},
    Error {
        message: String,
    },
}

impl FleetClient {
    pub async fn connect(config: &PublishConfig) -> Result<Self, PublishError> {
        let proxy = &config.proxy;
        let mounted = Mounted {
            server: proxy.address()?.to_string(),
            ca_file: proxy.ca_file.clone(),
            token_file: proxy.token_file.clone(),
            namespace: String::new(),
        };
        let (_, client) = mounted.connect(TIMEOUT).await?;
        Ok(Self { client, look_ups: Semaphore::new(MAX_LOOK_UPS) })
    }

    /// A status that the management cluster has just confirmed. Returns `None` only if the cluster's
    /// source is on and synced, and does not have it.
    pub async fn look_up(&self, id: &ClusterId) -> Result<Option<Status>, CallError> {
        let is_gone = |status: &kube::core::Status| {
            let mut causes = status.details.iter().flat_map(|details| &details.causes);
            causes.any(|cause| cause.reason == Refusal::SOURCE_SYNCED)
        };
        let call = async {
            match self.client.request(get(&format!("/fleet/v1/clusters/{id}?confirm=true"))?).await
            {
                Err(kube::Error::Api(status)) if is_gone(&status) => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        let _turn = self.look_ups.acquire().await;
        within(TIMEOUT.duration, call).await
    }

    pub async fn follow(&self, scope: &WatchedScope, report: impl AsyncFn(News)) -> Infallible {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            let watch = timeout(WATCH_LASTS + TIMEOUT.duration, self.watch(scope, &report)).await;
            match watch.unwrap_or_else(|_| Err("the proxy has gone silent".into())) {
                Ok(()) => backoff.reset(),
                Err(cause) => report(News::Failed(cause)).await,
            }
            backoff.wait().await;
        }
    }

    async fn watch(&self, scope: &WatchedScope, report: &impl AsyncFn(News)) -> Result<(), String> {
        let request = get(&format!(
            "/fleet/v1/clusters?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&source={}&namespace={}",
            WATCH_LASTS.as_secs(),
            scope.source,
            scope.namespace.as_deref().unwrap_or_default(),
        ));
        let open = self.client.request_stream(request.map_err(|error| describe(&error))?);
        let stream = within(TIMEOUT.duration, open).await.map_err(|error| error.to_string())?;
        let mut lines = pin!(stream.lines());
        let mut first_events = Some(Vec::new());
        while let Some(line) = lines.try_next().await.map_err(|_| "the watch was cut off")? {
            let line = serde_json::from_str(&line).map_err(|_| "the answer is not fleetgate's")?;
            match (line, &mut first_events) {
                (WatchLine::Added(status), Some(all)) => all.push(*status),
                (WatchLine::Added(status), None) => report(News::Changed(status)).await,
                (WatchLine::Deleted(status), _) => report(News::OutOfSight(status)).await,
                (WatchLine::Error { message }, _) => return Err(excerpt(&message, 400)),
                (WatchLine::Bookmark {}, all) => {
                    if let Some(all) = all.take() {
                        report(News::All(all)).await;
                    }
                }
            }
        }
        first_events
            .map_or(Ok(()), |_| Err("the watch ended before it had named every cluster".into()))
    }
}

impl WatchedScope {
    /// Scopes that hold each trusted cluster exactly once.
    pub fn all(config: &PublishConfig) -> Vec<Self> {
        let mut scopes = BTreeSet::new();
        for target in &config.targets {
            for namespace in target.namespaces() {
                let scope = |source| Self { source, namespace: namespace.map(Into::into) };
                scopes.extend(target.sources().map(scope));
            }
        }
        let narrowest = |scope: &Self| {
            let whole = Self { source: scope.source, namespace: None };
            let is_widened = scopes.len() > MAX_WATCHES || scopes.contains(&whole);
            if is_widened { whole } else { scope.clone() }
        };
        BTreeSet::from_iter(scopes.iter().map(narrowest)).into_iter().collect()
    }

    pub fn covers(&self, id: &ClusterId) -> bool {
        self.source == id.source()
            && self.namespace.as_deref().is_none_or(|its| its == id.namespace())
    }
}

fn get(path: &str) -> kube::Result<http::Request<Vec<u8>>> {
    http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)
}
