//! Our client talks to `h2`'s server, and a script chooses each side's next step.
//!
//! `h2` is the judge of the protocol: it decodes our headers, and fails if a window is overrun or a
//! frame is out of place. The checks here are that each side gets exactly what the other sent, that
//! memory stays within what is charged, and that no exchange is left stuck at the end.

use std::sync::{Arc, LazyLock};
use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::{Connection, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, header};
use tokio::io::DuplexStream;

use super::link::Link;
use super::{Simulation, context};
use crate::config::Limits;
use crate::net::budget::{Account, Budget, Capacity, Charge, Need};
use crate::net::http2::window::{self, Window, WindowKind};
use crate::net::request::{Head, SendError};

const MAX_STEPS: usize = 128;
const MAX_EXCHANGES: usize = 8;
const SIZES: [usize; 8] = [0, 1, 100, 5_000, 16_385, 40_000, 70_000, 300_000];
/// The most of a request's body that may wait to be written: the backlog and one frame.
const MAX_QUEUED_BODY: usize = (80 << 10) + 9;
/// The most that a reply may have allocated beyond its unread bytes.
const MAX_SLACK: usize = 64 << 10;
const PERIOD: usize = 251;

/// Every body is a part of this, so a byte that is lost, repeated or misrouted shows.
static PATTERN: LazyLock<Bytes> =
    LazyLock::new(|| (0..PERIOD + window::USUAL as usize).map(|at| (at % PERIOD) as u8).collect());

struct Conversation {
    client: Simulation,
    /// What the client has written and the server has yet to get.
    in_transit: Bytes,
    link: Link,
    server: Connection<DuplexStream, Bytes>,
    /// The server is closing, or has reset a stream. `h2` counts such a stream against its limit
    /// until the reset is written.
    may_refuse: bool,
    budget: Budget,
    account: Arc<Account>,
    /// Charges that leave the account no room.
    ballast: Vec<Charge>,
    exchanges: Vec<Exchange>,
}

struct Exchange {
    id: u32,
    method: Method,
    headers: HeaderMap,
    request: Body,
    reply: Body,
    /// The part of the request's body that the client has yet to take.
    unsent: Option<Bytes>,
    accepted: Option<(RecvStream, SendResponse<Bytes>)>,
    responder: Option<SendStream<Bytes>>,
    was_refused: bool,
    /// Either side has given the exchange up, or the budget may have.
    may_fail: bool,
    is_watch: bool,
    is_released: bool,
}

#[derive(Default)]
struct Body {
    start: usize,
    sent: usize,
    received: usize,
    has_sent_all: bool,
    has_received_all: bool,
}

/// The first three bytes choose the server's settings, and each three after them are a step. Returns
/// how many exchanges were completed in both directions.
pub fn run(script: &[u8]) -> usize {
    let Some((settings, steps)) = script.as_chunks::<3>().0.split_first() else {
        return 0;
    };
    let mut conversation = Conversation::start(settings.map(usize::from));
    for step in steps.iter().take(MAX_STEPS) {
        conversation.step(step.map(usize::from));
        conversation.check_memory();
    }
    conversation.finish()
}

impl Conversation {
    fn start([window, table, streams]: [usize; 3]) -> Self {
        let (mut link, socket) = Link::new();
        let mut client = Simulation::unconnected();
        link.write(&client.session.take_output().unwrap());
        // h2's own defences against floods are lifted, since a script may cancel every request.
        let handshake = h2::server::Builder::new()
            .initial_window_size(pick(&SIZES, window) as u32)
            .header_table_size(pick(&[4096, 0, 100, 1000], table))
            .max_concurrent_streams(pick(&[100, 1, 3], streams))
            .data_frame_budget(usize::MAX / 2)
            .reset_stream_duration(std::time::Duration::from_hours(1))
            .handshake(socket);
        let server = handshake.now_or_never().unwrap().unwrap();
        let capacity = Capacity { memory: 256 << 20, descriptors: 1024 };
        let budget = Budget::new(capacity, &Limits::default());
        let mut this = Self {
            client,
            in_transit: Bytes::new(),
            link,
            server,
            may_refuse: false,
            account: budget.caller(&[1; 32]),
            budget,
            ballast: Vec::new(),
            exchanges: Vec::new(),
        };
        this.deliver_all();
        this
    }

    fn step(&mut self, [action, a, b]: [usize; 3]) {
        let size = pick(&SIZES, b) + b / 16;
        let is_last = b & 8 != 0;
        let index = a % self.exchanges.len().max(1);
        match (action % 16, self.exchanges.get_mut(index)) {
            (0, _) => self.open(a, b),
            (1, _) => drop(self.deliver_to_server(size)),
            (2, _) => drop(self.deliver_to_client(size)),
            (3 | 4, _) => drop(self.deliver_all()),
            // This fails while an earlier change has not been acknowledged.
            (5, _) => drop(self.server.set_initial_window_size(size as u32)),
            (6, _) if a % 4 == 0 => {
                self.may_refuse = true;
                self.server.graceful_shutdown();
            }
            (6, _) => self.client.session.ping(),
            (7, _) => self.toggle_ballast(),
            (8, Some(exchange)) => drop(exchange.send_request(&mut self.client, size, is_last)),
            (9, Some(exchange)) => drop(exchange.read_request()),
            (10 | 11, Some(exchange)) => drop(exchange.send_reply(size, is_last)),
            (12 | 13, Some(exchange)) => drop(exchange.read_reply(&mut self.client)),
            (14, Some(exchange)) => exchange.cancel(&mut self.client, is_last),
            (15, Some(exchange)) => {
                self.may_refuse |= exchange.accepted.is_some();
                exchange.reset(is_last);
            }
            _ => {}
        }
    }

