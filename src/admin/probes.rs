//! The admin listener of the publisher and of the agent, which has only probes and metrics.

use std::future::ready;

use http::StatusCode;
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::AdminListener;
use super::reply::{PLAIN, reply, scrape};

const MAX_CONNECTIONS: usize = 64;
const MAX_UNREAD_BYTES: usize = 4 << 20;

/// `fault` says why the process is not ready.
pub async fn run(socket: TcpListener, metrics: Registry, fault: watch::Receiver<Option<String>>) {
    let listener = AdminListener {
        socket,
        max_connections: MAX_CONNECTIONS,
        max_unread_bytes: MAX_UNREAD_BYTES,
    };
    let answer = move |request: http::Request<()>, _| {
        ready(match (request.uri().path(), &*fault.borrow()) {
            ("/livez", _) | ("/readyz", None) => reply(StatusCode::OK, PLAIN, "ok\n"),
            ("/readyz", Some(fault)) => {
                reply(StatusCode::SERVICE_UNAVAILABLE, PLAIN, format!("{fault}; see the log\n"))
            }
            ("/metrics", _) => scrape(&metrics),
            _ => reply(StatusCode::NOT_FOUND, PLAIN, "try /metrics, /livez or /readyz\n"),
        })
    };
    listener.run(answer).await;
}
