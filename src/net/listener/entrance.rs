//! The way from the kernel's queue to an anonymous place, for callers and for agents.
//!
//! A new connection first waits in the lobby, where it costs little but its descriptor. It asks for a
//! place, which lets it use memory, only once its TLS hello has arrived in full. So connections that
//! trickle take no place, and the lobby is long enough to let one address overtake another.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::places::{Place, Places};
use crate::net::budget::{AnonymousRoom, Budget};

const TLS_HANDSHAKE: u8 = 22;
const TLS_HEADER: usize = 5;
/// A hello that is longer than this counts as whole once this much has come.
const USUAL_HELLO: usize = 4 << 10;

pub struct Entrance {
    lobby: Arc<Places>,
    places: Arc<Places>,
}

/// A connection in the lobby. It is registered with no runtime yet, so any thread can take it.
pub struct Arrival {
    pub address: SocketAddr,
    stream: std::net::TcpStream,
    in_lobby: Option<Place>,
    places: Arc<Places>,
}

impl Entrance {
    pub fn new(budget: &Arc<Budget>, room: AnonymousRoom) -> Self {
        Self { lobby: Places::new(budget, room.lobby), places: Places::new(budget, room.places) }
    }

    /// Waits for room in the lobby. Meanwhile newer connections wait in the kernel's queue.
    pub async fn let_in(&self, stream: TcpStream, address: SocketAddr) -> io::Result<Arrival> {
        let arrival = self.let_in_at_once(stream.into_std()?, address);
        Ok(Arrival { in_lobby: Some(self.lobby.take(address.ip()).await), ..arrival })
    }

    /// For the connections that the kernel had accepted when the listener closed.
    pub fn let_in_at_once(&self, stream: std::net::TcpStream, address: SocketAddr) -> Arrival {
        Arrival { address, stream, in_lobby: None, places: self.places.clone() }
    }
}

impl Arrival {
    /// Waits for the hello for at most `patience`, and then for a place.
    pub async fn take_place(self, patience: Duration) -> io::Result<(TcpStream, Place)> {
        let stream = TcpStream::from_std(self.stream)?;
        let occupant =
            self.in_lobby.as_ref().map(|place| place.occupant.clone()).unwrap_or_default();
        let seated = async {
            timeout(patience, hello(&stream)).await??;
            occupant.set_held_up(true);
            Ok(self.places.take(self.address.ip()).await)
        };
        let place = occupant.unless_evicted(pin!(seated)).await?;
        Ok((stream, place))
    }
}

/// Resolves when the first TLS record is there to be read, or something that is not TLS.
async fn hello(stream: &TcpStream) -> io::Result<()> {
    let peek = || {
        let mut start = [0; USUAL_HELLO];
        let (length, _) = recv(stream, &mut start, RecvFlags::PEEK)?;
        let whole = TLS_HEADER + usize::from(u16::from_be_bytes([start[3], start[4]]));
        if start[0] == TLS_HANDSHAKE && length < whole.min(USUAL_HELLO) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(())
    };
    loop {
        let is_closed = stream.ready(Interest::READABLE).await?.is_read_closed();
        match stream.try_io(Interest::READABLE, peek) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_closed => {}
            outcome => return outcome,
        }
    }
}
