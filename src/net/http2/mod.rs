//! One HTTP/2 connection to a cluster, or the asking end of a tunnel. ARCHITECTURE.md says why no crate is used for this.
//!
//! [`session`] is the protocol, [`driver`] moves its bytes, and [`handles`] is how it is used.

mod driver;
mod handles;
mod hpack;
mod known_link;
mod link_windows;
mod session;
#[cfg(any(test, feature = "fuzzing"))]
pub mod simulation;
#[cfg(test)]
mod tests;
mod upkeep;
mod window;

pub use handles::{
    Http2Connection, Receiver, Sender, SessionHandle, StreamPermit, connection, handshake,
};
pub use hpack::{huffman_length, size_on_wire as size_on_http2};
pub use known_link::KnownLink;
pub use session::Session;
pub use upkeep::Upkeep;
pub use window::{Window, WindowKind};
