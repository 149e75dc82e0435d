//! How many bytes may be on their way through a tunnel, in each direction.
//!
//! All of a tunnel's connections share one TCP stream, and a balancer or a forward proxy accepts
//! megabytes ahead of a slow link. Whatever is on its way delays everything behind it. So each window
//! is what the link carries in two round trips and [`QUEUE`]. It grows when bytes pass faster than
//! that, and shrinks when a PING has had to queue.

use std::time::Duration;

use tokio::time::Instant;

/// HTTP/2's own first window, which the other end may use before it has heard from us.
pub const FIRST: u32 = 65_535;
const SMALLEST: u32 = 16 << 10;
const LARGEST: u32 = 64 << 20;
const MAX_GROWTH: u32 = 4;
const QUEUE: Duration = Duration::from_millis(100);
/// The fewest bytes from which a rate is taken. One WebSocket message can bring this many at once.
const SMALLEST_SAMPLE: u32 = 32 << 10;
/// A PING that shares the link with fewer bytes than this measures the link's own round trip.
const QUIET: u32 = 4 << 10;
/// The pause between PINGs on a busy link, and on one that is hardly used.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const QUIET_PAUSE: Duration = Duration::from_mins(1);

pub struct LinkWindows {
    pub inbound: u32,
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
            outbound: FIRST,
            base: None,
            pinged_at: now,
            ahead_of_ping: None,
            sent_since_ping: 0,
            received_since_ping: 0,
            sample: (now, 0),
        }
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
    pub fn take_ping(&mut self, now: Instant) -> bool {
        let is_busy = self.sent_since_ping.max(self.received_since_ping) >= SMALLEST;
        let is_due = self.base.is_none()
            || self.inbound < FIRST
            || self.sent_since_ping >= self.outbound / 2
            || now - self.pinged_at >= if is_busy { BUSY_PAUSE } else { QUIET_PAUSE };
        if !is_due || self.ahead_of_ping.is_some() {
            return false;
        }
        self.ahead_of_ping = Some(std::mem::take(&mut self.sent_since_ping));
        (self.pinged_at, self.received_since_ping) = (now, 0);
        true
    }

    pub fn note_pong(&mut self, now: Instant) {
        let Some(sent) = self.ahead_of_ping.take() else { return };
        let (took, received) = (now - self.pinged_at, self.received_since_ping);
        // The round trip itself may have grown. One late answer does not show that, so it rises slowly.
        let is_quiet = sent.max(received) < QUIET;
        let most = self.base.map(|base| if is_quiet { 2 * base + QUEUE / 10 } else { base });
        self.base = Some(took.min(most.unwrap_or(took)));

        let has_queued = took > self.target();
        if received < QUIET {
            // The other end may have spread a small window over so many streams that none can write.
            self.inbound = self.inbound.max(FIRST);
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

    fn target(&self) -> Duration {
        2 * self.base.unwrap_or_default() + QUEUE
    }

    /// The next size for `window`, if the link carries `bytes` in this time.
    fn fit(&self, window: u32, bytes: u32, took: Duration) -> u32 {
        let carried = f64::from(bytes) * self.target().div_duration_f64(took);
        (carried as u32).clamp(SMALLEST, LARGEST.min(window * MAX_GROWTH))
    }
}
