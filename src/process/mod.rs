//! What each of the three programs needs to run: a log, signals, listening sockets and descriptors.

pub mod logging;
mod signals;

use std::io;
use std::net::SocketAddr;

use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;

pub use signals::Signals;

use crate::net::listener;

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] prometheus::Error),
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    #[error("an essential task stopped")]
    Stopped,
}

pub fn bind(address: SocketAddr) -> Result<TcpListener, ProcessError> {
    listener::bind(address).map_err(|error| ProcessError::Listen(address, error))
}

/// Raises the descriptor limit, as Go programs do. A fleet needs more than the usual 1,024.
pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}
