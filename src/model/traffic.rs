//! Who has been calling, as the admin listener reports it.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrafficReport {
    /// `None` for the whole fleet.
    pub cluster: Option<String>,
    /// How far back the counts reach.
    pub seconds: u64,
    /// The sum over all callers, including any that `items` leaves out. For one cluster, it lacks those
    /// that were too quiet to be counted.
    pub total: TrafficCounts,
    /// The busiest callers, busiest first.
    pub items: Vec<CallerTraffic>,
}

#[derive(Deserialize, Serialize)]
pub struct CallerTraffic {
    pub user: String,
    #[serde(flatten)]
    pub counts: TrafficCounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrafficCounts {
    pub requests: u64,
    /// Replies with a code of 400 or more, whether the cluster's or the proxy's.
    pub errors: u64,
    /// The streams that are open now.
    pub streams: u64,
    pub request_bytes: u64,
    pub response_bytes: u64,
}

impl TrafficReport {
    pub const HEADINGS: [&str; 7] =
        ["User", "Requests", "Share", "Errors", "Streams", "Sent", "Received"];

    /// A row of text for each caller, under [`Self::HEADINGS`].
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        self.items.iter().map(|CallerTraffic { user, counts }| {
            let share = 100.0 * counts.requests as f64 / self.total.requests.max(1) as f64;
            [
                user.clone(),
                counts.requests.to_string(),
                format!("{share:.0}%"),
                counts.errors.to_string(),
                counts.streams.to_string(),
                size(counts.request_bytes),
                size(counts.response_bytes),
            ]
        })
    }
}

impl AddAssign for TrafficCounts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        self.streams += other.streams;
        self.request_bytes += other.request_bytes;
        self.response_bytes += other.response_bytes;
    }
}

/// A size as kubectl writes one, with at most four digits.
fn size(bytes: u64) -> String {
    let mut units = [("", 0), ("Ki", 10), ("Mi", 20), ("Gi", 30)].into_iter();
    let (unit, shift) = units.find(|(_, shift)| bytes >> shift < 10_000).unwrap_or(("Ti", 40));
    format!("{}{unit}", bytes >> shift)
}
