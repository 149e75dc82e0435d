//! Quotas, so that no caller and no cluster can take the proxy from the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use tokio::time::Instant;

use crate::config::{Limits, Quota, Rate};
use crate::model::{ClusterId, Failure, Refusal};
use crate::net::budget::{self, Budget};
use crate::proxy::access::Grant;
use crate::util::digest::Digest;

pub struct Admission {
    /// The counters by caller and cluster. One look-up finds all three that a request needs.
    accounts: DashMap<(Digest, ClusterId), Arc<Account>>,
    callers: DashMap<Digest, Arc<Usage>>,
    clusters: DashMap<ClusterId, Arc<Usage>>,
    /// The limits, in the order of [`Account::usages`].
    ceilings: [Ceiling; 3],
    epoch: Instant,
    budget: Arc<Budget>,
}

/// Holds a request's place until it is dropped.
pub struct Permit {
    account: Arc<Account>,
    is_stream: bool,
}

struct Account {
    own: Usage,
    caller: Arc<Usage>,
    cluster: Arc<Usage>,
    memory: Arc<budget::Account>,
}

#[derive(Default)]
struct Usage {
    /// The open requests, and then the open streams.
    open: [AtomicU32; 2],
    /// Nanoseconds from the epoch until the requests so far have been paid for at the allowed rate.
    paid_until: AtomicU64,
}

struct Ceiling {
    setting: &'static str,
    open: [u32; 2],
    rate: Option<Rate>,
}

impl Admission {
    pub fn new(limits: &Limits, budget: Arc<Budget>) -> Self {
        Self {
            accounts: DashMap::new(),
            callers: DashMap::new(),
            clusters: DashMap::new(),
            ceilings: [
                Ceiling::new("perCallerAndCluster", &limits.per_caller_and_cluster),
                Ceiling::new("perCaller", &limits.per_caller),
                Ceiling::new("perCluster", &limits.per_cluster),
            ],
            epoch: Instant::now(),
            budget,
        }
    }

    pub fn admit(&self, grant: &Grant, now: Instant) -> Result<Permit, Refusal> {
        let permit =
            Permit { account: self.account(grant), is_stream: grant.request().is_stream() };
        let kind = usize::from(permit.is_stream);
        let usages = permit.account.usages();
        // Count the request before the check, so that dropping the permit undoes a refused one too.
        let before = usages.map(|usage| usage.open[kind].fetch_add(1, Relaxed));
        let over = |setting, what, limit| {
            Failure::TooManyRequests.because(format!(
                "this request is over limits.{setting}.{what} of {limit}; slow down, or raise the limit"
            ))
        };
        for (ceiling, before) in self.ceilings.iter().zip(before) {
            if before >= ceiling.open[kind] {
                return Err(over(
                    ceiling.setting,
                    ["requests", "streams"][kind],
                    ceiling.open[kind],
                ));
            }
        }
        for (ceiling, usage) in self.ceilings.iter().zip(usages) {
            if let Some(rate) = ceiling.rate.filter(|rate| !usage.pay(*rate, self.nanos(now))) {
                return Err(over(ceiling.setting, "rate.perSecond", rate.per_second.get()));
            }
        }
        Ok(permit)
    }

    /// Forgets the counters that hold nothing.
    pub fn prune(&self) {
        let now = self.nanos(Instant::now());
        let owes = |usage: &Usage| usage.paid_until.load(Relaxed) > now;
        self.accounts.retain(|_, account| {
            let is_used = Arc::strong_count(account) > 1 || Arc::strong_count(&account.memory) > 1;
            is_used || owes(&account.own)
        });
        self.callers.retain(|_, usage| Arc::strong_count(usage) > 1 || owes(usage));
        self.clusters.retain(|_, usage| Arc::strong_count(usage) > 1 || owes(usage));
        self.budget.prune();
    }

    fn account(&self, grant: &Grant) -> Arc<Account> {
        let key = (*grant.caller().account(), grant.cluster().clone());
        if let Some(account) = self.accounts.get(&key) {
            return account.clone();
        }
        let account = Account {
            own: Usage::default(),
            caller: self.callers.entry(key.0).or_default().clone(),
            cluster: self.clusters.entry(key.1.clone()).or_default().clone(),
            memory: self.budget.caller_on_cluster(&key.0, &key.1),
        };
        self.accounts.entry(key).or_insert(Arc::new(account)).clone()
    }

    fn nanos(&self, now: Instant) -> u64 {
        now.duration_since(self.epoch).as_nanos() as u64
    }
}

impl Account {
    /// The three usages, narrowest first, so that a caller over its own rate does not spend the
    /// cluster's.
    fn usages(&self) -> [&Usage; 3] {
        [&self.own, &self.caller, &self.cluster]
    }
}

impl Usage {
    /// The generic cell rate algorithm: a token bucket in one word.
    fn pay(&self, rate: Rate, now: u64) -> bool {
        let price = 1_000_000_000 / u64::from(rate.per_second.get());
        let credit = price * u64::from(rate.burst.unwrap_or(rate.per_second).get());
        let charge =
            |paid_until: u64| Some(paid_until.max(now) + price).filter(|due| *due <= now + credit);
        self.paid_until.fetch_update(Relaxed, Relaxed, charge).is_ok()
    }
}

impl Ceiling {
    fn new<const R: u32, const S: u32>(setting: &'static str, quota: &Quota<R, S>) -> Self {
        Self { setting, open: [quota.requests.get(), quota.streams.get()], rate: quota.rate }
    }
}

impl Permit {
    pub fn memory(&self) -> &Arc<budget::Account> {
        &self.account.memory
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        for usage in self.account.usages() {
            usage.open[usize::from(self.is_stream)].fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_allows_its_burst_and_then_refills() {
        let rate = Rate { per_second: 10.try_into().unwrap(), burst: 3.try_into().ok() };
        let usage = Usage::default();
        let allowed = |millis: u64| (0..9).filter(|_| usage.pay(rate, millis * 1_000_000)).count();
        assert_eq!([0, 50, 100, 60_000].map(allowed), [3, 0, 1, 3]);
    }
}
