//! How many bytes may be on their way through a connection or a tunnel.
//!
//! All streams share one queue, and a balancer or a forward proxy accepts megabytes ahead of a slow
//! link. Whatever is on its way delays everything behind it. So the window for each direction is what
//! the link carries in two round trips and a tenth of a second. It grows when bytes pass faster than
//! that, and shrinks when a PING has had to queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::known_link::KnownLink;
use super::window::{self, LinkFit};

/// HTTP/2's own first window, which the other end may use before it has heard from us.
pub const FIRST: u32 = 65_535;
/// The window of a dialled connection until its link has been measured. A cluster's first lists fit in it.
const FIRST_DIALLED: u32 = 1 << 20;
const SMALLEST: u32 = 16 << 10;
const LARGEST: u32 = 64 << 20;
const MAX_GROWTH: u32 = 4;
/// The queue that is allowed on top of the round trips.
const QUEUE: Duration = Duration::from_millis(100);
/// The same on a link that has proved thin. A new connection in a tunnel waits in the queue three times
/// before its first answer.
const THIN_QUEUE: Duration = Duration::from_millis(40);
/// The fewest bytes from which a rate is taken. One WebSocket message can bring this many at once.
const SMALLEST_SAMPLE: u32 = 32 << 10;
/// A PING that shares the link with fewer bytes than this measures the link's own round trip.
const QUIET: u32 = 4 << 10;
/// The pause between PINGs on a busy link, and on one that is hardly used.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const QUIET_PAUSE: Duration = Duration::from_mins(1);
/// A server that is busy as a connection opens answers its first PING late, and would then seem far.
const FIRST_PINGS: u8 = 3;
/// Each late PING in a row adds its delay, as a part of the target and at most 1, to a sum. At this sum the
/// link is left empty for a moment to measure it anew. A longer route, or a queue of others' traffic, would
/// otherwise shrink the window for as long as it is busy.
const REMEASURE: f32 = 3.0;
/// At the smallest window a delay counts for less, since on a very thin link even that window makes a queue.
const AT_SMALLEST: f32 = 0.1;
/// One reply's window is for this many bytes in each microsecond of a round trip, which is 4 Gbit/s.
const STREAM_RATE: u32 = 500;
/// An agent of an earlier release writes only once a connection has 4 KiB of the window. So a small
/// window can be spread too thinly for any to write, and a silent link gets this much for each stream.
const PER_STREAM: u32 = 3 << 10;
const MOST_FOR_STREAMS: u32 = 1 << 20;

pub struct LinkWindows {
    inbound: u32,
    /// What may be sent between one PING and the next. A dialled connection has no such limit, since an API
    /// server's own windows are small.
    outbound: Option<u32>,
    known: Arc<KnownLink>,
    first_pings_left: u8,
    /// How late the last PINGs were, towards [`REMEASURE`].
    lateness: f32,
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
    fn new(known: Arc<KnownLink>, inbound: u32, outbound: Option<u32>) -> Self {
        let now = Instant::now();
        Self {
            inbound: known.window().unwrap_or(inbound).max(FIRST),
            outbound,
            known,
            first_pings_left: FIRST_PINGS,
            lateness: 0.0,
            base: None,
            pinged_at: now,
            ahead_of_ping: None,
            sent_since_ping: 0,
            received_since_ping: 0,
            sample: (now, 0),
        }
    }

    pub fn dialled(known: Arc<KnownLink>) -> Self {
        Self::new(known, FIRST_DIALLED, None)
    }

    pub fn for_tunnel() -> Self {
        Self::new(Arc::default(), FIRST, Some(FIRST))
    }

    /// A connection in this tunnel starts from what its pool knows of the link, or else from what the tunnel does.
    pub fn for_inner_connection(&self, known: Arc<KnownLink>) -> Self {
        Self::new(known, self.inbound, self.outbound)
    }

