//! The connection's flow control: the credit that the server gets, and the turns of request bodies.

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use tokio::time::Instant;

use super::stream::wake;
use super::{Session, wait};
use crate::net::wire::{Broken, frame};

/// Request bodies wait while this much is unwritten.
pub const BODY_BACKLOG: usize = 64 << 10;
/// A write up to this size does not wait for the link, so that no upload can starve a small call.
const SMALL_WRITE: usize = 4 << 10;
/// The payload of a PING that measures the link.
pub const LINK_PING: [u8; 8] = *b"the link";

impl Session {
    /// Takes from `chunk` as the windows allow, until it is empty.
    pub fn poll_send(
        &mut self,
        id: u32,
        chunk: &mut impl Buf,
        is_last: bool,
        cx: &Context<'_>,
    ) -> Poll<Result<(), Broken>> {
        loop {
            let stream = self.streams.get_mut(&id).ok_or(Broken)?;
            let window = stream.send_window.as_mut().ok_or(Broken)?;
            let mut room = usize::try_from(self.send_window.min(*window)).unwrap_or(0);
            if chunk.remaining() > SMALL_WRITE {
                room = room.min(self.link.room_to_send());
            }
            if chunk.has_remaining() && (room == 0 || self.output.len() >= BODY_BACKLOG) {
                if !std::mem::replace(&mut stream.is_waiting_to_write, true) {
                    self.waiting_writers.push(id);
                }
                return wait(&mut stream.writer, cx);
            }
            let length = chunk.chunk().len().min(room).min(frame::MAX_SENT);
            *window -= length as i64;
            self.send_window -= length as i64;
            let ends = is_last && length == chunk.remaining();
            if ends {
                stream.send_window = None;
            }
            let flags = if ends { frame::END_STREAM } else { 0 };
            self.queue(frame::DATA, flags, id, &chunk.chunk()[..length]);
            chunk.advance(length);
            self.link.note_sent(length);
            self.measure_link(Instant::now());
            if !chunk.has_remaining() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Dates the frames that are about to be received, so that the clock is read once for all of them.
    pub fn note_read(&mut self, now: Instant) {
        self.read_at = now;
    }

    /// All bytes of replies so far.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How long what was sent through a tunnel has been on its way, at least.
    pub fn lag(&self) -> Duration {
        self.link.lag(Instant::now())
    }

    pub(super) fn note_data(&mut self, bytes: usize) {
        self.received += bytes as u64;
        self.granted = self.granted.saturating_sub(bytes as u32);
        self.link.note_received(bytes, self.read_at);
        self.refill(self.read_at);
    }

    pub(super) fn note_link_pong(&mut self) {
        let now = Instant::now();
        self.link.note_pong(self.streams.len(), now);
        self.wake_writers();
        self.refill(now);
    }

    /// Gives the server credit once it has used a quarter of the connection's window. Bytes count as they
    /// arrive, so that stalled readers cannot block other streams.
    pub(super) fn refill(&mut self, now: Instant) {
        let size = self.link.inbound();
        if self.granted < size - size / 4 {
            self.grant(0, size - self.granted);
            self.granted = size;
        }
        self.measure_link(now);
    }

    /// Settles the windows that have been quiet since the last call.
    pub(super) fn settle_windows(&mut self) {
        if std::mem::take(&mut self.has_busy_windows) {
            for stream in self.streams.values_mut() {
                self.has_busy_windows |= stream.window.settle();
            }
        }
    }

    pub(super) fn grant(&mut self, id: u32, credit: u32) {
        self.queue(frame::WINDOW_UPDATE, 0, id, &credit.to_be_bytes());
    }

    /// Wakes the last to wait first, so that writers take turns at being first.
    pub(super) fn wake_writers(&mut self) {
        while let Some(id) = self.waiting_writers.pop() {
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.is_waiting_to_write = false;
                wake(&mut stream.writer);
            }
        }
    }

    fn measure_link(&mut self, now: Instant) {
        if self.link.take_ping(self.streams.len(), now) {
            self.queue(frame::PING, 0, 0, &LINK_PING);
        }
    }
}
