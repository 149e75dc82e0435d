//! Repeated measurements of one thing.

use std::fmt;

/// Measurements, in the order in which they were taken.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        self.sorted()[self.0.len() / 2]
    }

    /// Divides each sample by `other`'s from the same round, which cancels a shared machine's
    /// drift.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }
}

/// Shows the median, followed by the least and the greatest sample in brackets.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = self.median();
        let sorted = self.sorted();
        let digits = usize::from(median < 100.0) + usize::from(median < 10.0);
        let least = sorted[0];
        let greatest = sorted[sorted.len() - 1];
        write!(f, "{median:.digits$} ({least:.digits$}–{greatest:.digits$})")
    }
}
