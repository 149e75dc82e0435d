//! Who is calling: each caller's requests, errors, streams and bytes, in bounded memory.
//!
//! A request adds to the [`Tally`] of its caller on its cluster, with no lock or look-up. Every few
//! seconds the tallies are emptied into the present [`Period`], which keeps only its busiest rows.

mod ranking;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use smart_default::SmartDefault;
use tokio::time::{Instant, sleep};

use super::{Counted, Gauge};
use crate::model::{CallerTraffic, ClusterId, TrafficCounts, TrafficReport};
use ranking::{Ranking, busiest};

const COLLECT_EVERY: Duration = Duration::from_secs(5);
/// A report covers the present [`Period`] and the one before it.
const WINDOW: Duration = Duration::from_mins(1);
const MAX_CALLERS: usize = 2_000;
const MAX_CALLERS_ON_CLUSTERS: usize = 20_000;
const MAX_REPORTED: usize = 100;

type UserName = Arc<str>;

pub struct Traffic {
    tallies: Mutex<Vec<Arc<Tally>>>,
    tables: Mutex<Tables>,
}

/// What one caller has done on one cluster since the last collection.
pub struct Tally {
    user: UserName,
    cluster: ClusterId,
    requests: AtomicU64,
    errors: AtomicU64,
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
    streams: Gauge,
}

#[derive(Default)]
struct Tables {
    present: Period,
    previous: Period,
    /// The running totals of the callers that have series of their own.
    series: HashMap<UserName, TrafficCounts>,
    /// The running total of all other callers.
    other_series: TrafficCounts,
    max_series: usize,
}

#[derive(SmartDefault)]
struct Period {
    #[default(Instant::now())]
    began: Instant,
    total: TrafficCounts,
    #[default(Ranking::new(MAX_CALLERS))]
    callers: Ranking<UserName>,
    #[default(Ranking::new(MAX_CALLERS_ON_CLUSTERS))]
    callers_on_clusters: Ranking<(UserName, ClusterId)>,
}

impl Traffic {
    /// `max_series` is how many callers get series of their own.
    pub fn new(max_series: usize) -> Self {
        let tables = Tables { max_series, ..Tables::default() };
        Self { tallies: Mutex::default(), tables: Mutex::new(tables) }
    }

    /// A new tally, which is collected for as long as anything else holds it.
    pub fn tally(&self, user: UserName, cluster: ClusterId) -> Arc<Tally> {
        let tally = Arc::new(Tally {
            user,
            cluster,
            requests: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            request_bytes: AtomicU64::new(0),
            response_bytes: AtomicU64::new(0),
            streams: Gauge::default(),
        });
        self.tallies.lock().push(tally.clone());
        tally
    }

    /// Counts what has no tally, such as a refusal.
    pub fn add(&self, user: &UserName, cluster: Option<&ClusterId>, counts: TrafficCounts) {
        self.tables.lock().add(user, cluster, counts);
    }

    pub async fn collect_forever(&self) {
        loop {
            sleep(COLLECT_EVERY).await;
            self.collect();
            self.tables.lock().begin_window_if_due();
        }
    }

    /// The busiest callers of one cluster, or of the fleet.
    pub fn report(&self, cluster: Option<&ClusterId>) -> TrafficReport {
        let mut rows = self.collect_with_streams(cluster);
        let mut total = TrafficCounts::default();
        rows.values().for_each(|streams| total += *streams);
        let tables = self.tables.lock();
        for window in [&tables.previous, &tables.present] {
            let mut add =
                |user: &UserName, counts| *rows.entry(user.clone()).or_default() += counts;
            let Some(cluster) = cluster else {
                total += window.total;
                window.callers.rows().for_each(|(user, counts)| add(user, *counts));
                continue;
            };
            for ((user, _), counts) in
                window.callers_on_clusters.rows().filter(|(on, _)| on.1 == *cluster)
            {
                total += *counts;
                add(user, *counts);
            }
        }
        let seconds = tables.previous.began.elapsed().as_secs();
        drop(tables);
        let row = |(user, counts): (UserName, _)| CallerTraffic { user: user.to_string(), counts };
        TrafficReport {
            cluster: cluster.map(ToString::to_string),
            seconds,
            total,
            items: busiest(rows, MAX_REPORTED).into_iter().map(row).collect(),
        }
    }

