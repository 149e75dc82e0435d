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

use super::reply::plain;
use super::unread::UnreadReplies;
use crate::net::listener;

/// The read buffer's size, which bounds a request's head.
const BUFFER: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// Connections are closed at this age, which bounds a client that reads nothing. Scrapers
/// reconnect.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(10);

pub struct AdminListener {
    pub socket: TcpListener,
    pub max_connections: usize,
    /// The bound on large replies that clients have not read yet.
    pub max_unread_bytes: usize,
}

impl AdminListener {
    /// Gives each GET and HEAD to `answer`.
    /// `answer` is told whether the connection was made to a loopback address.
    pub async fn run<A, F>(self, answer: A)
    where
        A: Fn(Request<()>, bool) -> F + Clone + Send + 'static,
        F: Future<Output = Response<String>> + Send,
    {
        let unread = Arc::new(UnreadReplies::new(self.max_unread_bytes));
        let mut connections = VecDeque::<AbortHandle>::new();
        loop {
            let (stream, peer) = listener::accept(&self.socket).await;
            let is_loopback = stream.local_addr().is_ok_and(|own| is_on_loopback(peer, own));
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
                        Method::GET | Method::HEAD => answer(request.map(drop), is_loopback).await,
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
    let mut reply = plain(StatusCode::METHOD_NOT_ALLOWED, "this listener is read-only");
    reply.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    reply
}

/// A sidecar's connection comes from loopback, but only a port-forward's also goes there.
fn is_on_loopback(from: SocketAddr, to: SocketAddr) -> bool {
    [from, to].iter().all(|address| address.ip().to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_from_loopback_to_the_pods_address_is_not_on_loopback() {
        let is_on =
            |from: &str, to: &str| is_on_loopback(from.parse().unwrap(), to.parse().unwrap());
        assert!(is_on("127.0.0.1:5000", "[::ffff:127.0.0.1]:8080"));
        assert!(!is_on("127.0.0.6:5000", "192.0.2.9:8080"));
        assert!(!is_on("192.0.2.8:5000", "127.0.0.1:8080"));
    }
}
