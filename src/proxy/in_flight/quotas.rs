//! Quotas, so that no caller and no cluster can take the proxy from the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use foldhash::fast::RandomState;
use tokio::time::Instant;

use crate::config::{LimitOverride, Limits, Quota, QuotaOverride, Rate};
use crate::metrics::{Tally, Traffic};
use crate::model::{ClusterId, Failure, Identity, Refusal};
use crate::net::budget::{self, Budget};
use crate::proxy::access::Grant;
use crate::util::digest::Digest;

pub struct Admission {
    /// The counters by caller and cluster. One look-up finds all three that a request needs.
    accounts: DashMap<(Digest, ClusterId), Arc<Account>, RandomState>,
    callers: DashMap<Digest, Arc<Usage>, RandomState>,
    clusters: DashMap<ClusterId, Arc<Usage>, RandomState>,
    /// The limits, in the order of [`Account::usages`].
    ceilings: [Ceiling; 3],
    overrides: Vec<(LimitOverride, [Ceiling; 3])>,
    traffic: Arc<Traffic>,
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
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Usage {
    /// The open requests, and then the open streams.
    open: [AtomicU32; 2],
    /// Nanoseconds from the epoch until the requests so far have been paid for at the allowed rate.
    paid_until: AtomicU64,
}

/// One quota. Each limit comes with the setting that it was taken from.
#[derive(Clone)]
struct Ceiling {
    /// The limits on open requests, and then on open streams.
    open: [(u32, String); 2],
    rate: Option<(Rate, String)>,
}

impl Admission {
    pub fn new(limits: &Limits, budget: Arc<Budget>, traffic: Arc<Traffic>) -> Self {
        let own = Ceiling::new("perCallerAndCluster", &limits.per_caller_and_cluster);
        let caller = Ceiling::new("perCaller", &limits.per_caller);
        let cluster = Ceiling::new("perCluster", &limits.per_cluster);
        let overridden = |(index, entry): (usize, &LimitOverride)| {
            let name = |quota| format!("overrides[{index}].{quota}");
            let own = own.with(&name("perCallerAndCluster"), entry.per_caller_and_cluster);
            let caller = caller.with(&name("perCaller"), entry.per_caller);
            (entry.clone(), [own, caller, cluster.clone()])
        };
        Self {
            accounts: DashMap::default(),
            callers: DashMap::default(),
            clusters: DashMap::default(),
            overrides: limits.overrides.iter().enumerate().map(overridden).collect(),
            ceilings: [own, caller, cluster],
            traffic,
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
        let over = |setting: &str, limit: u32| {
            Failure::TooManyRequests.because(format!(
                "this request is over limits.{setting} of {limit}; slow down, or raise the limit"
            ))
        };
        let ceilings = self.ceilings_of(grant.caller().identity());
        for (ceiling, before) in ceilings.iter().zip(before) {
            let (limit, setting) = &ceiling.open[kind];
            if before >= *limit {
                return Err(over(setting, *limit));
            }
        }
        for (ceiling, usage) in ceilings.iter().zip(usages) {
            if let Some((rate, setting)) = &ceiling.rate
                && !usage.pay(*rate, self.nanos(now))
            {
                return Err(over(setting, rate.per_second.get()));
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

    fn ceilings_of(&self, caller: &Identity) -> &[Ceiling; 3] {
        let mut overrides = self.overrides.iter();
        let own = overrides.find(|(entry, _)| caller.is_among(&entry.users, &entry.groups));
        own.map_or(&self.ceilings, |(_, ceilings)| ceilings)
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
            tally: self.traffic.tally(grant.caller().short_name().clone(), key.1.clone()),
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
    fn new<const R: u32, const S: u32>(name: &str, quota: &Quota<R, S>) -> Self {
        let Quota { requests, streams, rate } = *quota;
        let unlimited = Self { open: [(); 2].map(|()| (u32::MAX, String::new())), rate: None };
        unlimited
            .with(name, QuotaOverride { requests: Some(requests), streams: Some(streams), rate })
    }

    fn with(&self, name: &str, quota: QuotaOverride) -> Self {
        let mut ceiling = self.clone();
        if let Some(requests) = quota.requests {
            ceiling.open[0] = (requests.get(), format!("{name}.requests"));
        }
        if let Some(streams) = quota.streams {
            ceiling.open[1] = (streams.get(), format!("{name}.streams"));
        }
        if let Some(rate) = quota.rate {
            ceiling.rate = Some((rate, format!("{name}.rate.perSecond")));
        }
        ceiling
    }
}

impl Permit {
    pub fn tally(&self) -> &Arc<Tally> {
        &self.account.tally
    }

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
