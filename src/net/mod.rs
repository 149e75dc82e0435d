//! Sockets in both directions, and the budget for what they hold.

pub mod budget;
pub mod http2;
pub mod listener;
pub mod management;
pub mod request;
pub mod reverse;
pub mod tls;
pub mod upstream;
pub mod wire;
