//! The admin listener's connections, and the bounds on them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::ALLOW;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::reply::{PLAIN, reply};
use super::unread::UnreadReplies;
use crate::net::listener;

/// The read buffer's size, which bounds a request's head.
const BUFFER: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// Connections are closed at this age, which bounds a client that reads nothing. Scrapers
/// reconnect.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(10);

pub struct Listener {
    pub socket: TcpListener,
    pub max_connections: usize,
    /// The bound on large replies that clients have not read yet.
    pub max_unread_bytes: usize,
}

impl Listener {
    /// Gives each GET and HEAD to `answer`.
    pub async fn run<A, F>(self, answer: A)
    where
        A: Fn(Request<()>, SocketAddr) -> F + Clone + Send + 'static,
        F: Future<Output = Response<String>> + Send,
    {
        let unread = Arc::new(UnreadReplies::new(self.max_unread_bytes));
        let mut connections = VecDeque::<AbortHandle>::new();
        loop {
            let (stream, peer) = listener::accept(&self.socket).await;
            connections.retain(|connection| !connection.is_finished());
            // Close the oldest connection, so that idle ones cannot keep a health check out.
            if connections.len() >= self.max_connections
                && let Some(oldest) = connections.pop_front()
            {
                oldest.abort();
                tokio::task::yield_now().await;
            }
            let (answer, unread) = (answer.clone(), unread.clone());
            let close = CancellationToken::new();
            let closed = close.clone();
            let service = service_fn(move |request: Request<_>| {
                let (answer, unread, close) = (answer.clone(), unread.clone(), close.clone());
                async move {
                    let reply = match *request.method() {
                        Method::GET | Method::HEAD => answer(request.map(drop), peer).await,
                        _ => read_only(),
                    };
                    Ok::<_, Infallible>(reply.map(|text| Full::new(unread.add(text, &close))))
                }
            });
            let connection = hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .max_buf_size(BUFFER)
                .serve_connection(TokioIo::new(stream), service);
            let connection = closed.run_until_cancelled_owned(connection);
            let task = tokio::spawn(tokio::time::timeout(MAX_CONNECTION_AGE, connection));
            connections.push_back(task.abort_handle());
        }
    }
}

fn read_only() -> Response<String> {
    let mut reply = reply(StatusCode::METHOD_NOT_ALLOWED, PLAIN, "this listener is read-only\n");
    reply.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    reply
}
