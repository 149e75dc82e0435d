//! The costs of connections to clusters, and of tunnels.

use std::sync::Arc;

use futures_util::FutureExt;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method};
use lab::{Authority, Client, Scripted, reply};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::TcpListener;
use tokio_util::task::TaskTracker;

use super::{Scale, assert_covers};
use crate::model::ClusterId;
use crate::net::budget::{Account, costs};
use crate::net::request::Head;
use crate::net::reverse::{self, Exit, Link, OpenError, Opened, Outlet, TunnelRoute, TunnelRoutes};
use crate::net::upstream::Lane;
use crate::testing::fixtures;

const CONNECTIONS: usize = 20;

/// What each of several connections holds while a reply of this size waits on it.
fn per_cluster_connection(lane: Lane, reply_size: usize) -> usize {
    let (scale, config) = (Scale::new(), fixtures::config(&json!({})));
    let (server, _) = scale.weigh(
        scale.far(Scripted::start(move |_| async move { Ok(reply(200, "x".repeat(reply_size))) })),
    );
    let kubeconfig = [server.kubeconfig().to_string()];
    let clusters =
        [(); CONNECTIONS].map(|()| fixtures::cluster(&config, fixtures::spec(&kubeconfig)));
    let headers = HeaderMap::from_iter([(
        AUTHORIZATION,
        format!("Bearer {}", Scripted::TOKEN).try_into().unwrap(),
    )]);
    let head = Head::new(&Method::GET, "/", &headers);
    let (_bodies, allocated) = scale.weigh(async {
        let mut bodies = Vec::new();
        for cluster in &clusters {
            let pool = cluster.generations()[0].pool.clone();
            let sent = pool.send(lane, &head, pool.account()).await.unwrap();
            let mut body = sent.await.unwrap().into_body();
            body.read_up_to(reply_size / 2).await.unwrap();
            bodies.push(body);
        }
        bodies
    });
    allocated / CONNECTIONS
}

#[test]
fn an_idle_connection_to_a_cluster() {
    assert_covers(costs::CLUSTER_CONNECTION, per_cluster_connection(Lane::Short, 2));
}

#[test]
fn a_busy_http1_connection_to_a_cluster() {
    assert_covers(costs::BUSY_HTTP1_CONNECTION, per_cluster_connection(Lane::Dedicated, 2 << 20));
}

/// An exit whose connections send back what they get.
struct Echo;

/// An exit whose connections go on through another tunnel, as a hop's do.
struct Onward(Arc<TunnelRoute>);

impl Outlet for Echo {
    async fn open(&self, _: &HeaderMap) -> Result<Opened, OpenError> {
        let (near, far) = duplex(64 << 10);
        let (mut input, mut output) = tokio::io::split(far);
        tokio::spawn(async move { tokio::io::copy(&mut input, &mut output).await });
        Ok(Opened {
            io: Box::new(near),
            account: Account::unlimited(),
            draining: Default::default(),
        })
    }
}

impl Outlet for Onward {
    async fn open(&self, request: &HeaderMap) -> Result<Opened, OpenError> {
        let io = Box::new(self.0.open_here(request, &Account::unlimited()).await?);
        Ok(Opened { io, account: Account::unlimited(), draining: Default::default() })
    }
}

/// A WebSocket over TLS. The first end is this thread's, and the second the other's.
async fn websocket(scale: &Scale, ca: &Authority) -> [reverse::WebSocket; 2] {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(socket.local_addr().unwrap(), &ca.pem).over_http1();
    let near = async {
        let tls = ca.server().acceptor(&[]).accept(socket.accept().await.unwrap().0).await.unwrap();
        reverse::accept(Box::new(tls), || true, |_| Ok(((), HeaderMap::new()))).await.unwrap().0
    };
    let far = scale.far(async move {
        let tls = Box::new(client.connect().await.unwrap());
        reverse::request(tls, "proxy", "", HeaderMap::new()).await.unwrap().into_body()
    });
    <[_; 2]>::from(tokio::join!(near, far))
}

/// Runs `socket` as a link of the cluster's route.
fn add_tunnel(socket: reverse::WebSocket) -> Arc<TunnelRoute> {
    let route = TunnelRoutes::new(false).to(&ClusterId::parse("capi/a/edge").unwrap());
    let (link, connection) = Link::new(socket, Account::unlimited());
    let tunnel = route.add_tunnel(link);
    tokio::spawn(async move { (connection.await, tunnel) });
    route
}

async fn serve(socket: reverse::WebSocket, outlet: impl Outlet) {
    let _ = Exit::start(socket, 1000).await.unwrap().serve(outlet, &TaskTracker::new()).await;
}

async fn agents_tunnel(scale: &Scale, ca: &Authority) -> Arc<TunnelRoute> {
    let [near, far] = websocket(scale, ca).await;
    scale.far.spawn(serve(far, Echo));
    add_tunnel(near)
}

/// A connection through `route` that has carried a TLS handshake's worth of bytes each way.
async fn used_connection(route: &Arc<TunnelRoute>) -> reverse::TunnelStream {
    let mut stream = route.open(&Account::unlimited()).await.unwrap();
    stream.write_all(&[0; 3000]).await.unwrap();
    stream.read_exact(&mut [0; 3000]).await.unwrap();
    stream
}

#[test]
fn an_idle_tunnel_that_has_carried_a_list() {
    let (scale, ca) = (Scale::new(), Authority::new());
    let (_open, allocated) = scale.weigh(async {
        let mut open = Vec::new();
        for _ in 0..CONNECTIONS {
            let mut stream =
                agents_tunnel(&scale, &ca).await.open(&Account::unlimited()).await.unwrap();
            let mut list = vec![0; 200 << 10];
            stream.write_all(&list).await.and(stream.read_exact(&mut list).await).unwrap();
            assert!(stream.read_u8().now_or_never().is_none());
            open.push(stream);
        }
        for _ in 0..2 {
            tokio::time::pause();
            tokio::time::advance(reverse::PING_INTERVAL).await;
            tokio::time::resume();
        }
        open
    });
    assert_covers(costs::TUNNEL, allocated / CONNECTIONS);
}

#[test]
fn a_connection_of_another_replica() {
    let (scale, ca) = (Scale::new(), Authority::new());
    let (hop, _) = scale.weigh(async {
        let [near, far] = websocket(&scale, &ca).await;
        tokio::spawn(serve(near, Onward(agents_tunnel(&scale, &ca).await)));
        scale.far(async { add_tunnel(far) }).await
    });
    let (_open, allocated) = scale.weigh(scale.far(async move {
        let mut open = Vec::new();
        for _ in 0..CONNECTIONS {
            open.push(used_connection(&hop).await);
        }
        open
    }));
    assert_covers(costs::HOP_CONNECTION, allocated / CONNECTIONS);
}
