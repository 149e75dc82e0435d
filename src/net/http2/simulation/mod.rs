//! A session with no socket, for tests and the fuzzers.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a fault in a test is a panic")]

pub mod conversation;
pub mod differential;
mod link;

use std::task::{Context, Poll, Waker};

use http::{HeaderMap, Method};

use super::session::Session;
use super::window::{Window, WindowKind};
use crate::net::budget::Account;
use crate::net::request::{Head, SendError};
use crate::net::wire::frame::{self, FrameReader, Violation};

const MAX_HEAD: usize = 32 << 10;

pub(super) struct Simulation {
    pub session: Session,
    reader: FrameReader,
}

/// What becomes of each stream when the server's `bytes` arrive in pieces of this size.
pub fn outcomes(bytes: &[u8], piece: usize) -> Option<[String; 3]> {
    let mut simulation = Simulation::start();
    bytes.chunks(piece).try_for_each(|piece| simulation.feed(piece)).ok()?;
    Some([1, 3, 5].map(|id| simulation.outcome(id)))
}

impl Simulation {
    fn unconnected() -> Self {
        Self { session: Session::new(MAX_HEAD), reader: FrameReader::default() }
    }

    /// The server has sent its settings, and been sent a GET, a HEAD and the head of a POST as
    /// streams 1, 3 and 5.
    pub(super) fn start() -> Self {
        let mut this = Self::unconnected();
        this.feed(&frame::Header::new(frame::SETTINGS, 0, 0, 0).to_bytes()).unwrap();
        for method in [Method::GET, Method::HEAD, Method::POST] {
            this.open(&method, &HeaderMap::new()).unwrap();
        }
        this.session.take_output();
        this
    }

    pub(super) fn open(&mut self, method: &Method, headers: &HeaderMap) -> Result<u32, SendError> {
        let has_body = method == Method::POST;
        self.session.permit();
        let window = Window::new(WindowKind::Reply, &Account::unlimited()).unwrap();
        self.session.open(&Head { has_body, ..Head::new(method, "/", headers) }, "api", window)
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        self.reader.read(bytes, |header, payload| self.session.receive(header, payload))
    }

    /// Reads all that a stream has to give, and says what that was.
    pub(super) fn outcome(&mut self, id: u32) -> String {
        let cx = context();
        let status = match self.session.poll_head(id, &cx) {
            Poll::Ready(Ok(head)) => head.status().as_u16(),
            Poll::Ready(Err(error)) => return error.to_string(),
            Poll::Pending => return "waiting".into(),
        };
        let mut body = Vec::new();
        loop {
            match self.session.poll_chunk(id, &cx) {
                Poll::Ready(Ok(Some((chunk, _)))) => body.extend(chunk),
                Poll::Ready(Ok(None)) => return format!("{status} [{}]", body.escape_ascii()),
                Poll::Ready(Err(_)) => return format!("{status} cut off"),
                Poll::Pending => return format!("{status} [{}...", body.escape_ascii()),
            }
        }
    }
}

/// Nothing needs waking, since a simulation polls everything again after each step.
fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
