//! The memory that one query's pages share. A page is held whole, since half of one must never be sent.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::page::SMALL;

pub struct PageBudget {
    /// The free bytes, as permits.
    budget: Arc<Semaphore>,
    /// One page at a time may go beyond the budget, or pages that each hold a part would all wait.
    overdraft: Arc<Semaphore>,
}

/// One page's part of the budget.
#[derive(Default)]
pub struct PagePermit {
    bytes: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl PageBudget {
    pub fn new(budget: usize) -> Self {
        Self { budget: Semaphore::new(budget).into(), overdraft: Semaphore::new(1).into() }
    }

    /// Waits until `permit` covers a page of this size. Small pages are free.
    pub async fn grow(&self, permit: &mut PagePermit, size: usize) {
        let held = SMALL + permit.bytes.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if size <= held || permit.overdraft.is_some() {
            return;
        }
        let more = u32::try_from(size - held).unwrap_or(u32::MAX);
        tokio::select! {
            biased;
            Ok(more) = self.budget.clone().acquire_many_owned(more) => match &mut permit.bytes {
                Some(held) => held.merge(more),
                none => *none = Some(more),
            },
            overdraft = self.overdraft.clone().acquire_owned() => permit.overdraft = overdraft.ok(),
        }
    }
}