    /// It waits for a PING that was never sent, and so sends none.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn unmeasured() -> Self {
        Self { ahead_of_ping: Some(0), ..Self::new(Arc::default(), 1 << 30, None) }
    }

    pub fn for_streams(&self) -> LinkFit {
        let micros = self.known.round_trip().unwrap_or_default().as_micros() as u32;
        let largest = micros.saturating_mul(STREAM_RATE).min(self.inbound);
        LinkFit {
            largest: largest.clamp(window::USUAL, window::LARGEST),
            is_far: self.known.is_far(),
        }
    }

    pub fn inbound(&self) -> u32 {
        if self.is_remeasuring() { 0 } else { self.inbound }
    }

    pub fn room_to_send(&self) -> usize {
        self.outbound.unwrap_or(u32::MAX).saturating_sub(self.sent_since_ping) as usize
    }

    pub fn note_sent(&mut self, bytes: usize) {
        self.sent_since_ping = self.sent_since_ping.saturating_add(bytes as u32);
    }

    pub fn note_received(&mut self, bytes: usize, now: Instant) {
        self.received_since_ping = self.received_since_ping.saturating_add(bytes as u32);
        let (began, sampled) = (self.sample.0, self.sample.1 + bytes as u32);
        self.sample = (began, sampled);
        if sampled >= SMALLEST_SAMPLE.max(self.inbound / 2) {
            self.resize(self.inbound.max(self.fit(self.inbound, sampled, now - began)));
            self.sample = (now, 0);
        }
    }

    /// Whether to send a PING now. If so, it counts as sent.
    pub fn take_ping(&mut self, streams: usize, now: Instant) -> bool {
        let is_busy = self.sent_since_ping.max(self.received_since_ping) >= SMALLEST;
        let is_due = self.base.is_none()
            || (self.first_pings_left > 0 && self.known.is_far())
            || self.is_remeasuring()
            || self.inbound < window_when_silent(streams)
            || self.outbound.is_some_and(|outbound| self.sent_since_ping >= outbound / 2)
            || now - self.pinged_at >= if is_busy { BUSY_PAUSE } else { QUIET_PAUSE };
        if !is_due || self.ahead_of_ping.is_some() {
            return false;
        }
        self.ahead_of_ping = Some(std::mem::take(&mut self.sent_since_ping));
        (self.pinged_at, self.received_since_ping) = (now, 0);
        self.first_pings_left = self.first_pings_left.saturating_sub(1);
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

        if is_quiet || Some(took) < self.known.round_trip() {
            self.known.note_round_trip(took);
        }

        let late_by = took.div_duration_f32(self.target()) - 1.0;
        let has_queued = late_by > 0.0;
        if received < QUIET {
            self.inbound = self.inbound.max(window_when_silent(streams));
        }
        // So few bytes cannot have made the queue, which then says nothing of the link's rate.
        let is_own_queue = has_queued && received >= FIRST.min(self.inbound / 2);
        if !has_queued || received < QUIET {
            self.lateness = 0.0;
        } else if is_own_queue {
            self.lateness +=
                late_by.min(1.0) * if self.inbound == SMALLEST { AT_SMALLEST } else { 1.0 };
            self.resize(self.inbound.min(self.fit(self.inbound, received, took)));
        }
        if let Some(outbound) = self.outbound {
            // A PING that met no queue shows only that the link carries more than was sent.
            let is_unhindered =
                sent >= outbound / MAX_GROWTH && took < self.base.unwrap_or(took) + QUEUE / 4;
            let fit = self.fit(outbound, if is_unhindered { u32::MAX } else { sent }, took);
            if fit > outbound || (has_queued && sent >= QUIET) {
                self.outbound = Some(fit);
            }
        }
    }

    /// For how long a PING has been waiting for its answer.
    pub fn lag(&self, now: Instant) -> Duration {
        self.ahead_of_ping.map_or(Duration::ZERO, |_| now - self.pinged_at)
    }

    fn resize(&mut self, inbound: u32) {
        if inbound != self.inbound {
            self.inbound = inbound;
            self.known.note_window(inbound);
        }
    }

    fn is_remeasuring(&self) -> bool {
        self.lateness >= REMEASURE
    }

    /// The time that a full window may take to cross.
    fn target(&self) -> Duration {
        2 * self.base.unwrap_or_default() + if self.inbound < FIRST { THIN_QUEUE } else { QUEUE }
    }

    /// The next size for `window`, if the link carries `bytes` in this time.
    fn fit(&self, window: u32, bytes: u32, took: Duration) -> u32 {
        let carried = f64::from(bytes) * self.target().div_duration_f64(took);
        (carried as u32).clamp(SMALLEST, LARGEST.min(window.saturating_mul(MAX_GROWTH)))
    }
}

fn window_when_silent(streams: usize) -> u32 {
    (SMALLEST + PER_STREAM.saturating_mul(streams as u32).min(MOST_FOR_STREAMS)).max(FIRST)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after some round trips in each of which up to `most` bytes arrive.
    fn run(link: &mut LinkWindows, now: &mut Instant, millis: u64, rounds: u32, most: u32) -> u32 {
        for _ in 0..rounds {
            let is_pinged = link.take_ping(2, *now);
            *now += Duration::from_millis(millis);
            link.note_received(link.inbound().min(most) as usize, *now);
            if is_pinged {
                link.note_pong(2, *now);
            }
        }
        link.inbound()
    }

    #[test]
    fn a_delay_that_a_smaller_window_does_not_cure_costs_only_a_few_round_trips() {
        for (delay, rounds) in [(180, 20), (300, 10), (900, 10)] {
            let (mut link, mut now) = (LinkWindows::dialled(Arc::default()), Instant::now());
            run(&mut link, &mut now, 20, 3, 0);
            assert!(run(&mut link, &mut now, delay, 2, u32::MAX) < FIRST_DIALLED);
            assert!(run(&mut link, &mut now, delay, rounds, u32::MAX) > FIRST_DIALLED, "{delay}");
        }
    }

    #[test]
    fn a_late_answer_on_a_link_that_is_hardly_used_leaves_its_window() {
        let (mut link, mut now) = (LinkWindows::dialled(Arc::default()), Instant::now());
        run(&mut link, &mut now, 20, 9, 20_000);
        assert_eq!(run(&mut link, &mut now, 700, 3, 20_000), FIRST_DIALLED);
    }

    #[test]
    fn a_new_connection_starts_from_what_another_has_measured() {
        let (known, mut now) = (Arc::<KnownLink>::default(), Instant::now());
        let mut first = LinkWindows::dialled(known.clone());
        run(&mut first, &mut now, 150, 1, 0);
        run(&mut first, &mut now, 150, 6, u32::MAX);
        let fit = LinkWindows::dialled(known).for_streams();
        assert_eq!((fit.largest, fit.is_far), (window::LARGEST, true));
    }
}
