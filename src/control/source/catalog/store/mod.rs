//! The Secrets that some cluster refers to, and which of them to read next.
//!
//! One read of a Secret is in flight at a time, so an older version never overtakes a newer one.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use smart_default::SmartDefault;
use tracing::{debug, warn};

use crate::cluster::spec::{Fault, FaultKind};
use crate::control::source::secret::{Secret, SecretRef};
use crate::model::ClusterId;
use crate::net::management::{Management, Origin, version_of};
use crate::util::backoff::Backoff;

/// Reads in a row that may fail before a Secret's clusters are told.
const ATTEMPTS: u32 = 3;

/// A Secret, or why it cannot be had.
pub type SecretContent = Result<Arc<Secret>, Fault>;

#[derive(Default)]
pub struct SecretStore {
    held: HashMap<SecretRef, HeldSecret>,
    queue: VecDeque<SecretRef>,
}

#[derive(SmartDefault)]
struct HeldSecret {
    users: HashSet<ClusterId>,
    /// `None` until the first read ends.
    content: Option<SecretContent>,
    version: Option<String>,
    #[default(ReadActivity::Idle)]
    activity: ReadActivity,
    /// The list in progress has not mentioned this Secret yet.
    #[default(true)]
    unconfirmed: bool,
    /// The last watch event for this Secret was its deletion.
    deleted: bool,
    #[default(Backoff::new(Duration::from_millis(200), Duration::from_secs(10)))]
    backoff: Backoff,
    is_retry_due: bool,
    /// How many reads in a row have failed, and why the last did.
    failures: Option<(u32, String)>,
}

#[derive(PartialEq)]
enum ReadActivity {
    Idle,
    Queued,
    /// A read is in flight. `again` is set if its result may be stale, and holds the version, if
    /// any, that would show it to be current.
    Reading {
        again: Option<Option<String>>,
    },
}

pub enum ReadOutcome {
    Found(Box<Secret>, Option<String>),
    Absent,
    Denied(String),
    Failed(String),
}

#[derive(Default)]
pub struct Settled {
    pub changed: Vec<ClusterId>,
    pub retry_after: Option<Duration>,
}

impl SecretStore {
    /// Moves a cluster's references from `old` to `new`.
    pub fn refer(&mut self, user: &ClusterId, old: &[SecretRef], new: &[SecretRef]) {
        for name in new {
            let is_new = !self.held.contains_key(name);
            self.held.entry(name.clone()).or_default().users.insert(user.clone());
            if is_new {
                self.want(name);
            }
        }
        for name in old.iter().filter(|name| !new.contains(name)) {
            if let Some(held) = self.held.get_mut(name) {
                held.users.remove(user);
            }
            self.forget_if_unused(name);
        }
    }

    /// Records that a watch has seen this version of a Secret, or its deletion.
    pub fn note_version(&mut self, name: &SecretRef, version: Option<String>) {
        let Some(held) = self.held.get_mut(name) else { return };
        held.unconfirmed = false;
        held.deleted = version.is_none();
        match &mut held.activity {
            ReadActivity::Reading { again: Some(None) } => {}
            ReadActivity::Reading { again } => *again = Some(version),
            _ if version.is_some() && version == held.version => {}
            _ => self.want_first(name),
        }
    }

    pub fn begin_list(&mut self, namespace: Option<&str>) {
        self.within(namespace).for_each(|(_, held)| held.unconfirmed = true);
    }

    pub fn end_list(&mut self, namespace: Option<&str>) {
        let vanished = self.within(namespace).filter(|(_, held)| held.unconfirmed);
        let vanished: Vec<_> = vanished.map(|(name, _)| name.clone()).collect();
        vanished.iter().for_each(|name| self.want(name));
    }

    pub fn retry(&mut self, name: &SecretRef) {
        if let Some(held) = self.held.get_mut(name) {
            held.is_retry_due = false;
        }
        self.want(name);
    }

    /// Moves a Secret to the front of the queue, since requests may be waiting for its change.
    pub fn want_first(&mut self, name: &SecretRef) {
        if self.mark_wanted(name) {
            self.queue.push_front(name.clone());
        }
    }

    fn want(&mut self, name: &SecretRef) {
        if self.mark_wanted(name) {
            self.queue.push_back(name.clone());
        }
    }

    pub fn next_read(&mut self) -> Option<SecretRef> {
        while let Some(name) = self.queue.pop_front() {
            if let Some(held) = self.held.get_mut(&name)
                && held.activity == ReadActivity::Queued
            {
                held.activity = ReadActivity::Reading { again: None };
                return Some(name);
            }
        }
        None
    }

    pub fn settle(&mut self, name: &SecretRef, outcome: ReadOutcome) -> Settled {
        let Some(held) = self.held.get_mut(name) else { return Settled::default() };
        let settled = held.settle(name, outcome);
        if let ReadActivity::Reading { again: Some(seen) } =
            std::mem::replace(&mut held.activity, ReadActivity::Idle)
            && (seen.is_none() || seen != held.version)
        {
            self.want_first(name);
        }
        self.forget_if_unused(name);
        settled
    }

    /// The Secret's content, or `None` until it has been read.
    pub fn get(&self, name: &SecretRef) -> Option<SecretContent> {
        self.held.get(name)?.content.clone()
    }

    /// The Secret in the version that [`Self::get`] gives, if it exists.
    pub fn origin(&self, name: &SecretRef) -> Option<Origin> {
        Some(Origin {
            api_version: "v1".into(),
            kind: "Secret".into(),
            namespace: Some(name.namespace.clone()),
            name: name.name.clone(),
            version: self.held.get(name)?.version.clone()?,
        })
    }

