//! What the connections to one endpoint have measured of the way there.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// From this round trip on, a cluster is outside the proxy's region, and the link costs more than
/// compression or a large window does.
const FAR: Duration = Duration::from_millis(10);

/// Each figure is zero until it has been measured.
#[derive(Default)]
pub struct KnownLink {
    round_trip_micros: AtomicU32,
    window: AtomicU32,
}

impl KnownLink {
    pub fn round_trip(&self) -> Option<Duration> {
        let micros = self.round_trip_micros.load(Relaxed);
        (micros > 0).then(|| Duration::from_micros(micros.into()))
    }

    pub fn is_far(&self) -> bool {
        self.round_trip().is_some_and(|round_trip| round_trip >= FAR)
    }

    /// An answer can be late but never early, so the figure falls at once and rises slowly.
    pub fn note_round_trip(&self, took: Duration) {
        let most = self.round_trip().map_or(took, |known| known + known / 4 + FAR / 10);
        let micros = u32::try_from(took.min(most).as_micros()).unwrap_or(u32::MAX);
        self.round_trip_micros.store(micros.max(1), Relaxed);
    }

    /// The window that a busy connection last chose, which a new one starts with.
    pub(super) fn window(&self) -> Option<u32> {
        Some(self.window.load(Relaxed)).filter(|window| *window > 0)
    }

    pub(super) fn note_window(&self, window: u32) {
        self.window.store(window, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_answers_do_not_make_a_near_cluster_far_but_a_longer_route_does() {
        let link = KnownLink::default();
        let is_far_after = |millis, times| {
            (0..times).for_each(|_| link.note_round_trip(Duration::from_millis(millis)));
            link.is_far()
        };
        assert!(!link.is_far());
        assert!(is_far_after(300, 1));
        assert!(!is_far_after(1, 1));
        assert!(!is_far_after(900, 3));
        assert!(is_far_after(50, 3));
    }
}
