//! A `resourceVersion` belongs to one cluster. An API server takes any number for one of its own, so
//! an informer that resumed on a rebuilt cluster would keep the dead one's objects, with no error.
//!
//! Three rules make it list again:
//!
//! 1. When an id turns out to lead to another cluster, the sweep ends its open watches with 410.
//! 2. For [`DOUBT_LASTS`] after that, a watch may resume only from a version that this replica has
//!    relayed from the new cluster. No comparison would do, since the two clusters' numbers overlap.
//! 3. At any time, a watch from a version that its cluster has not reached is ended with 410. This
//!    is all that a replica can tell if it never knew the former cluster.
//!
//! A needless 410 costs the caller one list, but a missing one leaves it with the wrong cluster's
//! objects. So a doubtful version gets 410.

mod tap;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::StatusCode;
use serde_json::Value;
use smart_default::SmartDefault;
use tokio::time::Instant;

pub use tap::Tap;

use super::Forwarder;
use super::framing::Framing;
use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal, Verb};
use crate::net::budget::{Charge, Need};
use crate::proxy::access::{ApiTarget, WatchStart, query};
use crate::proxy::in_flight::InFlight;
use crate::util::digest::Digest;
use crate::util::json;

/// How long versions are doubted after a cluster is replaced. client-go renews a watch at least
/// every ten minutes, and waits at most one minute between two tries.
const DOUBT_LASTS: Duration = Duration::from_mins(15);
/// How soon a caller that was told to list comes back, at the latest.
const LISTS_WITHIN: Duration = Duration::from_secs(90);
/// The facts that are kept for all clusters together. A lost one costs a list.
const MAX_FACTS: usize = 1 << 15;
/// The memory of the task that checks one watch's version.
const CHECK_COST: usize = 4 << 10;
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const METADATA: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(SmartDefault)]
pub struct Versions {
    /// When each fact was noted, by its hash.
    #[default(quick_cache::sync::Cache::new(MAX_FACTS))]
    facts: quick_cache::sync::Cache<u64, Instant>,
    hasher: RandomState,
}

