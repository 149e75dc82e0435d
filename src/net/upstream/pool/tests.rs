//! These use real sockets, and a clock that moves only when a test moves it.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::join_all;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method};
use lab::{Authority, Client, Feed, Relay, Scripted};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::yield_now;
use tokio::time::advance;

use super::*;
use crate::net::upstream::UpstreamBody;
use crate::testing::fixtures;

struct Rig {
    pool: Arc<Pool>,
    link: Relay,
    _feeds: UnboundedReceiver<Feed>,
    _clock: std::sync::mpsc::Sender<()>,
}

impl Rig {
    async fn new(max_connections: u32) -> Self {
        // A paused clock jumps ahead whenever tasks only wait for sockets, unless a blocking task
        // is running. This one gives up in the end, which turns a hang into a timeout.
        let (clock, held) = std::sync::mpsc::channel();
        tokio::task::spawn_blocking(move || held.recv_timeout(Duration::from_secs(90)));
        let (server, feeds) = Scripted::streaming().await;
        let link = Relay::to(server.address).await;
        let kubeconfig = server.client().via(link.address).with_token("unused").kubeconfig();
        let config =
            fixtures::config(&json!({"limits": {"maxConnectionsPerCluster": max_connections}}));
        let cluster = fixtures::cluster(&config, fixtures::spec(&[kubeconfig.to_string()]));
        Self { pool: cluster.generations()[0].pool.clone(), link, _feeds: feeds, _clock: clock }
    }

    async fn send(&self, lane: Lane) -> Result<UpstreamBody, SendError> {
        let token = format!("Bearer {}", Scripted::TOKEN).try_into().unwrap();
        let headers = HeaderMap::from_iter([(AUTHORIZATION, token)]);
        let head = Head::new(&Method::GET, "/", &headers);
        Ok(self.pool.send(lane, &head, &self.pool.account).await?.await?.into_body())
    }

    async fn until(&self, condition: impl Fn(&Self) -> bool) {
        let began = std::time::Instant::now();
        while !condition(self) {
            assert!(began.elapsed() < Duration::from_secs(90), "gave up waiting");
            yield_now().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requests_share_a_dial_up_to_the_streams_that_it_will_give() {
    let rig = Rig::new(100).await;
    let watches = join_all((0..250).map(|_| rig.send(Lane::Watch))).await;
    assert!(watches.iter().all(Result::is_ok));
    assert_eq!(rig.link.accepted(), 3);
    rig.send(Lane::Watch).await.unwrap();
    rig.send(Lane::Short).await.unwrap();
    assert_eq!(rig.link.accepted(), 4);
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_requests_fail_fast_and_one_dial_at_a_time_finds_its_end() {
    let rig = Rig::new(100).await;
    rig.link.cut();
    assert!(matches!(rig.send(Lane::Short).await, Err(SendError::Dial(_))));
    rig.link.freeze();
    assert!(matches!(rig.send(Lane::Short).now_or_never(), Some(Err(SendError::Dial(_)))));

    advance(REDIAL_PAUSE).await;
    let mut crowd = pin!(join_all((0..300).map(|_| rig.send(Lane::Short))));
    assert!(crowd.as_mut().now_or_never().is_none());
    rig.until(|rig| rig.link.accepted() == 2).await;
    advance(REDIAL_WAIT).await;
    assert!(crowd.await.iter().all(Result::is_err));

    rig.link.mend();
    rig.until(|rig| rig.pool.outage.lock().is_none()).await;
    rig.send(Lane::Short).await.unwrap();
    assert_eq!(rig.link.accepted(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_retired_pool_closes_each_connection_after_its_last_stream() {
    let rig = Rig::new(100).await;
    let watch = rig.send(Lane::Watch).await.unwrap();
    rig.send(Lane::Short).await.unwrap();
    rig.pool.retire();
    rig.until(|rig| rig.pool.open_connections.get() == 1).await;
    drop(watch);
    rig.until(|rig| rig.pool.account.cluster_sockets() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn at_the_limit_a_request_waits_a_second_and_an_idle_connection_makes_way() {
    let rig = Rig::new(1).await;
    let watch = rig.send(Lane::Watch).await.unwrap();
    let mut refused = pin!(rig.send(Lane::Short));
    for _ in 0..LIMIT_WAIT.div_duration_f64(LIMIT_RETRY).round() as u32 {
        assert!(refused.as_mut().now_or_never().is_none());
        advance(LIMIT_RETRY).await;
    }
    assert!(matches!(refused.await, Err(SendError::OverBudget(OverBudget::ClusterConnections))));
    rig.send(Lane::Probe).await.unwrap();

    drop(watch);
    let mut served = pin!(rig.send(Lane::Short));
    assert!(served.as_mut().now_or_never().is_none());
    rig.until(|rig| rig.pool.account.cluster_sockets() == 0).await;
    advance(LIMIT_RETRY).await;
    served.await.unwrap();
}

#[tokio::test]
async fn a_far_request_goes_before_the_servers_settings_until_a_connection_ends_without_them() {
    let (listener, ca) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Authority::new());
    let client = Client::new(listener.local_addr().unwrap(), &ca.pem).with_token("unused");
    let spec = fixtures::spec(&[client.kubeconfig().to_string()]);
    let pool = fixtures::cluster(&fixtures::config(&json!({})), spec).generations()[0].pool.clone();
    pool.link.note_round_trip(Duration::from_millis(50));

    // The server says nothing, and closes once it has read `wanted`.
    let outcome_when_closed_after = async |wanted: &[u8]| {
        let serve = async {
            let socket = listener.accept().await.unwrap().0;
            let mut stream = ca.server().acceptor(&["h2"]).accept(socket).await.unwrap();
            let mut read = Vec::new();
            while memchr::memmem::find(&read, wanted).is_none() {
                assert!(stream.read_buf(&mut read).await.unwrap() > 0);
            }
        };
        let headers = HeaderMap::new();
        let head = Head::new(&Method::DELETE, "/the-request", &headers);
        let send = async { pool.send(Lane::Short, &head, &pool.account).await?.await.map(drop) };
        tokio::join!(send, serve).0.unwrap_err()
    };
    assert!(outcome_when_closed_after(b"/the-request").await.may_have_been_applied());
    lab::until("the connection to end", async || pool.open_connections.get() == 0).await;
    assert!(matches!(outcome_when_closed_after(b"PRI").await, SendError::Dial(_)));
}

#[test]
fn a_connection_whose_task_has_died_takes_no_more_requests() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (first, second) = (runtime(), runtime());
    let rig = first.block_on(Rig::new(100));
    // The first runtime runs the server, and the second the connection's task.
    std::thread::scope(|scope| {
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        scope.spawn(|| first.block_on(stopped));
        let mut watch = second.block_on(rig.send(Lane::Watch)).unwrap();
        drop(second);
        assert!(matches!(watch.chunk().now_or_never(), Some(Some(Err(_)))));
        assert!(rig.pool.shards.get_or_default().lock().permit(Lane::Watch).is_none());
        drop(stop);
    });
}
