//! The checks of a deletion or an eviction that depend on its options.

use jiff::Timestamp;

use super::Write;
use crate::cluster::locks::Deletion;
use crate::model::{Failure, Refusal, Verb};
use crate::proxy::delete_options::DeleteOptions;
use crate::proxy::deletion_counter::NotCounted;

impl Write<'_> {
    pub(super) async fn check_deletion(&mut self, sees_a_user: bool) -> Result<(), Refusal> {
        let (open, api) = (self.open, self.open.api());
        let (caller, now) = (open.grant.caller().identity(), Timestamp::now());
        let mut budgets = open.cluster.seen_locks.budgets.clone();
        budgets.retain(|budget| budget.covers(caller, &api.resource, &api.name, now));
        // The API server refuses an unsafe deletion of a collection or a subresource.
        let may_be_unsafe = api.verb == Verb::Delete && !sees_a_user;
        if !may_be_unsafe && budgets.is_empty() && self.exchange.audit.is_none() {
            return Ok(());
        }

        let options = DeleteOptions::read(api, self.request).await?;
        let is_dry_run = options.as_ref().is_some_and(DeleteOptions::is_dry_run);
        self.exchange.note(|entry| entry.set_dry_run(is_dry_run));
        if may_be_unsafe {
            self.check_unsafe_option(options).await?;
        }
        let Some(counter) = self.deletions.filter(|_| !is_dry_run) else { return Ok(()) };
        // A tenant's budgets are last in the list. They go first, so that a deletion which they refuse
        // does not count against the fleet's.
        for budget in budgets.into_iter().rev() {
            let id = &open.cluster.id;
            let deletion = Deletion { user: caller.user.clone(), cluster: id.to_string() };
            match counter.count(&budget, deletion).await {
                Ok(()) => {}
                Err(NotCounted::Over(lock)) => {
                    self.exchange.note(|entry| entry.set_lock(&lock.status.name));
                    return Err(lock.refusal(id));
                }
                Err(NotCounted::Unavailable(cause)) => {
                    return Err(Failure::BudgetUnavailable.because(format!(
                        "this deletion was not sent, since it could not be counted against \
                         {budget}: {cause}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Deleting an object that cannot be read skips its finalizers, and so needs a verb of its own.
    /// `options` is `None` if they are malformed.
    async fn check_unsafe_option(&self, options: Option<DeleteOptions>) -> Result<(), Refusal> {
        if options.as_ref().is_some_and(|options| options.is_unsafe != Some(true)) {
            return Ok(());
        }
        let unsafely = self.open.api().with_verb(Verb::UnsafeDelete);
        match self.open.denial(self.access, &unsafely).await? {
            None => Ok(()),
            Some(refusal) if options.is_some() => Err(refusal),
            Some(_) => Err(Failure::BadRequest.because(
                "a deletion's options must be DeleteOptions in JSON, YAML, protobuf or CBOR, as its \
                 Content-Type says",
            )),
        }
    }
}
