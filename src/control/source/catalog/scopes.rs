//! Whether each source is up in each of its namespaces, and when a new replica is ready.
//!
//! A scope is up while every watch that it depends on works, once all that they listed has been
//! reported to the registry.

use std::collections::HashSet;

use jiff::Timestamp;

use crate::cluster::spec::ScopeState;
use crate::config::Sources;
use crate::control::source::feed::{Feed, SourceEvent};
use crate::model::{ClusterId, SourceKind, SourceStatus};

pub struct Scopes {
    scopes: Vec<TrackedScope>,
    feeds: Vec<FeedHealth>,
}

struct TrackedScope {
    status: SourceStatus,
    /// The indices of the watches of its objects and of its Secrets.
    feeds: Vec<usize>,
    /// Those of its clusters that the registry has yet to hear of.
    unreported: HashSet<ClusterId>,
    has_synced: bool,
}

#[derive(Default)]
struct FeedHealth {
    is_of_secrets: bool,
    has_listed: bool,
    has_seen_any: bool,
    has_failed: bool,
    fault: Option<String>,
}

impl Scopes {
    pub fn new<'a>(sources: &Sources, feeds: impl Iterator<Item = &'a Feed> + Clone) -> Self {
        let scope = |(source, namespace): (SourceKind, String)| {
            let extra = sources.kubermatic.iter().filter(|_| source == SourceKind::KubermaticSeed);
            let extra = Vec::from_iter(extra.flat_map(|seeds| &seeds.seed_secret_namespaces));
            let is_needed = |feed: &&Feed| {
                let covers = feed.namespace.as_ref().is_none_or(|its| *its == namespace);
                match feed.resource {
                    Some(resource) => resource.source == source && covers,
                    None => covers || feed.namespace.iter().any(|its| extra.contains(&its)),
                }
            };
            let feeds = feeds.clone().filter(is_needed).map(|feed| feed.index).collect();
            let since = Timestamp::now();
            let message = "it is still being read".into();
            let status = SourceStatus { source, namespace, up: false, since, message };
            TrackedScope { status, feeds, unreported: HashSet::new(), has_synced: false }
        };
        let health = |feed: &Feed| FeedHealth {
            is_of_secrets: feed.resource.is_none(),
            ..FeedHealth::default()
        };
        Self {
            scopes: sources.scopes().into_iter().map(scope).collect(),
            feeds: feeds.map(health).collect(),
        }
    }

    pub fn note(&mut self, feed: usize, event: &SourceEvent) {
        let health = &mut self.feeds[feed];
        match event {
            SourceEvent::Listing => {}
            SourceEvent::Seen { .. } => health.has_seen_any = true,
            // A new list does not clear a fault, since the watch after it may fail again.
            SourceEvent::Listed { is_watched: true } if health.has_listed => {}
            SourceEvent::Listed { .. } | SourceEvent::Watching => {
                (health.has_listed, health.fault) = (true, None)
            }
            SourceEvent::Failed(cause) => {
                (health.has_failed, health.fault) = (true, Some(cause.clone()))
            }
        }
    }

    pub fn add_unreported(&mut self, id: &ClusterId) {
        if let Some(scope) = self.scopes.iter_mut().find(|scope| scope.status.holds(id)) {
            scope.unreported.insert(id.clone());
        }
    }

    pub fn remove_unreported(&mut self, id: &ClusterId) {
        if let Some(scope) = self.scopes.iter_mut().find(|scope| scope.status.holds(id)) {
            scope.unreported.remove(id);
        }
    }

    /// Whether every list of Secrets has ended or failed. Secrets are read only then, since the
    /// first list would make each earlier read stale.
    pub fn have_tried_secrets(&self) -> bool {
        self.feeds.iter().all(|feed| !feed.is_of_secrets || feed.has_listed || feed.has_failed)
    }

    /// Returns whether any status has changed.
    pub fn refresh(&mut self) -> bool {
        let mut has_changed = false;
        for scope in &mut self.scopes {
            let feeds = scope.feeds.iter().map(|index| &self.feeds[*index]);
            let is_read = feeds.clone().all(|feed| feed.has_listed) && scope.unreported.is_empty();
            let fault = feeds.clone().find_map(|feed| feed.fault.as_ref());
            has_changed |= is_read && !scope.has_synced;
            scope.has_synced |= is_read;
            let status = &mut scope.status;
            let up = fault.is_none() && (status.up || is_read);
            if up != status.up {
                status.up = up;
                status.since = Timestamp::now();
                has_changed = true;
                status.message.clear();
            }
            if let Some(fault) = fault.filter(|fault| **fault != status.message) {
                status.message.clone_from(fault);
                has_changed = true;
            }
        }
        has_changed
    }

    pub fn statuses(&self) -> Vec<ScopeState> {
        let state = |scope: &TrackedScope| ScopeState {
            status: scope.status.clone(),
            has_synced: scope.has_synced,
            has_failed: !scope.status.up
                && scope.feeds.iter().any(|feed| self.feeds[*feed].has_failed),
        };
        self.scopes.iter().map(state).collect()
    }

    pub fn have_all_synced(&self) -> bool {
        self.scopes.iter().all(|scope| scope.has_synced)
    }

    /// Whether a scope has synced that holds none of these clusters.
    pub fn has_one_synced_without(&self, clusters: &HashSet<ClusterId>) -> bool {
        self.scopes
            .iter()
            .any(|scope| scope.has_synced && !clusters.iter().any(|id| scope.status.holds(id)))
    }

    /// Whether each scope that has not synced is stuck, and not merely large.
    pub fn are_the_rest_stuck(&self) -> bool {
        let is_stuck = |index: &usize| {
            let feed = &self.feeds[*index];
            !feed.has_listed && (feed.has_failed || !feed.has_seen_any)
        };
        self.scopes.iter().all(|scope| scope.has_synced || scope.feeds.iter().any(is_stuck))
    }
}
