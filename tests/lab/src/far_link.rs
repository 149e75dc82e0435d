//! A TCP relay that makes a server seem far away, and counts the bytes that cross it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

const ROUND_TRIP: Duration = Duration::from_millis(50);
const PACKET: usize = 1500;

/// It has no loss, and so no congestion control. All connections share its bandwidth.
pub struct FarLink {
    pub address: SocketAddr,
    directions: [Arc<Direction>; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// Bytes cross in the order in which they were sent.
    OneQueue,
    /// Each connection has a buffer of its own, and they take turns with a packet each.
    InTurn,
}

struct Direction {
    sharing: Sharing,
    bits_per_second: f64,
    free_at: Mutex<Instant>,
    bytes: AtomicUsize,
}

impl FarLink {
    pub async fn to(target: SocketAddr, megabits: f64) -> Self {
        Self::shared(target, megabits, Sharing::OneQueue).await
    }

    pub async fn shared(target: SocketAddr, megabits: f64, sharing: Sharing) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let directions = [(); 2].map(|()| {
            let free_at = Mutex::new(Instant::now());
            Arc::new(Direction {
                sharing,
                bits_per_second: megabits * 1e6,
                free_at,
                bytes: 0.into(),
            })
        });
        let link = Self { address: listener.local_addr().unwrap(), directions: directions.clone() };
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let [out, back] = directions.clone();
                tokio::spawn(async move {
                    // TCP's own handshake takes a round trip.
                    sleep(ROUND_TRIP).await;
                    let far = TcpStream::connect(target).await.ok()?;
                    near.set_nodelay(true).and(far.set_nodelay(true)).ok()?;
                    let ((from_near, to_near), (from_far, to_far)) =
                        (near.into_split(), far.into_split());
                    tokio::join!(out.carry(from_near, to_far), back.carry(from_far, to_near));
                    Some(())
                });
            }
        });
        link
    }

    /// The bytes so far, in both directions.
    pub fn bytes(&self) -> usize {
        self.directions.iter().map(|direction| direction.bytes.load(Relaxed)).sum()
    }
}

impl Direction {
    async fn carry(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) {
        let (queue, mut queued) = mpsc::channel(4096);
        let receive = async move {
            let mut buffer =
                vec![0; if self.sharing == Sharing::InTurn { PACKET } else { 16 << 10 }];
            while let Ok(count @ 1..) = from.read(&mut buffer).await {
                let at = self.arrival(count);
                queue.send((at, buffer[..count].to_vec())).await.ok()?;
                if self.sharing == Sharing::InTurn {
                    // The rest waits in the kernel, whose buffers on loopback hold megabytes.
                    sleep_until(at - ROUND_TRIP / 2).await;
                }
            }
            Some(())
        };
        let deliver = async move {
            while let Some((at, bytes)) = queued.recv().await {
                sleep_until(at).await;
                to.write_all(&bytes).await.ok()?;
            }
            Some(())
        };
        tokio::join!(receive, deliver);
    }

    fn arrival(&self, bytes: usize) -> Instant {
        self.bytes.fetch_add(bytes, Relaxed);
        let sending = Duration::from_secs_f64(8.0 * bytes as f64 / self.bits_per_second);
        let mut free_at = self.free_at.lock();
        *free_at = Instant::now().max(*free_at) + sending;
        *free_at + ROUND_TRIP / 2
    }
}
