//! The status of a DeletionBudget: in which clusters each caller has lately deleted.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::stored::{BudgetAction, BudgetSpec};

/// The entries that one object has room for.
const MAX_ENTRIES: usize = 5000;
/// One namespace's clusters get only half, so that no tenant fills a fleet's budget for the others.
const MAX_ENTRIES_PER_NAMESPACE: usize = MAX_ENTRIES / 2;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct DeletionCounts {
    #[serde(default)]
    deletions: Vec<CountedDeletion>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Deletion {
    pub user: String,
    pub cluster: String,
}

/// A user's first deletion in a cluster. The cluster counts for one window from then.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct CountedDeletion {
    #[serde(flatten)]
    deletion: Deletion,
    at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountVerdict {
    Within,
    Over,
    /// The status has no room for it.
    Full,
}

impl DeletionCounts {
    pub fn has(&self, deletion: &Deletion, spec: &BudgetSpec, now: Timestamp) -> bool {
        self.current(spec, now).any(|counted| counted == deletion)
    }

    /// Counts a deletion, unless it must be refused.
    pub fn add(&mut self, deletion: &Deletion, spec: &BudgetSpec, now: Timestamp) -> CountVerdict {
        if spec.approves(&deletion.user, now) || self.has(deletion, spec, now) {
            return CountVerdict::Within;
        }
        let count = |counts: &dyn Fn(&Deletion) -> bool| {
            self.current(spec, now).filter(|counted| counts(counted)).count()
        };
        let is_over = count(&|counted| counted.user == deletion.user) >= spec.max_clusters;
        if is_over && spec.action == BudgetAction::Lock {
            return CountVerdict::Over;
        }
        if count(&|_| true) >= MAX_ENTRIES
            || count(&|counted| counted.namespace() == deletion.namespace())
                >= MAX_ENTRIES_PER_NAMESPACE
        {
            return CountVerdict::Full;
        }
        self.deletions.retain(|counted| counted.is_within(spec.window.get(), now));
        self.deletions.push(CountedDeletion { deletion: deletion.clone(), at: now });
        if is_over { CountVerdict::Over } else { CountVerdict::Within }
    }

    /// The number of clusters that count against each user now.
    pub fn by_user(&self, spec: &BudgetSpec, now: Timestamp) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        self.current(spec, now).for_each(|counted| *counts.entry(&*counted.user).or_default() += 1);
        counts
    }

    pub fn first_of(&self, user: &str) -> Option<Timestamp> {
        self.deletions
            .iter()
            .find(|counted| counted.deletion.user == user)
            .map(|counted| counted.at)
    }

    fn current<'a>(
        &'a self,
        spec: &BudgetSpec,
        now: Timestamp,
    ) -> impl Iterator<Item = &'a Deletion> + use<'a> {
        let window = spec.window.get();
        let current = self.deletions.iter().filter(move |counted| counted.is_within(window, now));
        current.map(|counted| &counted.deletion)
    }
}

impl Deletion {
    fn namespace(&self) -> Option<&str> {
        self.cluster.split('/').nth(1)
    }
}

impl CountedDeletion {
    /// A time in the future counts too, since another replica's clock may be ahead.
    fn is_within(&self, window: Duration, now: Timestamp) -> bool {
        Duration::try_from(now.duration_since(self.at)).unwrap_or_default() < window
    }
}
