//! Counts a deletion against a budget before it is sent.
//!
//! The count is the budget's status in the management cluster. Each write names the version that it
//! was worked out from, so the count is exact however many replicas write it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::cluster::locks::{
    BrakeKind, BudgetAction, CountVerdict, Deletion, DeletionBudget, Lock,
};
use crate::net::management::{CallError, Management, Occurrence};
use crate::util::backoff::Backoff;

pub struct DeletionCounter {
    management: Management,
    writes_events: bool,
    /// The deletions that wait, by the namespace and name of each budget that is being written.
    queues: Mutex<HashMap<(String, String), DeletionBatch>>,
}

#[derive(Clone)]
pub enum NotCounted {
    Over(Arc<Lock>),
    Unavailable(String),
}

type CountOutcome = Result<(), NotCounted>;
type DeletionBatch = HashMap<Deletion, Vec<oneshot::Sender<CountOutcome>>>;

impl DeletionCounter {
    pub fn new(management: Management, writes_events: bool) -> Self {
        Self { management, writes_events, queues: Mutex::default() }
    }

    pub async fn count(
        &'static self,
        budget: &Arc<DeletionBudget>,
        deletion: Deletion,
    ) -> CountOutcome {
        if budget.counts.load().has(&deletion, &budget.spec, Timestamp::now()) {
            return Ok(());
        }
        let (sender, outcome) = oneshot::channel();
        // A budget that only reports delays nothing and refuses nothing.
        let waits = budget.spec.action == BudgetAction::Lock;
        match self.queues.lock().entry((budget.namespace.clone(), budget.name.clone())) {
            Entry::Occupied(queue) => queue.into_mut(),
            Entry::Vacant(queue) => {
                self.management.runtime.spawn(self.work_off(queue.key().clone(), budget.clone()));
                queue.insert(DeletionBatch::new())
            }
        }
        .entry(deletion)
        .or_default()
        .extend(waits.then_some(sender));
        if !waits {
            return Ok(());
        }
        // The wait is for the batch before this one, and then for this one.
        let outcome = timeout(2 * self.management.timeout, outcome).await.ok().and_then(Result::ok);
        outcome.unwrap_or_else(|| Err(unavailable("it did not answer in time")))
    }

    /// Settles one budget's deletions in batches, so that a replica never conflicts with itself.
    async fn work_off(&self, key: (String, String), budget: Arc<DeletionBudget>) {
        while let Some(batch) = self.next_batch(&key) {
            let (deletions, waiters): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let outcomes = self.settle(&budget, &deletions).await.unwrap_or_else(|error| {
                warn!(%budget, error = error.to_string(), "cannot count deletions");
                vec![Err(unavailable(&error.to_string())); deletions.len()]
            });
            for (waiters, outcome) in waiters.into_iter().zip(outcomes) {
                waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
            }
        }
    }

    fn next_batch(&self, key: &(String, String)) -> Option<DeletionBatch> {
        let mut queues = self.queues.lock();
        let batch = std::mem::take(queues.get_mut(key)?);
        if batch.is_empty() {
            queues.remove(key);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    }

    async fn settle(
        &self,
        known: &DeletionBudget,
        deletions: &[Deletion],
    ) -> Result<Vec<CountOutcome>, CallError> {
        let deadline = Instant::now() + self.management.timeout;
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
        let (budget, verdicts) = loop {
            match self.write_counts(known, deletions).await {
                Err(error) if error.code == Some(409) && Instant::now() < deadline => {
                    backoff.wait().await
                }
                outcome => break outcome?,
            }
        };
        // The watch will bring these counts too, but the caller's next deletion may come first.
        if budget.reference.uid == known.reference.uid {
            known.counts.store(budget.counts.load_full());
        }
        let mut refusals = HashMap::new();
        let mut outcomes = Vec::new();
        for (Deletion { user, cluster }, verdict) in deletions.iter().zip(verdicts) {
            outcomes.push(match verdict {
                CountVerdict::Within => Ok(()),
                CountVerdict::Full => Err(NotCounted::Unavailable("its status is full".into())),
                CountVerdict::Over => match refusals.entry(user) {
                    Entry::Occupied(known) => CountOutcome::clone(known.get()),
                    Entry::Vacant(new) => {
                        new.insert(self.go_over(&budget, user, cluster).await).clone()
                    }
                },
            });
        }
        Ok(outcomes)
    }

    /// One attempt. Returns the budget as it then is, and a verdict for each deletion.
    async fn write_counts(
        &self,
        known: &DeletionBudget,
        deletions: &[Deletion],
    ) -> Result<(DeletionBudget, Vec<CountVerdict>), CallError> {
        let api = BrakeKind::DeletionBudget.api(&self.management.client, &known.namespace);
        let object = self.management.call(api.get(&known.name)).await?;
        let budget = DeletionBudget::read(&object)
            .map_err(|_| CallError::unanswered("the budget cannot be read"))?;
        let (before, now) = (budget.counts.load_full(), Timestamp::now());
        let mut counts = (*before).clone();
        let verdicts = Vec::from_iter(deletions.iter().map(|it| counts.add(it, &budget.spec, now)));
        if counts != *before {
            let metadata = json!({"resourceVersion": object.resource_version()});
            let patch = Patch::Merge(json!({"metadata": metadata, "status": counts}));
            self.management
                .call(api.patch_status(&known.name, &PatchParams::default(), &patch))
                .await?;
            budget.counts.store(counts.into());
        }
        Ok((budget, verdicts))
    }

    /// Makes the Lock and the Event for a user that has gone over. The count still refuses that user
    /// if they cannot be written.
    async fn go_over(&self, budget: &DeletionBudget, user: &str, cluster: &str) -> CountOutcome {
        let (object, lock) = budget.lock_for(user);
        let (name, is_locking) = (&lock.status.name, budget.spec.action == BudgetAction::Lock);
        let mut message = format!("user {user} went over {budget} with a deletion in {cluster}");
        if is_locking {
            message += &format!("; the lock {name} stops its deletions until it is lifted");
            let api = BrakeKind::Lock.api(&self.management.client, &budget.namespace);
            match self.management.call(api.create(&PostParams::default(), &object)).await {
                Ok(_) => warn!(user, %budget, lock = name, "a caller went over a deletion budget"),
                Err(error) if error.code == Some(409) => {}
                Err(error) => {
                    warn!(user, %budget, error = error.to_string(), "cannot create a Lock")
                }
            }
        }
        if self.writes_events {
            let event = Occurrence {
                object: budget.reference.clone(),
                key: format!("{:?} {name}", budget.reference.uid),
                is_warning: true,
                reason: "BudgetExceeded".into(),
                message,
            };
            if let Err(error) = self.management.clone().write_event(event).await {
                warn!(%budget, error = error.to_string(), "cannot write an Event");
            }
        }
        if is_locking { Err(NotCounted::Over(lock.into())) } else { Ok(()) }
    }
}

fn unavailable(cause: &str) -> NotCounted {
    NotCounted::Unavailable(format!("in the management cluster: {cause}"))
}
