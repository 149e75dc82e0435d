//! A limit on how many requests of one kind each caller has in flight.

use std::num::NonZeroU32;
use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::{Failure, Refusal};
use crate::net::budget::{Budget, Charge, Need};
use crate::proxy::access::Caller;
use crate::util::digest::Digest;

/// The memory of an answer, apart from a query's pages and what a watch remembers.
const REQUEST_COST: usize = 256 << 10;

pub struct FleetLimit {
    setting: &'static str,
    limit: usize,
    by_caller: DashMap<Digest, Arc<Semaphore>>,
}

/// What a request holds until its answer has been read.
pub struct FleetPermit {
    _permit: OwnedSemaphorePermit,
    _charge: Charge,
}

impl FleetLimit {
    pub fn new(setting: &'static str, limit: NonZeroU32) -> Self {
        Self { setting, limit: limit.get() as usize, by_caller: DashMap::new() }
    }

    pub fn take(&self, caller: &Caller, budget: &Budget) -> Result<FleetPermit, Refusal> {
        let Self { setting, limit, by_caller } = self;
        by_caller.retain(|_, places| Arc::strong_count(places) > 1);
        let places =
            by_caller.entry(*caller.user_key()).or_insert_with(|| Semaphore::new(*limit).into());
        let permit = places.clone().try_acquire_owned().map_err(|_| {
            Failure::TooManyRequests.because(format!(
                "this request is over limits.{setting} of {limit}; slow down, or raise the limit"
            ))
        })?;
        let charge = budget.caller(caller.user_key()).charge(REQUEST_COST, Need::NewWork)?;
        Ok(FleetPermit { _permit: permit, _charge: charge })
    }
}

impl FleetPermit {
    pub async fn hold_during<T>(self, work: impl Future<Output = T>) -> T {
        work.await
    }
}
