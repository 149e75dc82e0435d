//! A table of counts with a bounded number of rows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use crate::model::TrafficCounts;

/// When it is full, it forgets its quietest quarter. A busy row so keeps its exact counts, however
/// many quiet ones pass through.
pub struct Ranking<K> {
    rows: HashMap<K, TrafficCounts>,
    limit: usize,
}

impl<K: Hash + Ord> Ranking<K> {
    pub fn new(limit: usize) -> Self {
        Self { rows: HashMap::new(), limit }
    }

    pub fn add(&mut self, key: K, counts: TrafficCounts) {
        if self.rows.len() >= self.limit && !self.rows.contains_key(&key) {
            let kept = busiest(self.rows.drain(), self.limit / 4 * 3);
            self.rows.extend(kept);
        }
        *self.rows.entry(key).or_default() += counts;
    }

    pub fn rows(&self) -> impl Iterator<Item = (&K, &TrafficCounts)> {
        self.rows.iter()
    }
}

/// The `limit` busiest rows, busiest first.
pub fn busiest<K: Ord>(
    rows: impl IntoIterator<Item = (K, TrafficCounts)>,
    limit: usize,
) -> Vec<(K, TrafficCounts)> {
    let rank =
        |counts: &TrafficCounts| Reverse((counts.requests, counts.streams, counts.response_bytes));
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable_by(|a, b| (rank(&a.1), &a.0).cmp(&(rank(&b.1), &b.0)));
    rows.truncate(limit);
    rows
}
