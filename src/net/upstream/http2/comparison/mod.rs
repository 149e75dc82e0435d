//! Both HTTP/2 clients in one build, for `make bench-client`. No release has this.
//!
//! A process uses `h2`'s client if `FLEETGATE_USE_H2` is set, and ours otherwise.

mod on_h2;

use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use tokio_util::sync::CancellationToken;

use super::{Window, driver, handles};
use crate::config::Upstream;
use crate::net::budget::Charge;
use crate::net::upstream::{Head, SendError, dial};
use crate::net::wire::Broken;
use Either::{H2, Ours};

pub enum Either<A, B> {
    Ours(A),
    H2(B),
}

pub type Connection = Either<handles::Connection, on_h2::Connection>;
pub type Lease = Either<handles::Lease, on_h2::Lease>;
pub type Receiver = Either<handles::Receiver, on_h2::Receiver>;
pub type Sender = Either<handles::Sender, on_h2::Sender>;
/// Boxed, so that neither client is charged for the size of the other.
pub type Driver = Either<Box<driver::Driver>, Box<on_h2::Driver>>;

macro_rules! either {
    ($value:expr, $inner:ident => $call:expr) => {
        match $value {
            Ours($inner) => $call,
            H2($inner) => $call,
        }
    };
}

pub async fn handshake(
    stream: dial::Stream,
    max_head: usize,
    buffers: Charge,
) -> io::Result<(Connection, Lease, Driver)> {
    if std::env::var_os("FLEETGATE_USE_H2").is_some() {
        let (connection, lease, driver) = on_h2::handshake(stream).await?;
        return Ok((H2(connection), H2(lease), H2(Box::new(driver))));
    }
    let (connection, lease, driver) = handles::handshake(stream, max_head, buffers).await?;
    Ok((Ours(connection), Ours(lease), Ours(Box::new(driver))))
}

impl Driver {
    pub async fn run(&mut self, settings: &Upstream) {
        match self {
            Ours(driver) => driver.run(settings).await,
            H2(driver) => driver.run().await,
        }
    }
}

impl Connection {
    pub fn lease(&self) -> Option<Lease> {
        match self {
            Ours(connection) => connection.lease().map(Ours),
            H2(connection) => connection.lease().map(H2),
        }
    }

    /// The comparison uses no tunnel, so `h2`'s connections need not follow one that drains.
    pub fn retire_when(&self, draining: CancellationToken, cuts: bool) {
        if let Ours(connection) = self {
            connection.retire_when(draining, cuts);
        }
    }

    pub fn max_streams(&self) -> usize {
        either!(self, connection => connection.max_streams())
    }

    pub fn is_idle(&self) -> bool {
        either!(self, connection => connection.is_idle())
    }

    pub fn is_retired(&self) -> bool {
        either!(self, connection => connection.is_retired())
    }
}

impl Lease {
    pub fn send(
        self,
        head: &Head<'_>,
        authority: &str,
        window: Window,
    ) -> Result<(Receiver, Option<Sender>), SendError> {
        match self {
            Ours(lease) => {
                let (receiver, sender) = lease.send(head, authority, window)?;
                Ok((Ours(receiver), sender.map(Ours)))
            }
            H2(lease) => {
                let (receiver, sender) = lease.send(head, window)?;
                Ok((H2(receiver), sender.map(H2)))
            }
        }
    }
}

impl Receiver {
    pub fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<()>, SendError>> {
        either!(self, receiver => receiver.poll_head(cx))
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        either!(self, receiver => receiver.poll_chunk(cx))
    }

    pub fn is_end(&self) -> bool {
        either!(self, receiver => receiver.is_end())
    }
}

impl Sender {
    pub fn poll_send(
        &mut self,
        chunk: &mut Bytes,
        is_last: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Broken>> {
        either!(self, sender => sender.poll_send(chunk, is_last, cx))
    }

    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        either!(self, sender => sender.poll_closed(cx))
    }
}