    fn open(&mut self, a: usize, b: usize) {
        let index = self.exchanges.len();
        if index == MAX_EXCHANGES || !self.client.session.has_room() {
            return;
        }
        let kind = pick(&[WindowKind::Reply, WindowKind::Watch, WindowKind::Workload], a / 2);
        let Ok(window) = Window::new(kind, &self.account) else {
            return;
        };
        let method = pick(&[Method::GET, Method::POST], a);
        let has_body = method == Method::POST;
        // These lengths fit the table, overflow it, need Huffman coding, and need two frames.
        let length = |choice| pick(&[1, 900, 5_000, 8_000, 30_000], choice);
        let headers = HeaderMap::from_iter([
            (header::AUTHORIZATION, text(length(b), b / 128)),
            (header::ACCEPT, text(20, a / 8)),
            (HeaderName::from_static("x-other"), text(length(b / 5) / 10, index)),
        ]);
        let target = format!("/{index}");
        let head = Head { has_body, ..Head::new(&method, &target, &headers) };
        self.client.session.permit();
        let id = self.client.session.open(&head, "api", window).unwrap();
        let is_watch = kind == WindowKind::Watch;
        self.exchanges.push(Exchange {
            id,
            method,
            headers,
            request: Body { start: index, has_sent_all: !has_body, ..Body::default() },
            reply: Body { start: MAX_EXCHANGES + index, ..Body::default() },
            unsent: None,
            accepted: None,
            responder: None,
            was_refused: false,
            may_fail: is_watch && !self.ballast.is_empty(),
            is_watch,
            is_released: false,
        });
    }

    /// Like the other steps that return a `bool`, this says whether anything moved.
    fn deliver_to_server(&mut self, most: usize) -> bool {
        if self.in_transit.is_empty() {
            self.in_transit = self.client.session.take_output().unwrap_or_default().into();
        }
        let bytes = self.in_transit.split_to(most.min(self.in_transit.len()));
        self.link.write(&bytes);
        self.run_server();
        !bytes.is_empty()
    }

    fn deliver_to_client(&mut self, most: usize) -> bool {
        self.run_server();
        let bytes = self.link.read(most);
        self.client.feed(&bytes).unwrap();
        !bytes.is_empty()
    }

    fn deliver_all(&mut self) -> bool {
        let mut has_moved = false;
        while self.deliver_to_server(usize::MAX) | self.deliver_to_client(usize::MAX) {
            has_moved = true;
        }
        has_moved
    }

    fn run_server(&mut self) {
        while let Poll::Ready(Some(accepted)) = self.server.poll_accept(&mut context()) {
            let (request, respond) = accepted.unwrap();
            let index: usize = request.uri().path()[1..].parse().unwrap();
            let exchange = &mut self.exchanges[index];
            assert_eq!(
                (request.method(), request.headers()),
                (&exchange.method, &exchange.headers)
            );
            assert!(!exchange.was_refused, "a request that counted as unprocessed has arrived");
            exchange.accepted = Some((request.into_body(), respond));
        }
    }

    fn toggle_ballast(&mut self) {
        if !self.ballast.is_empty() {
            return self.ballast.clear();
        }
        for size in [16 << 20, 1 << 20, 64 << 10, 4 << 10] {
            self.ballast
                .extend(std::iter::from_fn(|| self.account.charge(size, Need::OpenRequest).ok()));
        }
        for exchange in &mut self.exchanges {
            exchange.may_fail |= exchange.is_watch;
        }
    }

    fn check_memory(&self) {
        let charged =
            self.budget.shared.used() - self.ballast.iter().map(Charge::bytes).sum::<usize>();
        let streams = self.exchanges.len();
        assert!(charged <= streams * window::USUAL as usize);
        assert!(self.client.session.allocated_for_replies() <= charged + streams * MAX_SLACK);
    }

    /// Lets both sides say all that they have left to say.
    fn finish(mut self) -> usize {
        self.ballast.clear();
        self.deliver_all();
        let _ = self.server.set_initial_window_size(1 << 20);
        let mut has_moved = true;
        while has_moved {
            has_moved = self.deliver_all();
            for exchange in &mut self.exchanges {
                has_moved |= exchange.send_request(&mut self.client, 0, true);
                has_moved |= exchange.read_request();
                has_moved |= exchange.send_reply(0, true);
                has_moved |= exchange.read_reply(&mut self.client);
            }
            self.check_memory();
        }
        let mut completed = 0;
        for exchange in &mut self.exchanges {
            if exchange.request.has_received_all && exchange.reply.has_received_all {
                completed += 1;
            } else {
                let was_turned_away = exchange.was_refused && self.may_refuse;
                assert!(exchange.may_fail || was_turned_away, "stream {} is stuck", exchange.id);
            }
            exchange.cancel(&mut self.client, false);
        }
        assert_eq!(self.budget.shared.used(), 0);
        completed
    }
}

