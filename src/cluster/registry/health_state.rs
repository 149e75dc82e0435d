//! What probes have found out about a cluster, and what requests have reported for them to check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::history::History;
use crate::cluster::credential::Impersonation;
use crate::model::{Api, Stage};

#[derive(Default)]
pub struct HealthState {
    findings: Mutex<Findings>,
    /// The latest caller whose impersonation met a 403, for the probe to try.
    forbidden_caller: ArcSwapOption<Impersonation>,
    met_403: AtomicBool,
    reported_401: Notify,
    uid_check_wanted: Notify,
    reading: Mutex<Option<Reading>>,
    reading_wanted: Notify,
    reading_made: Notify,
}

/// A look at the cluster's UID and revision, made because a watch has resumed.
#[derive(Clone, Copy)]
pub struct Reading {
    pub began: Instant,
    /// The cluster's newest `resourceVersion`, unless it did not say.
    pub revision: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Findings {
    pub outcome: ProbeOutcome,
    pub version: Option<String>,
    pub missing_apis: Vec<Api>,
    /// What the cluster said when it refused to let the credential impersonate a caller.
    pub impersonation_refusal: Option<String>,
    /// The credential could read `kube-system`, and now gets 403.
    pub has_lost_access: bool,
    pub uid: Option<String>,
    /// The UID before this one, and when it changed.
    pub former_uid: Option<(String, Instant)>,
    pub history: History,
}

/// The result of the last probe.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum ProbeOutcome {
    #[default]
    NotProbed,
    Ready,
    Failed(Stage, String),
}

impl HealthState {
    /// Notes that a request met a 403, so that the next probe checks the credential's rights.
    pub fn report_403(&self) {
        self.met_403.store(true, Relaxed);
    }

    /// Whether the probe should check the credential's rights. Clears a reported 403.
    pub fn take_need_for_access_check(&self) -> bool {
        self.met_403.swap(false, Relaxed) || self.findings.lock().has_lost_access
    }

    pub fn forbidden_caller(&self) -> Option<Arc<Impersonation>> {
        self.forbidden_caller.load_full()
    }

    pub fn set_forbidden_caller(&self, caller: Option<Impersonation>) {
        self.forbidden_caller.store(caller.map(Arc::new));
    }

    /// Resolves when a request has met a 401 that needs to be verified.
    pub async fn next_401(&self) {
        self.reported_401.notified().await;
    }

    /// Resolves when a request waits for a UID check, so that the probe should skip its queue.
    pub async fn uid_check_requested(&self) {
        self.uid_check_wanted.notified().await;
    }

    pub fn last_reading(&self) -> Option<Reading> {
        *self.reading.lock()
    }

    pub fn request_reading(&self) {
        self.reading_wanted.notify_one();
    }

    /// Waits for a reading that began no sooner than `since`. All who wait share one.
    pub async fn reading_since(&self, since: Instant) -> Reading {
        loop {
            let made = self.reading_made.notified();
            if let Some(reading) = self.last_reading().filter(|reading| reading.began >= since) {
                return reading;
            }
            self.request_reading();
            made.await;
        }
    }

    pub async fn reading_requested(&self) {
        self.reading_wanted.notified().await;
    }

    pub fn record_reading(&self, reading: Reading) {
        *self.reading.lock() = Some(reading);
        // Each waiter that this reading does not satisfy asks again, so no earlier request is owed one.
        self.reading_wanted.notified().now_or_never();
        self.reading_made.notify_waiters();
    }

    pub fn was_ready(&self) -> bool {
        self.findings.lock().outcome == ProbeOutcome::Ready
    }

    pub fn set_version(&self, version: Option<String>) {
        self.findings.lock().version = version;
    }

    pub fn is_api_missing(&self, api: &Api) -> bool {
        self.findings.lock().missing_apis.contains(api)
    }

    pub fn set_missing_apis(&self, apis: Vec<Api>) {
        self.findings.lock().missing_apis = apis;
    }

    pub fn set_impersonation_refusal(&self, refusal: Option<String>) {
        self.findings.lock().impersonation_refusal = refusal;
    }

    /// `uid` is `None` after a 403, which is a loss of access only if a UID was read before.
    pub(super) fn note_uid(&self, uid: Option<&str>, is_replaced: bool, now: Instant) {
        let mut findings = self.findings.lock();
        if is_replaced && uid.is_none() {
            findings.uid = None;
        }
        findings.has_lost_access = uid.is_none() && findings.uid.is_some();
        let Some(uid) = uid else { return };
        if let Some(former) = findings.uid.replace(uid.into())
            && former != uid
        {
            findings.former_uid = Some((former, now));
        }
    }

    pub(super) fn request_401_check(&self) {
        self.reported_401.notify_one();
    }

    pub(super) fn request_uid_check(&self) {
        self.uid_check_wanted.notify_one();
    }

    pub(super) fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock()
    }
}
