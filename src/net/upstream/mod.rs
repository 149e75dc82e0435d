//! Connections to managed clusters.

mod address;
mod connector;
mod dial;
mod egress;
mod endpoint;
mod environment;
mod exchange;
mod http1;
mod http2;
mod pool;
mod resolver;

pub use address::AddressPolicy;
pub use connector::Connector;
pub use dial::{DialError, DialTimeout};
pub use endpoint::{Endpoint, Error as EndpointError, Parts as EndpointParts, Server};
pub use exchange::{BodySink, Head, SendError, UpstreamBody};
#[cfg(any(test, feature = "fuzzing"))]
pub use http2::simulation;
pub use http2::{huffman_length, size_on_http2};
pub use pool::{Lane, Pool};
pub use resolver::resolve;
