//! Sockets, bodies and interrupts, which the listener and the pool both use.

mod body;
pub mod frame;
mod head;
mod http2_body;
mod interrupt;
mod own_reply;
mod socket;
mod upgrade;
mod via;

pub use body::{Broken, Incoming};
pub use head::{FIELD_OVERHEAD, has_only_usual_headers, headers_size, most_fields, values_of};
pub use http2_body::{BodyCollector, Http2Body};
pub use interrupt::{Interrupt, Order};
pub use own_reply::own_reply;
pub use socket::{Io, Socket};
pub use upgrade::{NotUpgraded, request_upgrade};
pub use via::Via;
