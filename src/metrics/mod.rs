//! The proxy's counters. `admin` turns them into a scrape.
//!
//! Each thread has its own copy of every counter that a warm request adds to.

mod traffic;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use prometheus::local::LocalHistogram;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};
use strum::{EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};

pub use traffic::{Tally, Traffic};

use crate::config::Config;
use crate::model::{Failure, Verb};
use crate::util::per_thread::PerThread;

const DURATION_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

/// The series that belong to no one cluster.
pub struct Metrics {
    pub registry: Registry,
    pub caller_connections: Gauge,
    pub traffic: Arc<Traffic>,
    pub audit_dropped: IntCounter,
    pub token_cache: CacheCounters,
    pub access_cache: CacheCounters,
    durations: HistogramVec,
    /// What each thread has observed since the last scrape, by verb.
    new_durations: PerThread<Mutex<[Option<LocalHistogram>; Verb::COUNT]>>,
    errors: IntCounterVec,
    replays: IntCounterVec,
}

#[derive(Clone)]
pub struct CacheCounters {
    hits: IntCounter,
    /// Each thread's hits since the last scrape.
    new_hits: Arc<PerThread<AtomicU64>>,
    pub misses: IntCounter,
    pub stale: IntCounter,
}

#[derive(Clone, Copy, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ReplayCause {
    Unauthorized,
    Unprocessed,
    ConnectionLost,
}

/// One cluster's counters. The cluster owns them, so its series end with it and no late request
/// brings them back.
#[derive(Default)]
pub struct ClusterCounters {
    pub connections: Gauge,
    pub rotations: AtomicU64,
    threads: PerThread<ThreadCounters>,
}

#[derive(Default)]
struct ThreadCounters {
    requests: Mutex<Vec<(Series, u64)>>,
    streams: Gauge,
}

type Series = (Verb, Code);

/// A reply's status as a label. A cluster chooses it, so one that HTTP does not define counts only
/// by its class, and cannot multiply the series.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Code {
    #[display("{}", _0.as_str())]
    Defined(StatusCode),
    #[display("{_0}xx")]
    Class(u16),
}

/// A count of things that exist, each of which holds a [`Counted`].
#[derive(Clone, Default)]
pub struct Gauge(Arc<AtomicUsize>);

/// Adds one to a [`Gauge`] until it is dropped.
pub struct Counted(Arc<AtomicUsize>);

impl Metrics {
    pub fn new(config: &Config) -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counters = |name: &str, help: &str, label| {
            let counters = IntCounterVec::new(Opts::new(name, help), &[label])?;
            registry.register(Box::new(counters.clone())).map(|()| counters)
        };
        let hits = counters(
            "fleetgate_review_cache_hits_total",
            "Reviews answered from the cache.",
            "review",
        )?;
        let misses = counters(
            "fleetgate_review_cache_misses_total",
            "Reviews sent to the management cluster.",
            "review",
        )?;
        let stale = counters(
            "fleetgate_review_cache_stale_total",
            "Expired answers used because the management cluster gave no new one.",
            "review",
        )?;
        let cache = |review: &str| CacheCounters {
            hits: hits.with_label_values(&[review]),
            new_hits: Arc::default(),
            misses: misses.with_label_values(&[review]),
            stale: stale.with_label_values(&[review]),
        };
        let durations = HistogramOpts::new(
            "fleetgate_request_duration_seconds",
            "Time from an authorized request to its reply's headers.",
        );
        let metrics = Self {
            caller_connections: Gauge::default(),
            traffic: Arc::new(Traffic::new(
                config.caller_metrics.map_or(0, |on| on.max_callers.get().into()),
            )),
            audit_dropped: IntCounter::new(
                "fleetgate_audit_dropped_total",
                "Audit lines lost to a slow or failing sink.",
            )?,
            token_cache: cache("token"),
            access_cache: cache("access"),
            durations: HistogramVec::new(durations.buckets(DURATION_BUCKETS.into()), &["verb"])?,
            new_durations: PerThread::default(),
            errors: counters(
                "fleetgate_errors_total",
                "Replies made by the proxy itself.",
                "reason",
            )?,
            replays: counters("fleetgate_replays_total", "Requests sent again.", "cause")?,
            registry,
        };
        metrics.registry.register(Box::new(metrics.durations.clone()))?;
        metrics.registry.register(Box::new(metrics.audit_dropped.clone()))?;
        #[cfg(target_os = "linux")]
        metrics
            .registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        // Start each series at zero. One that appears with its first event hides that event from
        // `rate()`.
        for failure in Failure::iter() {
            metrics.errors.with_label_values(&[failure.reason()]);
        }
        for cause in ReplayCause::iter() {
            metrics.replays.with_label_values(&[<&str>::from(cause)]);
        }
        Ok(metrics)
    }

    pub fn observe(&self, verb: Verb, duration: Duration) {
        let mut by_verb = self.new_durations.own().lock();
        by_verb[verb as usize]
            .get_or_insert_with(|| self.durations.with_label_values(&[verb.as_str()]).local())
            .observe(duration.as_secs_f64());
    }

    /// The registry, with every thread's counts added.
    pub fn gathered(&self) -> &Registry {
        for thread in self.new_durations.all() {
            thread.lock().iter().flatten().for_each(LocalHistogram::flush);
        }
        for CacheCounters { hits, new_hits, .. } in [&self.token_cache, &self.access_cache] {
            hits.inc_by(new_hits.all().map(|thread| thread.swap(0, Relaxed)).sum());
        }
        &self.registry
    }

    pub fn count_error(&self, failure: Failure) {
        self.errors.with_label_values(&[failure.reason()]).inc();
    }

    pub fn count_replay(&self, cause: ReplayCause) {
        self.replays.with_label_values(&[<&str>::from(cause)]).inc();
    }
}

impl CacheCounters {
    pub fn count_hit(&self) {
        self.new_hits.own().fetch_add(1, Relaxed);
    }
}

impl ClusterCounters {
    pub fn count_request(&self, verb: Verb, code: StatusCode) {
        let code = match code.canonical_reason() {
            Some(_) => Code::Defined(code),
            None => Code::Class(code.as_u16() / 100),
        };
        let mut counts = self.threads.own().requests.lock();
        match counts.iter_mut().find(|(key, _)| *key == (verb, code)) {
            Some((_, count)) => *count += 1,
            None => counts.push(((verb, code), 1)),
        }
    }

    pub fn count_stream(&self) -> Counted {
        self.threads.own().streams.count()
    }

    pub fn streams(&self) -> usize {
        self.threads.all().map(|thread| thread.streams.get()).sum()
    }

    pub fn requests(&self) -> BTreeMap<Series, u64> {
        let mut totals = BTreeMap::new();
        for thread in self.threads.all() {
            for (key, count) in thread.requests.lock().iter() {
                *totals.entry(*key).or_default() += count;
            }
        }
        totals
    }
}

impl Gauge {
    pub fn count(&self) -> Counted {
        self.0.fetch_add(1, Relaxed);
        Counted(self.0.clone())
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