    /// The error of the latest reads, if they keep failing and the content is an earlier version.
    pub fn why_outdated(&self, name: &SecretRef) -> Option<String> {
        let held = self.held.get(name).filter(|held| matches!(held.content, Some(Ok(_))))?;
        let (_, error) = held.failures.as_ref().filter(|(count, _)| *count >= ATTEMPTS)?;
        Some(format!(
            "Secret {name} cannot be read again ({error}), so an earlier version is in use"
        ))
    }

    /// Stops waiting for the Secrets whose first read has failed. Returns their clusters.
    pub fn give_up_on_failing(&mut self) -> Vec<ClusterId> {
        let mut clusters = Vec::new();
        for (name, held) in self.held.iter_mut().filter(|(_, held)| held.content.is_none()) {
            if let Some((_, error)) = &held.failures {
                held.content = Some(Err(unread(name, error)));
                clusters.extend(held.users.iter().cloned());
            }
        }
        clusters
    }

    /// Marks a Secret as needing a read, and returns whether to queue it. [`Self::next_read`] skips
    /// repeats.
    fn mark_wanted(&mut self, name: &SecretRef) -> bool {
        match self.held.get_mut(name).map(|held| &mut held.activity) {
            Some(ReadActivity::Reading { again }) => *again = Some(None),
            Some(activity) => *activity = ReadActivity::Queued,
            None => {}
        }
        self.held.get(name).is_some_and(|held| held.activity == ReadActivity::Queued)
    }

    fn forget_if_unused(&mut self, name: &SecretRef) {
        let unused = |held: &HeldSecret| {
            held.users.is_empty() && !matches!(held.activity, ReadActivity::Reading { .. })
        };
        if self.held.get(name).is_some_and(unused) {
            self.held.remove(name);
        }
    }

    fn within(
        &mut self,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = (&SecretRef, &mut HeldSecret)> {
        let covered = move |name: &SecretRef| namespace.is_none_or(|ns| ns == name.namespace);
        self.held.iter_mut().filter(move |(name, _)| covered(name))
    }
}

impl HeldSecret {
    fn settle(&mut self, name: &SecretRef, outcome: ReadOutcome) -> Settled {
        let mut retry_after = None;
        if let ReadOutcome::Denied(error) | ReadOutcome::Failed(error) = &outcome {
            warn!(secret = %name, error, "cannot read a Secret; retrying");
            let has_timer = std::mem::replace(&mut self.is_retry_due, true);
            retry_after = (!has_timer).then(|| self.backoff.step());
        } else {
            self.backoff.reset();
        }
        let outcome = match outcome {
            ReadOutcome::Denied(_) | ReadOutcome::Failed(_) if self.deleted => ReadOutcome::Absent,
            outcome => outcome,
        };
        let failed_before = self.failures.take().map_or(0, |(count, _)| count);
        if let ReadOutcome::Failed(error) = &outcome {
            self.failures = Some((failed_before.saturating_add(1), error.clone()));
        }
        let is_outdated = self.failures.as_ref().is_some_and(|(count, _)| *count >= ATTEMPTS);
        let news = match outcome {
            ReadOutcome::Found(_, version) if version.is_some() && version == self.version => None,
            ReadOutcome::Found(secret, version) => Some((Ok(secret.into()), version)),
            ReadOutcome::Absent => {
                let why =
                    format!("Secret {name} does not exist; see why its owner has not written it");
                Some((Err(Fault::withdrawn(why)), None))
            }
            ReadOutcome::Denied(error) => {
                let message = format!("fleetgate may not read Secret {name}: {error}");
                Some((Err(Fault::unusable(message)), None))
            }
            ReadOutcome::Failed(error) if is_outdated && self.content.is_none() => {
                Some((Err(unread(name, &error)), None))
            }
            // Keep the earlier content, so that it stays in use while the management cluster is
            // down.
            ReadOutcome::Failed(_) => None,
        };
        let has_changed = news.is_some() || is_outdated != (failed_before >= ATTEMPTS);
        if let Some((content, version)) = news {
            self.content = Some(content);
            self.version = version;
        }
        let changed = self.users.iter().filter(|_| has_changed).cloned().collect();
        Settled { changed, retry_after }
    }
}

fn unread(name: &SecretRef, error: &str) -> Fault {
    let message = format!("Secret {name} cannot be read ({error}); check the management cluster");
    Fault { kind: FaultKind::Unread, ..Fault::unusable(message) }
}

pub async fn read(management: &Management, name: SecretRef) -> (SecretRef, ReadOutcome) {
    debug!(secret = %name, "reading");
    let api = Api::<core::Secret>::namespaced(management.client.clone(), &name.namespace);
    let outcome = match management.call(api.get(&name.name)).await {
        Ok(secret) => {
            let read_version = version_of(&secret.metadata);
            let data = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0));
            let annotations = secret.metadata.annotations.unwrap_or_default();
            let version = secret.metadata.resource_version.as_deref().unwrap_or_default();
            let kind = secret.type_.as_deref().unwrap_or_default();
            let content = Secret::new(name.to_string(), &annotations, data);
            let content = content.typed(kind, &name, version, &annotations);
            ReadOutcome::Found(Box::new(content), read_version)
        }
        Err(error) => match error.code {
            Some(404) => ReadOutcome::Absent,
            Some(403) => ReadOutcome::Denied(error.to_string()),
            _ => ReadOutcome::Failed(error.to_string()),
        },
    };
    (name, outcome)
}

#[cfg(test)]
mod tests;
