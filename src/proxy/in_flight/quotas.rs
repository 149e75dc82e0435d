//! Quotas, so that no caller and no cluster can take the proxy from the others.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::{LimitOverride, Limits, Quota, QuotaOverride, Rate};
use crate::metrics::{Tally, Traffic};
use crate::model::{ClusterId, Failure, Identity, Refusal};
use crate::net::budget::{Account, Budget};
use crate::proxy::access::{Caller, Grant};
use crate::util::digest::Digest;
use crate::util::per_thread::PerThread;

type PairKey = (Digest, ClusterId);

pub struct Quotas {
    /// Each thread's records. One look-up finds all that a request is counted in.
    records: PerThread<Mutex<HashMap<PairKey, Arc<CallerOnCluster>>>>,
    pairs: DashMap<PairKey, Arc<Usage>>,
    callers: DashMap<Digest, Arc<Usage>>,
    clusters: DashMap<ClusterId, Arc<Usage>>,
    /// The limits, in the order of [`CallerOnCluster::usages`].
    ceilings: [Ceiling; 3],
    overrides: Vec<(LimitOverride, [Ceiling; 3])>,
    traffic: Arc<Traffic>,
    epoch: Instant,
    budget: Arc<Budget>,
}

/// Counts a request against its quotas until it is dropped.
pub struct QuotaPermit {
    pub record: Arc<CallerOnCluster>,
    is_stream: bool,
}

/// Where one thread counts one caller's requests to one cluster.
pub struct CallerOnCluster {
    /// The usage of the pair, the caller and the cluster. All threads share these, since a quota is
    /// exact. The narrowest is first, so that a caller over its own rate does not spend the cluster's.
    usages: [Arc<Usage>; 3],
    pub account: Arc<Account>,
    pub tally: Arc<Tally>,
}

#[derive(Default)]
struct Usage {
    /// The open requests, and then the open streams.
    open: [AtomicU32; 2],
    /// The time, in nanoseconds from `Quotas::epoch`, by which the allowed rate would have let in
    /// all the requests so far.
    paid_until: AtomicU64,
}

/// One quota. Each limit comes with the setting that it was taken from.
#[derive(Clone)]
struct Ceiling {
    /// The limits on open requests, and then on open streams.
    open: [(u32, String); 2],
    rate: Option<(Rate, String)>,
}

impl Quotas {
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
            records: PerThread::default(),
            pairs: DashMap::default(),
            callers: DashMap::default(),
            clusters: DashMap::default(),
            overrides: limits.overrides.iter().enumerate().map(overridden).collect(),
            ceilings: [own, caller, cluster],
            traffic,
            epoch: Instant::now(),
            budget,
        }
    }

    pub fn take(
        &self,
        grant: &Grant,
        cluster: &ClusterId,
        now: Instant,
    ) -> Result<QuotaPermit, Refusal> {
        let record = self.record(grant.caller(), cluster);
        let permit = QuotaPermit { record, is_stream: grant.request().is_stream() };
        let kind = usize::from(permit.is_stream);
        let usages = &permit.record.usages;
        // Count the request before the check, so that dropping the permit undoes a refused one too.
        let before = usages.each_ref().map(|usage| usage.open[kind].fetch_add(1, Relaxed));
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

    /// Forgets the calling thread's records that no request holds.
    pub fn forget_unused_records(&self) {
        self.records.own().lock().retain(|_, record| Arc::strong_count(record) > 1);
    }

    /// Forgets the usages and the parties that count nothing.
    pub fn prune(&self) {
        let now = self.nanos(Instant::now());
        let is_used = |usage: &mut Arc<Usage>| {
            Arc::strong_count(usage) > 1 || usage.paid_until.load(Relaxed) > now
        };
        self.pairs.retain(|_, usage| is_used(usage));
        self.callers.retain(|_, usage| is_used(usage));
        self.clusters.retain(|_, usage| is_used(usage));
        self.budget.prune();
    }

    fn ceilings_of(&self, caller: &Identity) -> &[Ceiling; 3] {
        let mut overrides = self.overrides.iter();
        let own = overrides.find(|(entry, _)| caller.is_among(&entry.users, &entry.groups));
        own.map_or(&self.ceilings, |(_, ceilings)| ceilings)
    }

    fn record(&self, caller: &Caller, cluster: &ClusterId) -> Arc<CallerOnCluster> {
        fn usage<K: Eq + Hash>(usages: &DashMap<K, Arc<Usage>>, key: K) -> Arc<Usage> {
            usages.entry(key).or_default().clone()
        }
        let user = *caller.user_key();
        let new = || CallerOnCluster {
            usages: [
                usage(&self.pairs, (user, cluster.clone())),
                usage(&self.callers, user),
                usage(&self.clusters, cluster.clone()),
            ],
            account: self.budget.caller_on_cluster(&user, cluster),
            tally: self.traffic.tally(caller.short_name().clone(), cluster.clone()),
        };
        let mut records = self.records.own().lock();
        records.entry((user, cluster.clone())).or_insert_with(|| new().into()).clone()
    }

    fn nanos(&self, now: Instant) -> u64 {
        now.duration_since(self.epoch).as_nanos() as u64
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

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        for usage in &self.record.usages {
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
