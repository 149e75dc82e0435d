//! The listener's costs.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use hyper::body::{Body, Frame};
use lab::{Authority, Client, until};
use serde_json::json;
use tokio::io::{AsyncWriteExt, duplex};
use tokio::net::TcpStream;

use super::{Scale, assert_covers};
use crate::net::budget::{Budget, costs};
use crate::net::listener::{self, Handler, InterruptibleBody, Listener, Peer, Piece, Workers};
use crate::net::tls::{CallerAcceptor, KeyPair, ServingCertificate};
use crate::net::wire::frame::{self, END_HEADERS, END_STREAM, HEADERS, SETTINGS};
use crate::net::wire::{Broken, Incoming, Interrupt};
use crate::testing::fixtures;

/// Adopts its connection, and answers with the kind of body that the path names.
struct Answers(Arc<Peer>, Arc<Budget>);

enum TestBody {
    Empty,
    Silent,
    Endless,
}

impl Handler for Answers {
    type Body = TestBody;

    fn call(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Response<TestBody>> {
        self.0.account.adopt([0; 32], &self.1).unwrap();
        Box::pin(ready(Response::new(match request.uri().path() {
            "/silent" => TestBody::Silent,
            "/endless" => TestBody::Endless,
            _ => TestBody::Empty,
        })))
    }
}

impl Body for TestBody {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match *self {
            Self::Empty => Poll::Ready(None),
            Self::Silent => Poll::Pending,
            Self::Endless => Poll::Ready(Some(Ok(Frame::data(vec![0; 16 << 10].into())))),
        }
    }
}

impl InterruptibleBody for TestBody {
    fn interrupt(&self) -> Option<&Arc<Interrupt>> {
        None
    }

