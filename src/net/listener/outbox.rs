//! The bound on what a connection's replies have handed over and the caller has not yet taken.
//!
//! h2 queues as much as the caller's windows allow, even while the socket takes nothing, and both
//! it and hyper keep a reply's last bytes after the request has given back its charge. So each
//! [`Piece`] of a reply carries an [`OutboxPermit`], which is given back only when the piece has
//! been written or discarded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use super::account::ConnectionAccount;
use crate::net::budget::{Need, costs};

const CAPACITY: usize = 512 << 10;
const LARGEST_PIECE: usize = 64 << 10;
const SMALLEST_SHARED_PART: usize = 16 << 10;
/// While the caller's account is short of room, each byte uses this many bytes of the capacity.
const SHORTAGE_FACTOR: usize = 16;
const LARGEST_PIECE_IN_SHORTAGE: usize = 16 << 10;

pub struct Outbox {
    account: Arc<ConnectionAccount>,
    /// The free capacity. The semaphore is fair, so replies take turns.
    room: Semaphore,
    queued: AtomicUsize,
}

/// One reply's place in the queue for room.
#[derive(Default)]
pub struct OutboxWait(Option<BoxFuture<'static, OutboxPermit>>);

/// Room for one piece of a reply.
pub struct OutboxPermit {
    outbox: Arc<Outbox>,
    price: Price,
}

#[derive(Clone, Copy)]
struct Price {
    /// The most that the piece may hold.
    length: u32,
    bytes: u32,
    permits: u32,
}

pub struct Piece {
    bytes: Bytes,
    _permit: OutboxPermit,
}

impl Outbox {
    pub fn new(account: Arc<ConnectionAccount>) -> Arc<Self> {
        Arc::new(Self { account, room: Semaphore::new(CAPACITY), queued: AtomicUsize::new(0) })
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// Waits for room for up to `wanted` bytes, and for `head` bytes of headers that go before them.
    pub fn poll_permit(
        self: &Arc<Self>,
        turn: &mut OutboxWait,
        wanted: usize,
        head: usize,
        cx: &mut Context<'_>,
    ) -> Poll<OutboxPermit> {
        let waiting = match &mut turn.0 {
            Some(waiting) => waiting,
            None => {
                let outbox = self.clone();
                let price = self.price(wanted, head);
                if let Ok(permits) = self.room.try_acquire_many(price.permits) {
                    permits.forget();
                    return Poll::Ready(OutboxPermit::new(outbox, price));
                }
                turn.0.insert(Box::pin(async move {
                    // The semaphore is never closed.
                    if let Ok(permits) = outbox.room.acquire_many(price.permits).await {
                        permits.forget();
                    }
                    OutboxPermit::new(outbox, price)
                }))
            }
        };
        let permit = ready!(waiting.poll_unpin(cx));
        turn.0 = None;
        Poll::Ready(permit)
    }

    fn price(&self, wanted: usize, head: usize) -> Price {
        let (length, factor) = match self.account.payer().has_room(0, Need::Optional) {
            true => (wanted.min(LARGEST_PIECE), 1),
            false => (wanted.min(LARGEST_PIECE_IN_SHORTAGE), SHORTAGE_FACTOR),
        };
        let bytes = length + head + costs::QUEUED_FRAME;
        let permits = CAPACITY.min(bytes * factor);
        Price { length: length as u32, bytes: bytes as u32, permits: permits as u32 }
    }
}

impl OutboxPermit {
    fn new(outbox: Arc<Outbox>, price: Price) -> Self {
        outbox.queued.fetch_add(price.bytes as usize, Relaxed);
        Self { outbox, price }
    }

    /// Takes from the front of `chunk` as much as this has room for.
    pub fn take_from(self, chunk: &mut Bytes) -> Piece {
        let bytes = match self.price.length as usize {
            length if length < chunk.len() => split_to(chunk, length),
            _ => std::mem::take(chunk),
        };
        Piece { bytes, _permit: self }
    }
}

/// Splits `chunk`, and copies either part if it is small. A small slice would keep the whole chunk
/// in memory while only its own bytes are counted.
fn split_to(chunk: &mut Bytes, length: usize) -> Bytes {
    let mut front = chunk.split_to(length);
    for part in [&mut front, chunk] {
        if part.len() < SMALLEST_SHARED_PART {
            *part = Bytes::copy_from_slice(part);
        }
    }
    front
}

impl Drop for OutboxPermit {
    fn drop(&mut self) {
        self.outbox.queued.fetch_sub(self.price.bytes as usize, Relaxed);
        self.outbox.room.add_permits(self.price.permits as usize);
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_part_of_a_chunk_does_not_keep_the_chunk() {
        for (length, left) in [(1, LARGEST_PIECE - 1), (LARGEST_PIECE - 1, 1)] {
            let whole = Bytes::from(vec![0; LARGEST_PIECE]);
            let mut rest = whole.clone();
            let piece = split_to(&mut rest, length);
            assert_eq!((piece.len(), rest.len()), (length, left));
            let _small = if length < left { piece.clone() } else { rest.clone() };
            drop((piece, rest));
            assert!(whole.is_unique());
        }
    }
}
