//! List and watch, with a deadline on every call.
//!
//! kube's watcher has none for lists, takes five minutes to notice a silent connection, and does not
//! say when a watch works again.
//!
//! A watch is resumed only if it ran for its whole time. After any other end, everything is listed
//! again, since the cluster may have been restored meanwhile. Its versions then count up a second
//! time, and once they have passed ours nothing shows that the history is another.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::{CallError, Management, within};
use crate::util::backoff::Backoff;

const PAGE_SIZE: u32 = 250;
/// A page's deadline doubles with each timeout, up to the API server's own.
const LONGEST_PAGE: Duration = Duration::from_mins(1);
/// kube refuses to ask for a longer watch.
const LONGEST_WATCH_SECONDS: u64 = 290;
/// A watch counts as working once it has lasted this long. A broken one opens, and then fails.
const TRIAL: Duration = Duration::from_millis(500);
/// After this many silent watches in a row, the next must say something to count as working.
const MAX_SILENCES: u32 = 2;

pub struct Watch<'a, K, R> {
    pub management: &'a Management,
    pub api: &'a Api<K>,
    /// A label selector, or nothing for every object.
    pub selector: &'a str,
    pub report: R,
}

pub enum WatchProgress<K> {
    /// A full list begins. An object counts as deleted only if the list ends without it.
    Listing,
    Listed,
    /// A watch is open, and has not failed at once.
    Watching,
    /// A call failed, and will be tried again.
    Failed(CallError),
    Present(K),
    Deleted(K),
}

impl<K, R, F> Watch<'_, K, R>
where
    K: Resource + Clone + Debug + DeserializeOwned,
    R: Fn(WatchProgress<K>) -> F,
    F: Future<Output = ()>,
{
    /// Lists and watches until the resource is no longer served, and returns that error.
    pub async fn run(self) -> CallError {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut page_timeout = self.management.timeout;
        let mut version = None;
        let mut silences = 0;
        loop {
            let began = Instant::now();
            let outcome = match version.take() {
                Some(from) => self.watch(from, &mut silences).await,
                None => match self.list(page_timeout).await {
                    Ok(listed_at) => {
                        version = Some(listed_at);
                        continue;
                    }
                    Err(error) => {
                        if error.is_timeout && page_timeout < LONGEST_PAGE {
                            page_timeout = LONGEST_PAGE.min(page_timeout * 2);
                        }
                        Err(error)
                    }
                },
            };
            match outcome {
                Ok(resumable_from) if began.elapsed() >= TRIAL => {
                    version = resumable_from;
                    backoff.reset();
                    continue;
                }
                Ok(_) => {
                    let error = CallError::unanswered("the watch ended as soon as it began");
                    (self.report)(WatchProgress::Failed(error)).await;
                }
                Err(error) if error.code == Some(404) => return error,
                // The version has expired, which is normal and needs only a new list.
                Err(error) if error.code == Some(410) => {}
                Err(error) => (self.report)(WatchProgress::Failed(error)).await,
            }
            backoff.wait().await;
        }
    }

    /// Lists every object, and returns the version to watch from.
    async fn list(&self, page_timeout: Duration) -> Result<String, CallError> {
        let mut parameters = ListParams::default().labels(self.selector).limit(PAGE_SIZE);
        (self.report)(WatchProgress::Listing).await;
        loop {
            let page = within(page_timeout, self.api.list(&parameters)).await?;
            for object in page.items {
                (self.report)(WatchProgress::Present(object)).await;
            }
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                (self.report)(WatchProgress::Listed).await;
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }

    /// One watch, until the server ends it. Returns the version to go on from, if it is safe to.
    /// `silences` counts the watches in a row that opened and then said nothing.
    async fn watch(&self, from: String, silences: &mut u32) -> Result<Option<String>, CallError> {
        let management = self.management;
        let seconds = management.watch_timeout.as_secs().clamp(1, LONGEST_WATCH_SECONDS);
        let parameters = WatchParams::default().labels(self.selector).timeout(seconds as u32);
        let mut seen = None;
        // The server's clock starts later than this one, and may run a little faster.
        let due = Instant::now() + Duration::from_secs(seconds).mul_f32(0.99);
        let events = management.call(self.api.watch(&parameters, &from)).await?;
        let mut events = pin!(events);
        let mut trial = pin!(sleep(TRIAL));
        let mut is_on_trial = true;
        // The server ends the watch in time, so a longer silence means a dead connection.
        let longest_silence = Duration::from_secs(seconds) + management.timeout;
        loop {
            let event = tokio::select! {
                biased;
                () = &mut trial, if is_on_trial && *silences < MAX_SILENCES => {
                    is_on_trial = false;
                    (self.report)(WatchProgress::Watching).await;
                    continue;
                }
                event = within(longest_silence, events.try_next()) => event,
            };
            let event = event.inspect_err(|error| *silences += u32::from(error.is_timeout))?;
            *silences = 0;
            let (newer, progress) = match event {
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    (object.resource_version(), WatchProgress::Present(object))
                }
                Some(WatchEvent::Deleted(object)) => {
                    (object.resource_version(), WatchProgress::Deleted(object))
                }
                Some(WatchEvent::Bookmark(bookmark)) => {
                    seen = Some(bookmark.metadata.resource_version);
                    continue;
                }
                Some(WatchEvent::Error(status)) => return Err((&kube::Error::Api(status)).into()),
                None if Instant::now() < due => return Ok(None),
                None if seen.is_some() => return Ok(seen),
                None => return Ok(self.has_reached(&from).await?.then(|| from.clone())),
            };
            seen = newer.or(seen);
            (self.report)(progress).await;
        }
    }

    /// A server takes a watch from its own future, and says nothing on it, not even a bookmark.
    async fn has_reached(&self, version: &str) -> Result<bool, CallError> {
        let first = ListParams::default().limit(1);
        let list = self.management.call(self.api.list_metadata(&first)).await?;
        let number = |version: &str| version.parse::<u64>().ok();
        Ok(list.metadata.resource_version.as_deref().and_then(number) >= number(version))
    }
}
