//! A tunnel over a simulated link that buffers without limit, on a paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy, duplex, repeat, sink,
    split,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::tests::Tunnel;
use crate::net::budget::Account;

/// Returns the two ends of a link whose rate in kilobits a second can be changed.
fn link(round_trip: Duration, kilobits: &Arc<AtomicU32>) -> [DuplexStream; 2] {
    let [(a, near), (b, far)] = [(); 2].map(|()| duplex(1 << 20));
    let ((from_near, to_near), (from_far, to_far)) = (split(near), split(far));
    tokio::spawn(carry(from_near, to_far, round_trip / 2, kilobits.clone()));
    tokio::spawn(carry(from_far, to_near, round_trip / 2, kilobits.clone()));
    [a, b]
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    delay: Duration,
    kilobits: Arc<AtomicU32>,
) {
    let (queue, mut queued) = mpsc::unbounded_channel();
    let accept = async {
        let (mut buffer, mut free_at) = ([0; 4 << 10], Instant::now());
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            free_at = free_at.max(Instant::now())
                + Duration::from_millis(8 * count as u64) / kilobits.load(Relaxed);
            let _ = queue.send((free_at + delay, buffer[..count].to_vec()));
        }
    };
    let deliver = async {
        while let Some((at, bytes)) = queued.recv().await {
            sleep_until(at).await;
            let _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(accept, deliver);
}

/// Starts an endless transfer on a new connection.
async fn flood(tunnel: &mut Tunnel, is_upload: bool) {
    let (mut near, mut far) = tunnel.open(&Account::unlimited()).await;
    tokio::spawn(async move {
        let (mut endless, mut nowhere) = (repeat(7), sink());
        let _ = match is_upload {
            true => tokio::try_join!(copy(&mut endless, &mut near), copy(&mut far, &mut nowhere)),
            false => tokio::try_join!(copy(&mut endless, &mut far), copy(&mut near, &mut nowhere)),
        };
    });
}

/// The time to open a connection, and to exchange a small call on it.
async fn small_call(tunnel: &mut Tunnel) -> Duration {
    let began = Instant::now();
    let (mut near, mut far) = tunnel.open(&Account::unlimited()).await;
    near.write_all(&[0; 500]).await.and(far.read_exact(&mut [0; 500]).await).unwrap();
    far.write_all(&[0; 2000]).await.and(near.read_exact(&mut [0; 2000]).await).unwrap();
    began.elapsed()
}

#[tokio::test(start_paused = true)]
async fn on_a_thin_link_no_transfer_in_either_direction_starves_a_small_call() {
    for (transfers, is_upload) in [(1, false), (3, false), (12, false), (3, true)] {
        let mut tunnel = Tunnel::over(link(Duration::from_millis(20), &Arc::new(1000.into())));
        for _ in 0..transfers {
            flood(&mut tunnel, is_upload).await;
        }
        for _ in 0..20 {
            sleep(Duration::from_secs(3)).await;
            let took = small_call(&mut tunnel).await;
            assert!(
                took < Duration::from_millis(1000 + 60 * transfers),
                "{transfers}, {is_upload}: {took:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_turns_thin_lags_once_and_is_then_fair() {
    let kilobits = Arc::new(AtomicU32::new(30_000));
    let mut tunnel = Tunnel::over(link(Duration::from_millis(20), &kilobits));
    flood(&mut tunnel, false).await;
    sleep(Duration::from_secs(2)).await;
    kilobits.store(1000, Relaxed);
    sleep(Duration::from_secs(20)).await;
    assert!(small_call(&mut tunnel).await < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_far_and_wide_link_is_filled_within_a_few_round_trips() {
    const SIZE: u64 = 4 << 20;
    let round_trip = Duration::from_millis(150);
    let mut tunnel = Tunnel::over(link(round_trip, &Arc::new(2_000_000.into())));
    for most_round_trips in [6, 2] {
        let (near, far) = tunnel.open(&Account::unlimited()).await;
        assert!(transfer(far, near, SIZE).await < round_trip * most_round_trips);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_fills_a_far_and_wide_link_within_a_few_round_trips() {
    let round_trip = Duration::from_millis(150);
    let mut tunnel = Tunnel::over(link(round_trip, &Arc::new(2_000_000.into())));
    for most_round_trips in [5, 1] {
        let (near, far) = tunnel.open(&Account::unlimited()).await;
        assert!(transfer(near, far, 3 << 20).await < round_trip * most_round_trips);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_on_a_near_link_never_waits_for_other_traffic() {
    let mut tunnel = Tunnel::over(link(Duration::from_millis(10), &Arc::new(1_000_000.into())));
    let (near, far) = tunnel.open(&Account::unlimited()).await;
    assert!(transfer(near, far, 8 << 20).await < Duration::from_millis(500));
}

/// The time that `size` bytes take.
async fn transfer(
    mut from: impl AsyncWrite + Unpin,
    to: impl AsyncRead + Unpin,
    size: u64,
) -> Duration {
    let (began, mut bytes, mut to, mut nowhere) =
        (Instant::now(), repeat(7).take(size), to.take(size), sink());
    tokio::try_join!(copy(&mut bytes, &mut from), copy(&mut to, &mut nowhere)).unwrap();
    began.elapsed()
}
