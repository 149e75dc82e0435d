//! One connection's protocol state, with no I/O: bytes in, bytes out, and streams between.

mod doubt;
mod flow;
mod receive;
mod stream;

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use foldhash::HashMap;
use h2::Reason;
use http::Response;
use tokio::time::Instant;

use super::hpack::{Decoder, Encoder};
use super::known_link::KnownLink;
use super::link_windows::LinkWindows;
use super::window::{self, Window};
use crate::net::request::{Head, SendError};
use crate::net::wire::Broken;
use crate::net::wire::frame::{self, Header};
use doubt::Doubt;
use flow::BODY_BACKLOG;
use stream::{ReplyProgress, RequestStream, wake};

const DEFAULT_WINDOW: u32 = super::link_windows::FIRST;
/// The most streams on a connection, whatever the server allows. This bounds what one lost
/// connection breaks.
const MAX_STREAMS: usize = 250;
/// A tunnel between replicas may carry a whole fleet's connections.
const MAX_TUNNEL_STREAMS: usize = 1 << 21;
/// From this many streams on, one is kept free for a check of the server.
const STREAMS_WITH_A_SPARE: usize = 64;
/// A server that leaves this much unread gets no more requests, and at twice that is dropped.
const MAX_BACKLOG: usize = 4 << 20;
/// Frames without data that a server may send between two rounds of upkeep. A long one counts once
/// more for each [`ALLOWANCE_UNIT`]. Each frame of a request earns a few, so only a flood runs out.
const ALLOWANCE: usize = 10_000;
const ALLOWANCE_PER_FRAME: usize = 16;
const ALLOWANCE_UNIT: usize = 1 << 10;
/// Bytes that a server may send on streams that have ended, before any was cancelled.
const FIRST_LATE_BYTES: usize = 64 << 10;
const MAX_LATE_BYTES: usize = 256 << 20;
/// The first allocation for a batch of frames.
const USUAL_BATCH: usize = 4 << 10;

// The settings that a client reads or sends.
const HEADER_TABLE_SIZE: u16 = 1;
const ENABLE_PUSH: u16 = 2;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;
const MAX_FRAME_SIZE: u16 = 5;
const MAX_HEADER_LIST_SIZE: u16 = 6;

pub struct Session {
    streams: HashMap<u32, RequestStream>,
    next_id: u32,
    /// Streams from this one on have not left the process, and so can be sent elsewhere.
    first_unwritten: u32,
    /// How many `StreamPermit`s requests hold, whether or not they have opened their stream yet.
    permits: usize,
    /// `None` until the server's first settings.
    max_streams: Option<usize>,
    /// How many requests it takes until then.
    early_streams: usize,
    /// The most streams, whatever the server allows.
    stream_limit: usize,
    /// A retired session gives no more `StreamPermit`s, but stays up for those it gave, so watches
    /// outlive a GOAWAY.
    is_retired: bool,
    /// Why no stream can be opened any more, even by a request that holds a `StreamPermit`.
    refusal: Option<String>,
    was_used: bool,
    doubt: Doubt,
    link: LinkWindows,
    /// Whether any stream's window is to settle once it is quiet.
    has_busy_windows: bool,

    /// Frames that wait to be written. The buffer is freed between batches.
    output: Vec<u8>,
    encoder: Encoder,
    send_window: i64,
    initial_send_window: i64,
    waiting_writers: Vec<u32>,
    driver: Option<Waker>,

    decoder: Decoder,
    /// A HEADERS frame and its fragments, while CONTINUATION frames are due.
    continued: Option<(Header, Vec<u8>)>,
    /// What the connection's window still lets the server send.
    granted: u32,
    received: u64,
    read_at: Instant,
    allowance: usize,
    /// What may still arrive on streams that have ended. A cancellation adds what was on its way.
    late_bytes: usize,
    max_head: usize,
}

