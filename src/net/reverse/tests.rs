//! Both ends of a tunnel, joined in memory, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::websocket::LONGEST_SILENCE;
use super::*;
use crate::config::Limits;
use crate::model::ClusterId;
use crate::net::budget::{Account, Budget, Capacity};

/// Hands the far end of each connection to the test.
struct Pipes {
    far_ends: mpsc::UnboundedSender<DuplexStream>,
    draining: CancellationToken,
}

pub(super) struct Tunnel {
    link: Arc<Link>,
    far_ends: mpsc::UnboundedReceiver<DuplexStream>,
    draining: CancellationToken,
}

impl Outlet for Pipes {
    async fn open(&self, _: &HeaderMap) -> Result<Opened, OpenError> {
        let (near, far) = duplex(64 << 10);
        self.far_ends.send(far).map_err(|_| OpenError::Failed("closed\n\x1b[2J".into()))?;
        let draining = self.draining.clone();
        Ok(Opened { io: Box::new(near), account: Account::unlimited(), draining })
    }
}

fn id() -> ClusterId {
    ClusterId::parse("capi/a/edge").unwrap()
}

impl Tunnel {
    fn start() -> Self {
        Self::over(duplex(64 << 10).into())
    }

    pub fn over([near, far]: [DuplexStream; 2]) -> Self {
        let (sender, far_ends) = mpsc::unbounded_channel();
        let draining = CancellationToken::new();
        let pipes = Pipes { far_ends: sender, draining: draining.clone() };
        tokio::spawn(async move {
            let exit = Exit::start(WebSocket::client(Box::new(far)), 100).await.unwrap();
            exit.serve(pipes, &TaskTracker::new()).await
        });
        let (link, connection) = Link::new(WebSocket::server(Box::new(near)), Account::unlimited());
        tokio::spawn(connection);
        Self { link, far_ends, draining }
    }

    pub async fn open(&mut self, account: &Arc<Account>) -> (TunnelStream, DuplexStream) {
        let stream = self.link.clone().open(&id(), 0, account).await.unwrap();
        (stream, self.far_ends.recv().await.unwrap())
    }
}

/// Writes until nothing more is taken, and returns how much was.
async fn fill(io: &mut (impl AsyncWriteExt + Unpin)) -> usize {
    let mut total = 0;
    while let Ok(Ok(written)) = timeout(Duration::from_secs(1), io.write(&[7; 16 << 10])).await {
        total += written;
    }
    total
}

#[tokio::test(start_paused = true)]
async fn stalled_streams_hold_a_window_each_and_do_not_hold_up_another() {
    let mut tunnel = Tunnel::start();
    let account = Account::unlimited();
    let mut stalled = Vec::new();
    for _ in 0..3 {
        let (mut near, mut far) = tunnel.open(&account).await;
        let held = [fill(&mut far).await, fill(&mut near).await];
        for (held, window) in held.into_iter().zip([4 << 20, exit::WIDE_REQUEST_WINDOW]) {
            assert!((0..256 << 10).contains(&(held - window as usize)), "{held}");
        }
        stalled.push((near, far));
    }

    let (mut near, mut far) = tunnel.open(&account).await;
    let sent = Vec::from_iter((0..10 << 20).map(|n: u32| (n % 251) as u8));
    let mut received = Vec::new();
    let write = async { far.write_all(&sent).await.and(far.shutdown().await) };
    tokio::try_join!(write, near.read_to_end(&mut received)).unwrap();
    assert!(received == sent);
    // The other direction stays open.
    near.write_all(b"x").await.unwrap();
    assert_eq!(far.read_u8().await.unwrap(), b'x');
}

