//! How many bytes may be on their way through a tunnel, or through one connection in it.
//!
//! All streams share one queue, and a balancer or a forward proxy accepts megabytes ahead of a slow
//! link. Whatever is on its way delays everything behind it. So the window for each direction is what
//! the link carries in two round trips and a tenth of a second. It grows when bytes pass faster than
//! that, and shrinks when a PING has had to queue.

use std::time::Duration;

use tokio::time::Instant;

/// HTTP/2's own first window, which the other end may use before it has heard from us.
pub const FIRST: u32 = 65_535;
const SMALLEST: u32 = 16 << 10;
const LARGEST: u32 = 64 << 20;
const MAX_GROWTH: u32 = 4;
/// The queue that is allowed on top of the round trips.
const QUEUE: Duration = Duration::from_millis(100);
/// The fewest bytes from which a rate is taken. One WebSocket message can bring this many at once.
const SMALLEST_SAMPLE: u32 = 32 << 10;
/// A PING that shares the link with fewer bytes than this measures the link's own round trip.
const QUIET: u32 = 4 << 10;
/// The pause between PINGs on a busy link, and on one that is hardly used.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const QUIET_PAUSE: Duration = Duration::from_mins(1);
/// After this long at the smallest window, the link is left empty for a moment to measure it anew.
/// Otherwise a route that has become longer would look like a queue for as long as it is busy.
const REMEASURE: Duration = Duration::from_secs(30);
/// An agent of an earlier release writes only once a connection has 4 KiB of the window. So a small
/// window can be spread too thinly for any to write, and a silent link gets this much for each stream.
const PER_STREAM: u32 = 3 << 10;
const MOST_FOR_STREAMS: u32 = 1 << 20;

pub struct LinkWindows {
    inbound: u32,
    /// When the inbound window was last larger than the smallest.
    roomy_at: Instant,
    /// What may be sent between one PING and the next.
    outbound: u32,
    /// The round trip with no queue.
    base: Option<Duration>,
    pinged_at: Instant,
    /// While a PING is out, the bytes that were sent between the one before and it.
    ahead_of_ping: Option<u32>,
    sent_since_ping: u32,
    received_since_ping: u32,
    /// When the present sample of the inbound rate began, and its bytes.
    sample: (Instant, u32),
}

impl LinkWindows {
    pub fn new(now: Instant) -> Self {
        Self {
            inbound: FIRST,
            roomy_at: now,
            outbound: FIRST,
            base: None,
            pinged_at: now,
            ahead_of_ping: None,
            sent_since_ping: 0,
            received_since_ping: 0,
            sample: (now, 0),
        }
    }

    /// For a connection in this tunnel, which starts from what is known of the link.
    pub fn for_connection(&self, now: Instant) -> Self {
        Self { inbound: self.inbound.max(FIRST), outbound: self.outbound, ..Self::new(now) }
    }

    pub fn inbound(&self) -> u32 {
        if self.is_remeasuring() { 0 } else { self.inbound }
    }

    pub fn room_to_send(&self) -> usize {
        self.outbound.saturating_sub(self.sent_since_ping) as usize
    }

    pub fn note_sent(&mut self, bytes: usize) {
        self.sent_since_ping = self.sent_since_ping.saturating_add(bytes as u32);
    }

    pub fn note_received(&mut self, bytes: usize, now: Instant) {
        self.received_since_ping = self.received_since_ping.saturating_add(bytes as u32);
        let (began, sampled) = (self.sample.0, self.sample.1 + bytes as u32);
        self.sample = (began, sampled);
        if sampled >= SMALLEST_SAMPLE.max(self.inbound / 2) {
            self.inbound = self.inbound.max(self.fit(self.inbound, sampled, now - began));
            self.sample = (now, 0);
        }
    }

    /// Whether to send a PING now. If so, it counts as sent.
    pub fn take_ping(&mut self, streams: usize, now: Instant) -> bool {
        let is_busy = self.sent_since_ping.max(self.received_since_ping) >= SMALLEST;
        let is_due = self.base.is_none()
            || self.inbound < window_when_silent(streams)
            || self.sent_since_ping >= self.outbound / 2
            || now - self.pinged_at >= if is_busy { BUSY_PAUSE } else { QUIET_PAUSE };
        if !is_due || self.ahead_of_ping.is_some() {
            return false;
        }
        self.ahead_of_ping = Some(std::mem::take(&mut self.sent_since_ping));
        (self.pinged_at, self.received_since_ping) = (now, 0);
        if self.inbound > SMALLEST {
            self.roomy_at = now;
        }
        true
    }

    pub fn note_pong(&mut self, streams: usize, now: Instant) {
        let Some(sent) = self.ahead_of_ping.take() else { return };
        let (took, received) = (now - self.pinged_at, self.received_since_ping);
        // The round trip itself may have grown. One late answer does not show that, so it rises slowly.
        let is_quiet = sent.max(received) < QUIET;
        let most = self.base.map(|base| if is_quiet { 2 * base + QUEUE / 10 } else { base });
        self.base =
            Some(took.min(most.filter(|_| !(is_quiet && self.is_remeasuring())).unwrap_or(took)));

        let has_queued = took > self.target();
        if received < QUIET {
            self.inbound = self.inbound.max(window_when_silent(streams));
        } else if has_queued {
            self.inbound = self.inbound.min(self.fit(self.inbound, received, took));
        }
        let fit = self.fit(self.outbound, sent, took);
        if fit > self.outbound || (has_queued && sent >= QUIET) {
            self.outbound = fit;
        }
    }

    /// For how long a PING has been waiting for its answer.
    pub fn lag(&self, now: Instant) -> Duration {
        self.ahead_of_ping.map_or(Duration::ZERO, |_| now - self.pinged_at)
    }

    fn is_remeasuring(&self) -> bool {
        self.inbound == SMALLEST && self.pinged_at - self.roomy_at >= REMEASURE
    }

    fn target(&self) -> Duration {
        2 * self.base.unwrap_or_default() + QUEUE
    }

    /// The next size for `window`, if the link carries `bytes` in this time.
    fn fit(&self, window: u32, bytes: u32, took: Duration) -> u32 {
        let carried = f64::from(bytes) * self.target().div_duration_f64(took);
        (carried as u32).clamp(SMALLEST, LARGEST.min(window * MAX_GROWTH))
    }
}

fn window_when_silent(streams: usize) -> u32 {
    (SMALLEST + PER_STREAM.saturating_mul(streams as u32).min(MOST_FOR_STREAMS)).max(FIRST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_link_whose_route_has_become_longer_gets_its_window_back() {
        let mut now = Instant::now();
        let mut link = LinkWindows::new(now);
        // The link has no limit, so a whole window arrives in each round trip.
        let mut run = |round_trip: u64, rounds, is_busy| {
            for _ in 0..rounds {
                let is_pinged = link.take_ping(2, now);
                now += Duration::from_millis(round_trip);
                link.note_received(if is_busy { link.inbound() as usize } else { 0 }, now);
                if is_pinged {
                    link.note_pong(2, now);
                }
            }
            link.inbound()
        };
        run(20, 1, false);
        assert_eq!(run(300, 20, true), SMALLEST);
        assert!(run(300, 120, true) > 1 << 20);
    }
}
