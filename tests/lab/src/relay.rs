//! A TCP relay whose link can be cut.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::copy;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Relay {
    pub address: SocketAddr,
    link: watch::Sender<Link>,
    accepted: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    Frozen,
    /// Connections up to this number are frozen, and later ones are up.
    FrozenUpTo(usize),
    RepliesOnly,
    Cut,
}

impl Relay {
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (link, state) = watch::channel(Link::Up);
        let relay =
            Self { address: listener.local_addr().unwrap(), link, accepted: Arc::default() };
        let accepted = relay.accepted.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let number = accepted.fetch_add(1, Relaxed) + 1;
                tokio::spawn(carry(socket, number, target, state.clone()));
            }
        });
        relay
    }

    /// Stops all bytes in both directions. Connections stay open, and new ones are accepted.
    pub fn freeze(&self) {
        self.link.send_replace(Link::Frozen);
    }

    /// Freezes the open connections and carries new ones, as a NAT does that has lost its table.
    pub fn forget_connections(&self) {
        self.link.send_replace(Link::FrozenUpTo(self.accepted()));
    }

    /// Holds back bytes to the target, and still relays bytes from it.
    pub fn hold_requests(&self) {
        self.link.send_replace(Link::RepliesOnly);
    }

    /// Closes every connection, and each new one until [`Self::mend`] is called.
    pub fn cut(&self) {
        self.link.send_replace(Link::Cut);
    }

    pub fn mend(&self) {
        self.link.send_replace(Link::Up);
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Relaxed)
    }
}

async fn carry(
    mut near: TcpStream,
    number: usize,
    target: SocketAddr,
    mut link: watch::Receiver<Link>,
) -> Option<()> {
    let mut far = TcpStream::connect(target).await.ok()?;
    near.set_nodelay(true).and(far.set_nodelay(true)).ok()?;
    let (mut from_near, mut to_near) = near.split();
    let (mut from_far, mut to_far) = far.split();
    let mut requests = pin!(copy(&mut from_near, &mut to_far));
    let mut replies = pin!(copy(&mut from_far, &mut to_near));
    loop {
        let state = match *link.borrow_and_update() {
            Link::FrozenUpTo(last) if number <= last => Link::Frozen,
            Link::FrozenUpTo(_) => Link::Up,
            state => state,
        };
        if state == Link::Cut {
            return None;
        }
        tokio::select! {
            biased;
            changed = link.changed() => changed.ok()?,
            _ = &mut requests, if state == Link::Up => return None,
            _ = &mut replies, if state != Link::Frozen => return None,
        }
    }
}