#[tokio::test(start_paused = true)]
async fn unread_bytes_are_charged_and_a_stream_over_its_share_breaks_alone() {
    let budget = Budget::new(Capacity { memory: 64 << 20, descriptors: 1024 }, &Limits::default());
    let account = budget.cluster_itself(&id());
    let mut tunnel = Tunnel::start();
    let mut streams = Vec::new();
    for _ in 0..6 {
        streams.push(tunnel.open(&account).await);
    }
    for (_, far) in &mut streams {
        fill(far).await;
        assert!(budget.shared.used() <= budget.shared.limit);
    }
    assert!(budget.shared.used() > 0 && budget.shared.dropped() > 0);
    let mut causes = Vec::new();
    for (near, _) in &mut streams {
        causes.extend(near.read_u8().await.err());
    }
    assert!(causes[0].to_string().contains("limits.memoryBudget"));
    drop(streams);
    assert_eq!(budget.shared.used(), 0);

    let (mut near, mut far) = tunnel.open(&account).await;
    far.write_all(b"x").await.unwrap();
    assert_eq!(near.read_u8().await.unwrap(), b'x');
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_stays_up_and_hears_when_its_exit_drains() {
    let mut tunnel = Tunnel::start();
    let (mut near, mut far) = tunnel.open(&Account::unlimited()).await;
    sleep(LONGEST_SILENCE * 10).await;
    assert!(!near.draining.is_cancelled());

    tunnel.draining.cancel();
    timeout(Duration::from_secs(1), near.draining.cancelled()).await.unwrap();
    far.write_all(b"x").await.unwrap();
    assert_eq!(near.read_u8().await.unwrap(), b'x');
}

#[tokio::test(start_paused = true)]
async fn a_silent_socket_ends_whether_or_not_it_takes_what_is_written() {
    for room in [1, 1 << 20] {
        let (near, _far) = duplex(room);
        let began = Instant::now();
        assert!(WebSocket::server(Box::new(near)).read_u8().await.is_err());
        assert_eq!(began.elapsed(), LONGEST_SILENCE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_whose_exit_never_starts_opens_nothing() {
    for room in [64, 1 << 20] {
        let (near, _far) = duplex(room);
        let began = Instant::now();
        let (link, connection) = Link::new(WebSocket::server(Box::new(near)), Account::unlimited());
        let (cluster, account) = (id(), Account::unlimited());
        let (cause, opened) = tokio::join!(connection, link.open(&cluster, 0, &account));
        assert!(cause.starts_with("it did not start HTTP/2"), "{cause}");
        assert_eq!(opened.err(), Some(OpenError::Absent));
        assert_eq!(began.elapsed(), link::START_TIMEOUT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_pings_and_never_reads_is_dropped() {
    let (near, mut far) = duplex(1 << 10);
    let mut socket = WebSocket::server(Box::new(near));
    let masked_ping = [0x89, 0x80, 0, 0, 0, 0];
    let flood = async { while far.write_all(&masked_ping).await.is_ok() {} };
    tokio::select! {
        outcome = socket.read_u8() => {
            assert_eq!(outcome.unwrap_err().to_string(), "the other end does not read");
        }
        () = flood => panic!("the pipe closed"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_passes_over_a_draining_tunnel_and_quotes_a_failure_as_text() {
    let route = TunnelRoutes::new(false).to(&id());
    let account = Account::unlimited();
    let cause = async || route.open(&account).await.err().unwrap().to_string();
    assert!(cause().await.starts_with("no agent has been connected since 2"));

    let (mut old, new) = (Tunnel::start(), Tunnel::start());
    let _listed = [&old, &new].map(|tunnel| route.add_tunnel(tunnel.link.clone()));
    new.link.drain();
    route.open(&account).await.unwrap();
    assert!(old.far_ends.try_recv().is_ok());

    old.far_ends.close();
    assert_eq!(cause().await, r"it says: closed\n\u{1b}[2J");
    assert_eq!(route.status().absent_since, None);
}

#[tokio::test(start_paused = true)]
async fn a_route_tries_another_tunnel_when_asked_and_is_absent_once_the_last_has_gone() {
    let route = TunnelRoutes::new(false).to(&id());
    let (mut old, mut new) = (Tunnel::start(), Tunnel::start());
    let listed = [&old, &new].map(|tunnel| route.add_tunnel(tunnel.link.clone()));
    for expected in [&mut new, &mut old] {
        route.open(&Account::unlimited()).await.unwrap();
        assert!(expected.far_ends.try_recv().is_ok());
        route.prefer_another();
    }
    drop(listed);
    assert!(route.status().absent_since.is_some());
}

#[tokio::test(start_paused = true)]
async fn many_stalled_uploads_share_the_exits_memory_and_all_go_on() {
    let (mut tunnel, mut uploads) = (Tunnel::start(), Vec::new());
    for _ in 0..40 {
        let (mut near, far) = tunnel.open(&Account::unlimited()).await;
        uploads.push((fill(&mut near).await, near, far));
    }
    assert!(uploads[39].0 < 2 << 20 && uploads.iter().map(|it| it.0).sum::<usize>() < 160 << 20);
    for (held, mut near, mut far) in uploads {
        let mut all = vec![0; held + 1];
        tokio::try_join!(near.write_all(b"!"), far.read_exact(&mut all)).unwrap();
        assert_eq!(all[held], b'!');
    }
}