impl Session {
    /// A session whose link has no limit, and is never measured.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn new(max_head: usize) -> Self {
        Self::start(max_head, MAX_STREAMS, LinkWindows::unmeasured())
    }

    pub fn dialled(max_head: usize, known: Arc<KnownLink>) -> Self {
        Self::start(max_head, MAX_STREAMS, LinkWindows::dialled(known))
    }

    pub fn for_tunnel(max_head: usize) -> Self {
        Self::start(max_head, MAX_TUNNEL_STREAMS, LinkWindows::for_tunnel())
    }

    /// A session for a connection inside this tunnel.
    pub fn inner(&self, max_head: usize, known: Arc<KnownLink>) -> Self {
        Self::start(max_head, MAX_STREAMS, self.link.for_inner_connection(known))
    }

    fn start(max_head: usize, stream_limit: usize, link: LinkWindows) -> Self {
        let mut session = Self {
            streams: HashMap::default(),
            next_id: 1,
            first_unwritten: 1,
            permits: 0,
            max_streams: None,
            early_streams: 0,
            is_retired: false,
            refusal: None,
            was_used: true,
            doubt: Doubt::default(),
            link,
            has_busy_windows: false,
            stream_limit,
            output: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
            encoder: Encoder::new(),
            send_window: DEFAULT_WINDOW.into(),
            initial_send_window: DEFAULT_WINDOW.into(),
            waiting_writers: Vec::new(),
            driver: None,
            decoder: Decoder::new(),
            continued: None,
            granted: DEFAULT_WINDOW,
            received: 0,
            read_at: Instant::now(),
            allowance: ALLOWANCE,
            late_bytes: FIRST_LATE_BYTES,
            max_head,
        };
        let settings = [
            (ENABLE_PUSH, 0),
            (INITIAL_WINDOW_SIZE, window::SMALLEST),
            (MAX_FRAME_SIZE, frame::MAX_RECEIVED as u32),
            (MAX_HEADER_LIST_SIZE, frame::MAX_RECEIVED as u32),
        ];
        let encode =
            |(id, value): (u16, u32)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat();
        session.queue(frame::SETTINGS, 0, 0, &settings.map(encode).concat());
        session.refill(Instant::now());
        session
    }

    /// Lets this many requests go before the server's settings have come.
    pub fn start_early(&mut self, streams: usize) {
        self.early_streams = streams;
    }

    pub fn has_settings(&self) -> bool {
        self.max_streams.is_some()
    }

    /// How many requests it takes at once.
    pub fn max_streams(&self) -> usize {
        let without_spare = |most| most - usize::from(most >= STREAMS_WITH_A_SPARE);
        self.max_streams.map_or(self.early_streams, without_spare)
    }

    pub fn has_room_for_check(&self) -> bool {
        self.refusal.is_none() && self.permits < self.max_streams.unwrap_or(self.early_streams)
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired
    }

    pub fn retire(&mut self) {
        self.is_retired = true;
        wake(&mut self.driver);
    }

    pub fn is_idle(&self) -> bool {
        self.permits == 0
    }

    pub fn buffered_input(&self) -> usize {
        self.continued.as_ref().map_or(0, |(_, block)| block.len())
    }

    pub fn buffered_output(&self) -> usize {
        self.output.len()
    }

    /// The memory of all unread replies.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn allocated_for_replies(&self) -> usize {
        self.streams.values().map(RequestStream::allocated).sum()
    }

    /// Whether it is retired and has nothing left to serve.
    pub fn is_finished(&self) -> bool {
        self.is_retired && self.permits == 0
    }

    /// Whether it has had a request since the last call.
    pub fn take_use(&mut self) -> bool {
        std::mem::replace(&mut self.was_used, self.permits > 0)
    }

    /// Most connections are idle, and one that has had a hundred streams would keep room for them all.
    pub fn free_unused_room(&mut self) {
        if self.streams.is_empty() {
            self.streams.shrink_to_fit();
        }
    }

    pub fn renew_allowance(&mut self) {
        self.earn(usize::MAX);
    }

    /// Each open stream raises the most that can be saved, since all may end at once.
    fn earn(&mut self, frames: usize) {
        self.allowance =
            self.allowance.saturating_add(frames).min(ALLOWANCE + 2 * self.streams.len());
    }

    pub fn has_room(&self) -> bool {
        !self.is_retired && self.permits < self.max_streams()
    }

    pub fn permit(&mut self) {
        self.permits += 1;
        self.was_used = true;
    }

    /// Takes back a `StreamPermit`, and cancels its stream if it opened one.
    pub fn release(&mut self, id: Option<u32>) {
        if let Some(id) = id {
            if let Some(stream) = self.streams.get(&id).filter(|stream| stream.is_open()) {
                // Its caller may have given up on a server that hangs.
                self.doubt.is_raised |= stream.is_awaited();
                self.reset(id, Reason::CANCEL, || SendError::Lost("it was cancelled".into()));
            }
            self.streams.remove(&id);
        }
        self.permits -= 1;
        if self.is_finished() {
            wake(&mut self.driver);
        }
    }

    /// Queues a request's head, and returns its stream's id.
    pub fn open(
        &mut self,
        head: &Head<'_>,
        authority: &str,
        mut window: Window,
    ) -> Result<u32, SendError> {
        if self.output.len() > MAX_BACKLOG {
            self.refuse("the server is not reading".into());
        } else if self.next_id > frame::MAX_U31 {
            self.refuse("the connection has used up its stream ids".into());
        }
        if let Some(why) = &self.refusal {
            return Err(SendError::Unprocessed(why.clone()));
        }
        let id = self.next_id;
        self.next_id += 2;
        let send_window = head.has_body.then_some(self.initial_send_window);
        let credit = window.widen(self.link.for_streams());
        self.has_busy_windows |= window.is_busy();
        self.streams.insert(id, RequestStream::new(head.method, window, send_window));
        self.earn(self.max_head / ALLOWANCE_UNIT);
        self.queue_head(id, head, authority);
        if let Some(credit) = credit {
            self.grant(id, credit);
        }
        Ok(id)
    }

    fn queue_head(&mut self, id: u32, head: &Head<'_>, authority: &str) {
        // The block is written in place, behind a frame header that is filled in afterwards.
        let start = self.output.len();
        self.queue(frame::HEADERS, 0, id, &[]);
        self.encoder.encode(head, authority, &mut self.output);
        let length = frame::MAX_SENT.min(self.output.len() - start - Header::SIZE);
        let overflow = self.output.split_off(start + Header::SIZE + length);
        let end_stream = if head.has_body { 0 } else { frame::END_STREAM };
        let end_headers = |is_last| if is_last { frame::END_HEADERS } else { 0 };
        let flags = end_stream | end_headers(overflow.is_empty());
        self.output[start..][..Header::SIZE]
            .copy_from_slice(&Header::new(frame::HEADERS, flags, id, length).to_bytes());
        let mut fragments = overflow.chunks(frame::MAX_SENT);
        while let Some(fragment) = fragments.next() {
            self.queue(frame::CONTINUATION, end_headers(fragments.len() == 0), id, fragment);
        }
    }

    pub fn poll_head(
        &mut self,
        id: u32,
        cx: &Context<'_>,
    ) -> Poll<Result<Response<()>, SendError>> {
        let Some(stream) = self.streams.get_mut(&id) else {
            return Poll::Ready(Err(SendError::Lost("it was cancelled".into())));
        };
        match (stream.head.take(), &stream.reply) {
            (Some(head), _) => Poll::Ready(Ok(*head)),
            (None, ReplyProgress::Failed(why)) => Poll::Ready(Err(*why.clone())),
            (None, _) => wait(&mut stream.reader, cx),
        }
    }

    /// The next chunk, and whether it is the last. A chunk counts against the window until the next
    /// is asked for, since until then the caller may have had no room for it.
    pub fn poll_chunk(
        &mut self,
        id: u32,
        cx: &Context<'_>,
    ) -> Poll<Result<Option<(Bytes, bool)>, Broken>> {
        let stream = self.streams.get_mut(&id).ok_or(Broken)?;
        let credit = stream.release_last_chunk(&self.link);
        self.has_busy_windows |= stream.window.is_busy();
        let next = match (stream.take_chunk(), &stream.reply) {
            (Some(chunk), _) => Poll::Ready(Ok(Some((chunk, stream.is_read_to_its_end())))),
            (None, ReplyProgress::Whole) => Poll::Ready(Ok(None)),
            (None, ReplyProgress::Failed(_)) => Poll::Ready(Err(Broken)),
            (None, _) => wait(&mut stream.reader, cx),
        };
        if let Some(credit) = credit {
            self.grant(id, credit);
        }
        next
    }

    pub fn is_read_to_its_end(&self, id: u32) -> bool {
        self.streams.get(&id).is_some_and(RequestStream::is_read_to_its_end)
    }

    /// Resolves when the server wants no more of the request.
    pub fn poll_send_closed(&mut self, id: u32, cx: &Context<'_>) -> Poll<()> {
        match self.streams.get_mut(&id).filter(|stream| stream.send_window.is_some()) {
            Some(stream) => wait(&mut stream.writer, cx),
            None => Poll::Ready(()),
        }
    }

    /// Resets a stream whose body is unfinished, so that half a request is never taken for a whole
    /// one.
    pub fn abandon_send(&mut self, id: u32) {
        if self.streams.get(&id).is_some_and(|stream| stream.send_window.is_some()) {
            self.reset(id, Reason::CANCEL, || SendError::Lost("its body was cut off".into()));
        }
    }

    pub fn ping(&mut self) {
        self.queue(frame::PING, 0, 0, &[0; 8]);
    }

    /// The next batch to write.
    pub fn take_output(&mut self) -> Option<Vec<u8>> {
        if self.output.is_empty() {
            return None;
        }
        self.first_unwritten = self.next_id;
        self.wake_writers();
        Some(std::mem::take(&mut self.output))
    }

    /// Finding no output and waiting for some are one step, since in a tunnel another thread may queue a frame
    /// between any two.
    pub fn poll_output(&mut self, cx: &Context<'_>) -> Poll<Vec<u8>> {
        self.take_output().map_or_else(|| self.poll_change(cx), Poll::Ready)
    }

    /// Wakes `cx` when there is new output, or the session is finished.
    pub fn poll_change<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        wait(&mut self.driver, cx)
    }

    /// Fails every stream, and returns a GOAWAY frame for the server.
    pub fn end(&mut self, code: Reason, why: &SendError) -> Vec<u8> {
        let unsent = || SendError::Unprocessed("the connection closed first".into());
        for (id, stream) in &mut self.streams {
            stream.close(if *id >= self.first_unwritten { unsent() } else { why.clone() });
        }
        self.refuse("the connection has closed".into());
        self.output = Vec::new();
        let mut farewell = Vec::new();
        frame::write(&mut farewell, frame::GOAWAY, 0, 0, &u64::from(u32::from(code)).to_be_bytes());
        farewell
    }

    fn refuse(&mut self, why: String) {
        self.refusal.get_or_insert(why);
        self.retire();
    }

    fn reset(&mut self, id: u32, code: Reason, why: impl FnOnce() -> SendError) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.is_open()) {
            let on_its_way = stream.window.open() as usize + self.max_head;
            self.late_bytes = MAX_LATE_BYTES.min(self.late_bytes + on_its_way);
            stream.close(why());
            self.queue(frame::RST_STREAM, 0, id, &u32::from(code).to_be_bytes());
        }
    }

    fn queue(&mut self, kind: u8, flags: u8, id: u32, payload: &[u8]) {
        if self.output.is_empty() {
            self.output.reserve(USUAL_BATCH);
            wake(&mut self.driver);
        }
        // A batch of bodies grows in few steps, since each step copies it.
        let queued = self.output.len();
        if queued + Header::SIZE + payload.len() > self.output.capacity() {
            let fullest = BODY_BACKLOG + 2 * frame::MAX_SENT;
            self.output.reserve(fullest.saturating_sub(queued).min(8 * queued));
        }
        if matches!(kind, frame::HEADERS | frame::DATA) || payload == flow::LINK_PING && flags == 0
        {
            self.earn(ALLOWANCE_PER_FRAME);
        }
        frame::write(&mut self.output, kind, flags, id, payload);
    }
}

fn wait<T>(slot: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    match slot {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *slot = Some(cx.waker().clone()),
    }
    Poll::Pending
}
