//! The pool opens connections as streams need them, and no more.

use futures_util::future::join_all;
use lab::fixtures::config_map;
use lab::{Scripted, Stream};
use serde_json::json;

use crate::support::{ONLY, config_maps, fleet, proxy, proxy_for};

const CONNECTIONS: &str = "fleetgate_upstream_connections";

#[tokio::test]
async fn a_thousand_watches_take_a_dozen_connections_and_a_get_still_answers() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("watched").await;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let client = proxy.operator(ONLY);
    let path = format!("{}?watch=true", config_maps(&ns));

    let watches = join_all((0..1000).map(|_| client.get(&path).open())).await;
    let mut watches: Vec<_> = watches.into_iter().map(Stream::ok).collect();
    client.get("/api/v1/namespaces/default").await.ok();
    assert_eq!(proxy.metric("fleetgate_open_streams").await, 1000.0);
    // Expect about ten connections for the watches, one for short calls and one for the probe.
    let connections = proxy.metric(CONNECTIONS).await;
    assert!((11.0..=14.0).contains(&connections), "{connections} connections");

    cluster.apply(&config_map(&ns, "news")).await;
    for watch in &mut watches {
        assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "news");
    }
    drop(watches);
    proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
}

#[tokio::test]
async fn the_servers_own_stream_limit_is_followed() {
    let (server, _feeds) = Scripted::streaming().await;
    server.allow_streams(3);
    let (_proxy, client) = proxy_for(&server, json!({})).await;

    let _watches = join_all((0..30).map(|_| client.get("/api/v1/pods?watch=1").open())).await;
    let mut connections: Vec<_> =
        server.requests().iter().map(|request| request.connection).collect();
    assert_eq!(connections.len(), 30);
    connections.sort_unstable();
    connections.dedup();
    assert_eq!(connections.len(), 10);
}

#[tokio::test]
async fn connections_are_reused_and_close_when_idle_over_either_protocol() {
    for http1 in [false, true] {
        let server = Scripted::plain().await;
        if http1 {
            server.speak_only_http1();
        }
        let settings =
            |idle| json!({"upstream": {"idleTimeout": idle}, "health": {"interval": "1h"}});
        // Start the proxy with the long timeout first. If `idleTimeout` were ignored, its
        // connections would close before the other proxy's.
        let (patient, client) = proxy_for(&server, settings("1h")).await;
        client.get("/api").await.ok();
        patient.healthy(ONLY).await;
        server.forget();
        let (proxy, client) = proxy_for(&server, settings("2s")).await;
        for _ in 0..20 {
            client.get("/api/v1/pods").await.ok();
        }
        let connections: std::collections::HashSet<_> =
            server.requests().iter().map(|r| r.connection).collect();
        assert!(connections.len() <= 3, "{connections:?}");
        proxy.metric_when(CONNECTIONS, |open| open == 0.0).await;
        assert!(patient.metric(CONNECTIONS).await >= 2.0);
        client.get("/api").await.ok();
    }
}

#[tokio::test]
async fn an_old_connection_takes_no_new_requests_and_keeps_its_watch() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (_proxy, client) =
        proxy_for(&server, json!({"upstream": {"maxConnectionAge": "300ms"}})).await;
    let mut first = client.get("/api/v1/pods?watch=1").open().await;
    let feed = feeds.recv().await.unwrap();

    lab::until("a new connection", async || {
        client.get("/api/v1/pods?watch=1").open().await;
        let requests = server.requests();
        requests.last().unwrap().connection != requests[0].connection
    })
    .await;
    feed.send("{}\n").await;
    assert_eq!(first.event().await, Some(json!({})));
}

#[tokio::test]
async fn an_outsize_request_goes_on_a_connection_of_its_own() {
    let server = Scripted::plain().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let long = format!("/api/v1/pods?labelSelector={}", "x".repeat(11_000));
    // Once Huffman-coded, this path is under nginx's 8 KiB limit, so it can share a connection.
    let fitting = format!("/api/v1/pods?labelSelector={}", "a".repeat(9000));
    for path in ["/api/v1/pods", &long, &long, &fitting] {
        client.get(path).await.ok();
    }
    let [first, a, b, last] = server.requests().try_into().unwrap();
    assert_eq!((first.connection, &a.target), (last.connection, &long));
    assert_eq!(last.target, fitting);
    assert!(a.connection != first.connection && b.connection != a.connection);
}