impl Exchange {
    fn send_request(&mut self, client: &mut Simulation, size: usize, is_last: bool) -> bool {
        if self.unsent.is_none() && !self.request.has_sent_all {
            self.unsent = Some(self.request.send(size, is_last));
        }
        let Some(unsent) = &mut self.unsent else {
            return false;
        };
        let session = &mut client.session;
        let queued = session.buffered_output();
        if session.poll_send(self.id, unsent, self.request.has_sent_all, &context()).is_ready() {
            let is_taken = unsent.is_empty();
            self.unsent = None;
            self.request.has_sent_all |= !is_taken;
            return true;
        }
        assert!(session.buffered_output() <= queued.max(MAX_QUEUED_BODY));
        session.buffered_output() > queued
    }

    fn read_request(&mut self) -> bool {
        let Some((body, _)) = &mut self.accepted else {
            return false;
        };
        match body.poll_data(&mut context()) {
            Poll::Ready(Some(Ok(chunk))) => {
                self.request.receive(&chunk);
                let _ = body.flow_control().release_capacity(chunk.len());
                return true;
            }
            Poll::Ready(Some(Err(error))) => assert!(self.may_fail, "{error}"),
            Poll::Ready(None) => self.request.receive_end(),
            Poll::Pending => {}
        }
        false
    }

    fn send_reply(&mut self, size: usize, is_last: bool) -> bool {
        let Some((_, respond)) = &mut self.accepted else {
            return false;
        };
        if self.responder.is_none() {
            let mut head = Response::new(());
            head.headers_mut().insert("x-other", self.headers["x-other"].clone());
            self.responder = respond.send_response(head, false).ok();
        }
        match &mut self.responder {
            Some(responder) if !self.reply.has_sent_all => {
                responder.send_data(self.reply.send(size, is_last), is_last).is_ok()
            }
            _ => false,
        }
    }

    fn read_reply(&mut self, client: &mut Simulation) -> bool {
        if self.is_released {
            return false;
        }
        match client.session.poll_head(self.id, &context()) {
            Poll::Ready(Ok(head)) => assert_eq!(head.headers()["x-other"], self.headers["x-other"]),
            Poll::Ready(Err(SendError::Unprocessed(_))) => {
                assert!(self.accepted.is_none() || self.was_refused, "it was processed");
                self.was_refused = true;
            }
            Poll::Ready(Err(SendError::Lost(why))) => assert!(self.may_fail, "{why}"),
            Poll::Ready(Err(error)) => panic!("{error}"),
            Poll::Pending => {}
        }
        let queued = client.session.buffered_output();
        match client.session.poll_chunk(self.id, &context()) {
            Poll::Ready(Ok(Some((chunk, _)))) => {
                self.reply.receive(&chunk);
                return true;
            }
            Poll::Ready(Ok(None)) => self.reply.receive_end(),
            Poll::Ready(Err(_)) | Poll::Pending => {}
        }
        client.session.buffered_output() > queued
    }

    fn cancel(&mut self, client: &mut Simulation, is_only_the_body: bool) {
        self.may_fail = true;
        if is_only_the_body {
            client.session.abandon_send(self.id);
        } else if !std::mem::replace(&mut self.is_released, true) {
            client.session.release(Some(self.id));
        }
    }

    fn reset(&mut self, is_refusal: bool) {
        if let Some((_, respond)) = &mut self.accepted {
            self.may_fail = true;
            self.was_refused |= is_refusal;
            respond.send_reset(if is_refusal { Reason::REFUSED_STREAM } else { Reason::CANCEL });
        }
    }
}

impl Body {
    fn send(&mut self, size: usize, is_last: bool) -> Bytes {
        let chunk = self.part(self.sent, size);
        self.sent += size;
        self.has_sent_all = is_last;
        chunk
    }

    fn receive(&mut self, chunk: &[u8]) {
        assert!(self.part(self.received, chunk.len()) == chunk, "a body has changed");
        self.received += chunk.len();
    }

    fn receive_end(&mut self) {
        assert!(self.has_sent_all && self.received == self.sent, "a part passed for a whole body");
        self.has_received_all = true;
    }

    fn part(&self, offset: usize, length: usize) -> Bytes {
        let start = (self.start + offset) % PERIOD;
        PATTERN.slice(start..start + length)
    }
}

fn pick<T: Clone>(choices: &[T], choice: usize) -> T {
    choices[choice % choices.len()].clone()
}

/// A header's value, of which equal variants are equal.
fn text(length: usize, variant: usize) -> HeaderValue {
    let letters = "abcdefghijklmnopqrstuvwxyz0123456789-_.ABCDEFGHIJKLMNOPQRSTUVWXYZ";
    letters.repeat(2 + length / letters.len())[variant % letters.len()..][..length].parse().unwrap()
}
