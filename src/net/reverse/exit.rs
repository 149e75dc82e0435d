//! The end of a tunnel that makes the connections which the other end asks for.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use h2::server::{Connection, SendResponse};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::exit_stream::ExitStream;
use super::{DRAINING, MAX_HEAD, MOVE, OpenError, STREAM_HEADER, WebSocket};
use crate::model::names;
use crate::net::budget::Account;
use crate::net::wire::Io;
use crate::util::text::excerpt;

const COPY_BUFFER: usize = 16 << 10;
/// What may be sent ahead on one connection.
const REQUEST_WINDOW: u32 = 1 << 20;
/// The same on a far link, where it is more than a node's TCP buffers carry in a round trip. It holds only
/// for a few connections, so that stalled uploads cannot use up an agent's memory.
pub(super) const WIDE_REQUEST_WINDOW: u32 = 8 << 20;
const FEW_CONNECTIONS: usize = 16;
/// The largest that HTTP/2 allows, so that stalled streams do not hold up others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const SEND_BUFFER: usize = 64 << 10;
/// h2's budget for small DATA frames that no `BodyCollector` has taken yet. It is more than the
/// WebSocket's reads need between two yields.
const SMALL_FRAMES: usize = 2 << 20;

type Responder = SendResponse<Bytes>;

/// Where an exit's connections lead.
pub trait Outlet: Send + Sync + 'static {
    /// Whether the tunnel may cross a far link. One between replicas does not.
    const MAY_BE_FAR: bool = true;

    fn open(&self, request: &HeaderMap) -> impl Future<Output = Result<Opened, OpenError>> + Send;

    /// Resolves once another tunnel is up to take this one's place.
    fn replace_tunnel(&self) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }
}

pub struct Opened {
    pub io: Box<dyn Io>,
    /// The account that pays for what waits to be written to `io`.
    pub account: Arc<Account>,
    /// Cancelled when the connection should take no new requests.
    pub draining: CancellationToken,
}

pub struct Exit(Connection<WebSocket, Bytes>);

struct ExitState<O> {
    outlet: O,
    /// For each open connection, where its `GET /draining` goes.
    questions: Mutex<HashMap<u32, oneshot::Sender<Responder>>>,
}

impl Exit {
    /// Returns once the other end is ready to ask for connections.
    pub async fn start(socket: WebSocket, max_connections: u32) -> io::Result<Self> {
        let handshake = h2::server::Builder::new()
            .initial_window_size(REQUEST_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // A connection takes two streams.
            .max_concurrent_streams(2 * max_connections)
            .max_pending_accept_reset_streams(2 * max_connections as usize)
            .max_send_buffer_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEAD)
            .data_frame_budget(SMALL_FRAMES)
            .handshake(socket);
        handshake.await.map(Self).map_err(io::Error::other)
    }

    /// Serves until the tunnel ends. Each open connection is a task of `relays`.
    pub async fn serve<O: Outlet>(mut self, outlet: O, relays: &TaskTracker) -> io::Result<()> {
        let shared = Arc::new(ExitState { outlet, questions: Mutex::default() });
        let mut window = REQUEST_WINDOW;
        while let Some(accepted) = self.0.accept().await {
            let (request, mut responder) = accepted.map_err(io::Error::other)?;
            let is_wide = O::MAY_BE_FAR && Arc::strong_count(&shared) <= FEW_CONNECTIONS;
            let fitting = if is_wide { WIDE_REQUEST_WINDOW } else { REQUEST_WINDOW };
            // This fails while the last change is unacknowledged, and the next request then tries again.
            if fitting != window && self.0.set_initial_window_size(fitting).is_ok() {
                window = fitting;
            }
            let shared = shared.clone();
            match (request.method(), request.uri().path()) {
                (&Method::CONNECT, _) => drop(relays.spawn(shared.connect(request, responder))),
                (&Method::GET, DRAINING) => shared.pass_on(request.headers(), responder),
                (&Method::POST, MOVE) => drop(tokio::spawn(async move {
                    shared.outlet.replace_tunnel().await;
                    answer(&mut responder, StatusCode::OK, None);
                })),
                _ => answer(&mut responder, StatusCode::NOT_FOUND, None),
            }
        }
        Ok(())
    }
}

impl<O: Outlet> ExitState<O> {
    async fn connect(self: Arc<Self>, request: Request<RecvStream>, mut responder: Responder) {
        let opened = match self.outlet.open(request.headers()).await {
            Ok(opened) => opened,
            Err(OpenError::Absent) => return answer(&mut responder, StatusCode::NOT_FOUND, None),
            Err(OpenError::Failed(cause)) => {
                return answer(&mut responder, StatusCode::BAD_GATEWAY, Some(&cause));
            }
        };
        let id = responder.stream_id().as_u32();
        let (sender, question) = oneshot::channel();
        self.questions.lock().insert(id, sender);
        if let Ok(output) = responder.send_response(Response::new(()), false) {
            relay(output, request.into_body(), opened, question).await;
        }
        self.questions.lock().remove(&id);
    }

    /// Hands a `GET /draining` to the connection that it is about. If that has ended, the request is
    /// reset, and the asker takes the reset as notice to drain.
    fn pass_on(&self, headers: &HeaderMap, responder: Responder) {
        let id = headers.get(STREAM_HEADER).and_then(|id| id.to_str().ok()?.parse().ok());
        if let Some(connection) = id.and_then(|id| self.questions.lock().remove(&id)) {
            let _ = connection.send(responder);
        }
    }
}

async fn relay(
    output: SendStream<Bytes>,
    input: RecvStream,
    Opened { mut io, account, draining }: Opened,
    question: oneshot::Receiver<Responder>,
) {
    let mut stream = ExitStream::new(output, input, &account);
    let notice = async {
        draining.cancelled().await;
        if let Ok(mut responder) = question.await {
            answer(&mut responder, StatusCode::OK, None);
        }
        std::future::pending().await
    };
    tokio::select! {
        _ = copy_bidirectional_with_sizes(&mut stream, &mut io, COPY_BUFFER, COPY_BUFFER) => {}
        () = notice => {}
    }
}

fn answer(responder: &mut Responder, code: StatusCode, cause: Option<&str>) {
    let mut reply = Response::new(());
    *reply.status_mut() = code;
    let cause = cause.and_then(|cause| HeaderValue::try_from(excerpt(cause, 300)).ok());
    reply.headers_mut().extend(cause.map(|cause| (names::ERROR_HEADER, cause)));
    // This fails only if the request was cancelled.
    let _ = responder.send_response(reply, true);
}
