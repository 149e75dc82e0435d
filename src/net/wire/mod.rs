//! Sockets, bodies and interrupts, which the listener and the pool both use.

mod body;
mod head;
mod http2_body;
mod interrupt;
mod socket;
mod via;

pub use body::{Broken, Incoming};
pub use head::headers_size;
pub use http2_body::{BodyCollector, Http2Body};
pub use interrupt::{Interrupt, Order};
pub use socket::Socket;
pub use via::Via;
