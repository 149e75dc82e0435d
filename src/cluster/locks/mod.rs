//! Locks and deletion budgets: how they are stored, and which requests each covers.

mod counts;
mod deletion_budget;
mod index;
mod lock;
mod set;
mod stored;
#[cfg(test)]
mod tests;

pub use counts::{CountVerdict, Deletion};
pub use deletion_budget::DeletionBudget;
pub use index::ClusterLocks;
pub use lock::{Act, Lock};
pub use set::{Brake, BrakeKey, LockSet};
pub use stored::{
    Approval, BrakeKind, BudgetAction, BudgetSpec, CallerScope, ClusterScope, LockSpec, spec_of,
};