/// Something known of one resource of one cluster. Resources can have separate stores, each with
/// its own numbers.
#[derive(Hash)]
enum Fact<'a> {
    /// The cluster has given out this version, as a list's or as the last of a watch.
    Relayed(u64),
    /// This caller has been refused this version.
    Refused(&'a Digest, u64),
    /// This caller has been refused some version.
    ToldToList(&'a Digest),
}

impl Versions {
    /// Checks a list or a watch before it is sent. Returns whether its reply is to be tapped.
    pub fn check_request(&self, open: &InFlight, query: &str) -> Result<bool, Refusal> {
        if !has_versions(open) {
            return Ok(false);
        }
        let is_in_doubt = is_in_doubt(&open.cluster);
        if let Some(version) = resumed_from(open, query) {
            return self.check_resumed(open, version, is_in_doubt).map(|()| is_in_doubt);
        }
        if !is_in_doubt {
            return Ok(false);
        }
        match continued_from(query) {
            Some(version) if !self.knows(open, &Fact::Relayed(version)) => {
                Err(open.cluster.foreign_version())
            }
            continued => Ok(continued.is_none()),
        }
    }

    /// Turns a 504 into a 410 if the request named a doubtful version. An API server answers a list
    /// at a version that it has not reached with 504 and `Retry-After`, which client-go would try
    /// ten more times before it began afresh.
    pub fn check_reply(
        &self,
        open: &InFlight,
        query: &str,
        code: StatusCode,
    ) -> Result<(), Refusal> {
        let is_doubted = |version| {
            let refused = Fact::Refused(open.grant.caller().user_key(), version);
            is_in_doubt(&open.cluster) || self.knows(open, &refused)
        };
        let is_late = code == StatusCode::GATEWAY_TIMEOUT && has_versions(open);
        if is_late && named_in(query).is_some_and(is_doubted) {
            return Err(open.cluster.foreign_version());
        }
        Ok(())
    }

    fn check_resumed(
        &self,
        open: &InFlight,
        version: u64,
        is_in_doubt: bool,
    ) -> Result<(), Refusal> {
        let caller = open.grant.caller().user_key();
        if is_in_doubt && self.knows(open, &Fact::Relayed(version)) {
            return Ok(());
        }
        if self.knows(open, &Fact::Refused(caller, version)) {
            return Err(open.cluster.foreign_version());
        }
        // A caller that was told to list may have done so through another replica. It then comes
        // back with another version, which is no older than the cluster's when it was told.
        let has_listed = || {
            let reading = open.cluster.health.last_reading();
            let reading = reading.filter(|it| {
                Some(it.began) >= open.cluster.replaced_at() && it.began.elapsed() < LISTS_WITHIN
            });
            self.knows(open, &Fact::ToldToList(caller))
                && reading.and_then(|it| it.revision).is_some_and(|revision| version >= revision)
        };
        if !is_in_doubt || has_listed() {
            return Ok(());
        }
        open.cluster.health.request_reading();
        Err(self.refuse(open, version))
    }

    fn refuse(&self, open: &InFlight, version: u64) -> Refusal {
        let caller = open.grant.caller().user_key();
        for fact in [Fact::Refused(caller, version), Fact::ToldToList(caller)] {
            self.note(open, &fact);
        }
        open.cluster.foreign_version()
    }

    fn note(&self, open: &InFlight, fact: &Fact<'_>) {
        self.facts.insert(self.key(open, fact), Instant::now());
    }

    fn knows(&self, open: &InFlight, fact: &Fact<'_>) -> bool {
        self.facts.get(&self.key(open, fact)).is_some_and(|at| at.elapsed() < DOUBT_LASTS)
    }

    /// The time of the replacement is part of the key, so that no fact outlives its cluster.
    fn key(&self, open: &InFlight, fact: &Fact<'_>) -> u64 {
        let InFlight { cluster, grant, .. } = open;
        self.hasher.hash_one((&cluster.id, cluster.replaced_at(), &grant.request().resource, fact))
    }
}

impl Forwarder {
    /// Follows up a list or a watch that the cluster has accepted.
    pub(super) fn follow_versions(
        &'static self,
        open: &Arc<InFlight>,
        target: ApiTarget<'_>,
        framing: Option<Framing>,
        is_tapped: bool,
    ) -> Option<Box<Tap>> {
        if let Some(version) = resumed_from(open, target.query)
            && let Ok(charge) =
                open.account().charge(CHECK_COST + target.path.len(), Need::OpenRequest)
        {
            // The check runs beside the watch, so that no watch waits for it.
            tokio::spawn(self.end_if_ahead(open.clone(), target.path.into(), version, charge));
        }
        is_tapped.then(|| Box::new(Tap::new(&self.versions, open.clone(), framing)))
    }

    async fn end_if_ahead(&self, open: Arc<InFlight>, path: String, version: u64, _charge: Charge) {
        let cluster = &open.cluster;
        let reading = cluster.closed.run_until_cancelled(cluster.health.reading_since(open.began));
        if reading.await.is_none_or(|it| it.revision.is_some_and(|revision| version <= revision)) {
            return;
        }
        // The resource may have a store of its own, as an aggregated API's has, so ask that.
        let first_object = format!("{}?limit=1", without_watch_prefix(&path));
        let list = self.read(&open, &first_object, METADATA);
        let list = match Box::pin(tokio::time::timeout(CHECK_TIMEOUT, list)).await {
            Ok(Ok(list)) => list.into_body(),
            // The caller resumes the watch, which is then checked again.
            _ => return open.end(Failure::Unreachable.because("its version could not be checked")),
        };
        let revision = json::string_at(&list, &["metadata", "resourceVersion"]);
        let revision = revision.and_then(|it| it.parse().ok());
        let is_list = json::string_at(&list, &["kind"]).is_some_and(|kind| kind.ends_with("List"));
        if is_list && revision.is_some_and(|revision: u64| version > revision) {
            open.end(self.versions.refuse(&open, version));
        }
    }
}

/// Turns an old path such as `/api/v1/watch/pods` into the collection's.
fn without_watch_prefix(path: &str) -> String {
    let mut segments = Vec::from_iter(path.split('/'));
    let after_version = if path.starts_with("/api/") { 3 } else { 4 };
    if segments.get(after_version) == Some(&"watch") {
        segments.remove(after_version);
    }
    segments.join("/")
}

fn has_versions(open: &InFlight) -> bool {
    matches!(open.api().verb, Verb::List | Verb::Watch)
}

fn is_in_doubt(cluster: &Cluster) -> bool {
    cluster.replaced_at().is_some_and(|at| at.elapsed() < DOUBT_LASTS)
}

fn resumed_from(open: &InFlight, query: &str) -> Option<u64> {
    let api = open.grant.request();
    if api.verb != Verb::Watch || api.watch_start == WatchStart::StreamingList {
        return None;
    }
    named_in(query)
}

/// `None` also for `0`, which means any version, and for an aggregated API's that is no number.
fn named_in(query: &str) -> Option<u64> {
    query::first_value(query, "resourceVersion")?.parse().ok().filter(|version| *version != 0)
}

/// The version of the list whose next page is asked for.
fn continued_from(query: &str) -> Option<u64> {
    let token = URL_SAFE_NO_PAD.decode(query::first_value(query, "continue")?).ok()?;
    serde_json::from_slice::<Value>(&token).ok()?["rv"].as_u64()
}