    fn poll_given_up(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

/// A listener that has served one request, so that nothing is left to be set up.
fn listen() -> (Scale, Arc<Budget>, Client) {
    let (scale, config, ca) = (Scale::new(), fixtures::config(&json!({})), Authority::new());
    let (budget, issued) = (fixtures::budget(&config), ca.server());
    let pair = KeyPair::parse(issued.certificate.as_bytes(), issued.key.as_bytes()).unwrap();
    let for_handlers = budget.clone();
    let listener = Listener {
        handler_for: Box::new(move |peer| Answers(peer, for_handlers.clone())),
        tls: CallerAcceptor::new(ServingCertificate::new(pair), false).unwrap(),
        budget: budget.clone(),
        limits: config.limits,
        timeouts: config.timeouts,
        open_connections: Default::default(),
        closing: Default::default(),
        draining: Default::default(),
        connections: Default::default(),
    };
    let (client, _) = scale.weigh(async {
        let socket = listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let client = Client::new(socket.local_addr().unwrap(), &ca.pem);
        tokio::spawn(listener.run(socket, Workers::here()));
        scale.far(client.get("/").into_future()).await;
        client
    });
    (scale, budget, client)
}

/// Fails unless what the listener charges for `work` covers what it allocates for that.
#[track_caller]
fn check<F: Future<Output: Send> + Send + 'static>(work: impl FnOnce(Client) -> F) {
    let (scale, budget, client) = listen();
    let before = budget.shared.used();
    let (_open, allocated) = scale.weigh(scale.far(work(client)));
    assert_covers(budget.shared.used() - before, allocated);
}

#[test]
fn an_idle_connection() {
    for is_http1 in [false, true] {
        check(async move |client: Client| {
            let apart = |_| if is_http1 { client.over_http1() } else { client.apart() };
            let clients = Vec::from_iter((0..20).map(apart));
            join_all(clients.iter().map(|client| client.get("/silent").open())).await
        });
    }
}

#[test]
fn a_connection_in_the_lobby() {
    const CONNECTIONS: usize = 300;
    let (scale, _, client) = listen();
    let connect = async move {
        let sockets = join_all((0..CONNECTIONS).map(|_| TcpStream::connect(client.address))).await;
        // This is accepted after the others.
        client.apart().get("/").await;
        sockets
    };
    assert_covers(costs::IN_LOBBY, scale.weigh(scale.far(connect)).1 / CONNECTIONS);
}

/// h2's tables have just doubled at this number.
const STREAMS: usize = 513;

#[test]
fn an_open_stream() {
    check(async |client: Client| {
        let mut open = Vec::new();
        for _ in 0..STREAMS {
            open.push(client.get("/silent").open().await);
        }
        open
    });
}

/// These stand for `:method: GET`, `:scheme: https` and `:path: /`.
const REQUEST: [u8; 3] = [0x82, 0x87, 0x84];

/// Sends `requests` whole requests and then `rest` in one write.
async fn send_at_once(client: Client, requests: u32, rest: Vec<u8>) -> impl Send {
    let mut bytes = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    frame::write(&mut bytes, SETTINGS, 0, 0, &[]);
    for id in (1..2 * requests).step_by(2) {
        frame::write(&mut bytes, HEADERS, END_HEADERS | END_STREAM, id, &REQUEST);
    }
    let mut socket = client.connect().await.unwrap();
    socket.write_all(&[bytes, rest].concat()).await.and(socket.flush().await).unwrap();
    socket
}

#[test]
fn the_tables_that_stay_after_many_streams() {
    check(|client| send_at_once(client, STREAMS as u32, Vec::new()));
}

#[test]
fn an_unfinished_header_block() {
    // The first is charged by its size on the wire, and the second by the limit on headers.
    for fields in [1025, 7000] {
        let (mut block, empty_age) = (Vec::new(), 0x95);
        frame::write(&mut block, HEADERS, 0, 3, &[&REQUEST[..], &vec![empty_age; fields]].concat());
        check(|client| send_at_once(client, 1, block));
    }
}

#[test]
fn a_large_head_over_http1() {
    for size in [65 << 10, 129 << 10] {
        check(async move |client: Client| {
            client.over_http1().get("/silent").header("large", &"x".repeat(size)).open().await
        });
    }
}

#[test]
fn a_reply_over_http1_that_is_not_read() {
    let (scale, budget, client) = listen();
    let before = budget.shared.used();
    let (_open, allocated) = scale.weigh(async {
        let open = scale.far(client.over_http1().get("/endless").open()).await;
        let blocked = before + costs::CALLER_CONNECTION + costs::BLOCKED_TLS;
        until("a full socket", async || budget.shared.used() > blocked).await;
        open
    });
    assert_covers(budget.shared.used() - before, allocated);
}

#[test]
fn a_queued_frame() {
    const FRAMES: usize = 1025;
    let (scale, (near, far)) = (Scale::new(), duplex(1 << 10));
    let ((_connection, mut stream), _) = scale.weigh(async {
        let (mut client, connection) = h2::client::handshake(far).await.unwrap();
        tokio::spawn(connection);
        let sent = client.send_request(Request::get("https://a/").body(()).unwrap(), true).unwrap();
        let server = h2::server::Builder::new().handshake::<_, PieceSized>(near);
        let mut server = server.await.unwrap();
        let (_, mut respond) = server.accept().await.unwrap().unwrap();
        ((server, sent), respond.send_response(Response::new(()), false).unwrap())
    });
    let piece = || PieceSized::new([0; _]);
    let queue = async { (0..FRAMES).try_for_each(|_| stream.send_data(piece(), false)).unwrap() };
    assert_covers(FRAMES * costs::QUEUED_FRAME, scale.weigh(queue).1);
}

type PieceSized = std::io::Cursor<[u8; size_of::<Piece>()]>;

#[test]
fn a_header_in_a_map() {
    // The map has just doubled at this number.
    let names = Vec::from_iter((0..769).map(|n| HeaderName::try_from(format!("x{n}")).unwrap()));
    let (count, mut headers) = (names.len(), HeaderMap::new());
    let fill = async {
        for name in &names {
            headers.append(name, HeaderValue::from_static(""));
        }
    };
    assert_covers(count * costs::HEADER_FIELD, Scale::new().weigh(fill).1);
}
