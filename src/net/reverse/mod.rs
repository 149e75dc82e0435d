//! Tunnels, which are another way to dial a cluster. TLS to its API server runs inside them.
//!
//! A tunnel is HTTP/2 inside a WebSocket. The WebSocket passes proxies and load balancers, and
//! HTTP/2 gives each connection a stream with a window of its own. One end, the [`Link`], asks for
//! connections, and the other, the [`Exit`], makes them:
//!
//! | Tunnel | Dialled by | Its exit is | And leads to |
//! |---|---|---|---|
//! | An agent's | The agent | The agent | The agent's one target |
//! | A hop | The replica with the link | Another replica | An agent's tunnel to that replica |
//!
//! A link makes three requests:
//!
//! - `CONNECT` opens a connection. It names a cluster, and never an address.
//! - `GET /draining` is answered when one such connection should take no new requests.
//! - `POST /move` asks an agent for another tunnel, and is answered once that is up.

mod exit;
mod exit_stream;
mod link;
mod peers;
mod route;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod thin_link_tests;
mod unread;
mod upgrade;
mod websocket;

use http::HeaderName;

pub use exit::{Exit, Opened, Outlet};
pub use link::{Link, OpenError};
pub use peers::PeerState;
pub use route::{TunnelRoute, TunnelRoutes};
pub use stream::TunnelStream;
pub use upgrade::{accept, request};
#[cfg(test)]
pub use websocket::PING_INTERVAL;
pub use websocket::WebSocket;

const DRAINING: &str = "/draining";
const MOVE: &str = "/move";
/// The stream that a `GET /draining` is about.
const STREAM_HEADER: HeaderName = HeaderName::from_static("fleetgate-stream");
/// How many of its newest tunnels the replica at the end of a hop is to try last.
const ROTATION_HEADER: HeaderName = HeaderName::from_static("fleetgate-rotation");

const MAX_HEAD: u32 = 4 << 10;
