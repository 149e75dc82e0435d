//! Resident memory for open watches and for a huge reply. Each figure is from a fresh process.

use std::time::Duration;

use futures_util::future::join_all;

use crate::contender::{Contender, NAMES, Setup};
use crate::origin::{HUGE, QUIET_WATCH};
use crate::rig::Rig;

const CONNECTIONS: usize = 10;
const WAVES: usize = 100;
const WATCHES_PER_WAVE: usize = 100;
/// The pause before memory is measured, which lets the allocator return what it has freed.
const SETTLE: Duration = Duration::from_secs(3);

pub async fn run(rig: &Rig) {
    println!(
        "| Proxy | KiB for each of 10,000 watches | Most growth during a 1 GiB reply to a slow reader, KiB |"
    );
    println!("|---|---|---|");
    for name in NAMES {
        let per_watch = per_watch(&Contender::start(name, rig, Setup::USUAL).await).await;
        let growth = huge_reply(&Contender::start(name, rig, Setup::USUAL).await).await;
        println!("| {name} | {per_watch:.1} | {growth:.0} |");
    }
}

async fn per_watch(contender: &Contender) -> f64 {
    let before = contender.process().resident_kib();
    let clients: Vec<_> = (0..CONNECTIONS).map(|_| contender.client.apart()).collect();
    let mut open = Vec::new();
    for client in clients.iter().cycle().take(WAVES) {
        let watch = async |_| {
            let mut watch = client.get(QUIET_WATCH).open().await.ok();
            watch.event().await.unwrap();
            watch
        };
        open.extend(join_all((0..WATCHES_PER_WAVE).map(watch)).await);
    }
    tokio::time::sleep(SETTLE).await;
    (contender.process().resident_kib() - before) / open.len() as f64
}

/// Returns the proxy's largest growth in KiB while it relays a 1 GiB reply. The reader takes at
/// most 100 MiB a second, a fraction of what the origin can send.
async fn huge_reply(contender: &Contender) -> f64 {
    let before = contender.process().resident_kib();
    let mut reply = contender.client.get(HUGE).open().await.ok();
    let mut read = 0;
    let mut most = before;
    while let Some(chunk) = reply.chunk().await.unwrap() {
        if (read + chunk.len()) >> 20 > read >> 20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            most = most.max(contender.process().resident_kib());
        }
        read += chunk.len();
    }
    assert_eq!(read, 1 << 30);
    most - before
}