    /// The running totals of each caller that has series, and those of the rest under an empty name.
    /// There are none unless the metric is on.
    pub fn series(&self) -> HashMap<UserName, TrafficCounts> {
        if self.tables.lock().max_series == 0 {
            return HashMap::new();
        }
        let streams = self.collect_with_streams(None);
        let tables = self.tables.lock();
        let mut series = tables.series.clone();
        let mut others = tables.other_series;
        for (user, open) in streams {
            *series.get_mut(&user).unwrap_or(&mut others) += open;
        }
        series.insert("".into(), others);
        series
    }

    /// Empties the tallies into the tables, and returns those that are still in use.
    fn collect(&self) -> Vec<Arc<Tally>> {
        // Work on a copy, so that a request that needs a new tally does not wait.
        let (unused, used) = {
            let mut tallies = self.tallies.lock();
            let unused =
                Vec::from_iter(tallies.extract_if(.., |tally| Arc::strong_count(tally) == 1));
            (unused, tallies.clone())
        };
        for tally in unused.iter().chain(&used) {
            let counts = tally.take();
            if counts != TrafficCounts::default() {
                self.add(&tally.user, Some(&tally.cluster), counts);
            }
        }
        used
    }

    /// Collects, and returns each caller's open streams.
    fn collect_with_streams(
        &self,
        cluster: Option<&ClusterId>,
    ) -> HashMap<UserName, TrafficCounts> {
        let mut rows = HashMap::<UserName, TrafficCounts>::new();
        for tally in self.collect() {
            let streams = tally.streams.get() as u64;
            if streams > 0 && cluster.is_none_or(|cluster| *cluster == tally.cluster) {
                rows.entry(tally.user.clone()).or_default().streams += streams;
            }
        }
        rows
    }
}

impl Tally {
    pub fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub fn count_request_bytes(&self, bytes: u64) {
        self.request_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn count_response_bytes(&self, bytes: u64) {
        self.response_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn count_stream(&self) -> Counted {
        self.streams.count()
    }

    fn take(&self) -> TrafficCounts {
        TrafficCounts {
            requests: self.requests.swap(0, Relaxed),
            errors: self.errors.swap(0, Relaxed),
            streams: 0,
            request_bytes: self.request_bytes.swap(0, Relaxed),
            response_bytes: self.response_bytes.swap(0, Relaxed),
        }
    }
}

impl Tables {
    fn add(&mut self, user: &UserName, cluster: Option<&ClusterId>, counts: TrafficCounts) {
        self.present.total += counts;
        self.present.callers.add(user.clone(), counts);
        if let Some(cluster) = cluster {
            self.present.callers_on_clusters.add((user.clone(), cluster.clone()), counts);
        }
        if self.series.len() < self.max_series {
            self.series.entry(user.clone()).or_default();
        }
        *self.series.get_mut(user).unwrap_or(&mut self.other_series) += counts;
    }

    fn begin_window_if_due(&mut self) {
        if self.present.began.elapsed() < WINDOW {
            return;
        }
        self.previous = std::mem::take(&mut self.present);
        // Give the series to the last period's busiest callers. A quiet caller keeps its series
        // until a busier one needs it.
        let rows = self.previous.callers.rows().map(|(user, counts)| (user.clone(), *counts));
        let busiest = busiest(rows, self.max_series).into_iter().map(|(user, _)| user);
        let mut series = HashMap::new();
        for user in busiest.chain(self.series.keys().cloned()) {
            if series.len() < self.max_series {
                let total = self.series.get(&user).copied().unwrap_or_default();
                series.insert(user, total);
            }
        }
        self.series = series;
    }
}
