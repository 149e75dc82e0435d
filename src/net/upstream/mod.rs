//! Connections to managed clusters.

mod address;
mod connector;
mod dial;
mod egress;
mod endpoint;
mod environment;
mod exchange;
mod http1;
mod inflate;
mod pool;
mod preference;
mod resolver;

pub use address::AddressPolicy;
pub use connector::Connector;
pub use dial::DialTimeout;
pub use endpoint::{Endpoint, Error as EndpointError, Parts as EndpointParts, Server};
pub use exchange::{BodySink, UpstreamBody};
pub use inflate::InflaterRoom;
pub use pool::{Lane, Pool};
pub use resolver::resolve;
