//! The admin listener of the publisher and of the agent, which has only probes and metrics.

use std::future::ready;

use http::StatusCode;
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::AdminListener;
use super::reply::{plain, scrape};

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
            ("/livez", _) | ("/readyz", None) => plain(StatusCode::OK, "ok"),
            ("/readyz", Some(fault)) => {
                plain(StatusCode::SERVICE_UNAVAILABLE, &format!("{fault}; see the log"))
            }
            ("/metrics", _) => scrape(&metrics),
            _ => plain(StatusCode::NOT_FOUND, "try /metrics, /livez or /readyz"),
        })
    };
    listener.run(answer).await;
}
