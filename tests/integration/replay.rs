//! A request is sent again exactly when that cannot apply it twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use h2::Reason;
use http_body_util::BodyExt;
use lab::fixtures::config_map;
use lab::{Cluster, Relay, Scripted, eventually, reply};
use serde_json::json;

use crate::support::{ONLY, WATCH, assert_contains, config_maps, proxy, proxy_for};

/// Starts a server that reads each body, resets the first `failures` streams with `reason`, and
/// echoes the body of every later request.
async fn failing(failures: usize, reason: Reason) -> Scripted {
    let seen = Arc::new(AtomicUsize::new(0));
    Scripted::start(move |request| {
        let fails = seen.fetch_add(1, Relaxed) < failures;
        async move {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            if fails { Err(reason.into()) } else { Ok(reply(200, body)) }
        }
    })
    .await
}

#[tokio::test]
async fn five_thousand_writes_through_random_goaways_all_succeed_once() {
    let cluster = Cluster::start_with(&["--goaway-chance=0.02"]).await;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let client = proxy.operator(ONLY);
    let path = config_maps("default");
    let mut watch = client.get("/api/v1/namespaces/default/secrets?watch=true").open().await.ok();

    // With a generated name, a write that was applied twice would leave two objects.
    let write = json!({"metadata": {"generateName": "write-"}});
    let writer = async |_| {
        for _ in 0..200 {
            assert_eq!(client.post(&path, &write).await.ok().code, 201);
        }
    };
    join_all((0..25).map(writer)).await;

    assert_eq!(client.get(&path).await.json()["items"].as_array().unwrap().len(), 5000);
    assert!(proxy.metric("fleetgate_replays_total{cause=\"unprocessed\"}").await > 0.0);
    cluster.create(&client, &lab::fixtures::secret("default", "seen", &[])).await;
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "seen");
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_with_its_whole_body_but_not_for_ever() {
    let body = json!("x".repeat(500_000));
    let (_proxy, client) = proxy_for(&failing(3, Reason::REFUSED_STREAM).await, json!({})).await;
    assert!(client.post("/api/v1/pods", &body).await.ok().json() == body);

    let (_proxy, client) =
        proxy_for(&failing(usize::MAX, Reason::REFUSED_STREAM).await, json!({})).await;
    assert_contains(
        client.get("/api").await.refused(503, "Unreachable"),
        "did not take the request",
    );
}

#[tokio::test]
async fn a_request_that_may_have_been_applied_is_sent_again_only_if_it_is_a_read() {
    for (method, sent, code) in
        [("GET", 2, 200), ("HEAD", 2, 200), ("POST", 1, 502), ("PUT", 1, 502), ("DELETE", 1, 502)]
    {
        let server = failing(1, Reason::INTERNAL_ERROR).await;
        let (_proxy, client) = proxy_for(&server, json!({})).await;
        let answer = client.call(method, "/api/v1/namespaces/a/pods/p").await;
        assert_eq!((answer.code, server.requests().len()), (code, sent), "{method}");
    }
}

#[tokio::test]
async fn a_silent_connection_is_found_dead_and_the_cluster_recovers_by_itself() {
    let (server, _feeds) = Scripted::streaming().await;
    let link = Relay::to(server.address).await;
    let kubeconfig = server.client().via(link.address).with_token(Scripted::TOKEN).kubeconfig();
    let settings =
        json!({"upstream": {"pingInterval": "500ms", "pingTimeout": "2s", "connectTimeout": "2s"}});
    let proxy = proxy().file("only", &kubeconfig).with(&settings).start().await;
    let client = proxy.operator(ONLY);
    let mut watch = client.get(WATCH).open().await;
    client.get("/api").open().await.ok();

    link.freeze();
    assert_contains(
        client.post("/api/v1/pods", &config_map("a", "b")).await.refused(502, "OutcomeUnknown"),
        "before the cluster answered",
    );
    assert_eq!(watch.event().await, None);
    client.get("/api").await.refused(503, "Unreachable");

    // While the cluster is down, requests fail without a dial each, so 500 cause almost no dials.
    let dials = link.accepted();
    for answer in join_all((0..500).map(|_| client.get("/api").into_future())).await {
        answer.refused(503, "Unreachable");
    }
    assert!(link.accepted() - dials < 10, "{} dials", link.accepted() - dials);

    link.mend();
    eventually("recovery", async || {
        let code = client.get("/api").open().await.reply.status();
        code.is_success().then_some(()).ok_or(code)
    })
    .await;
}

#[tokio::test]
async fn only_the_wait_for_headers_has_a_deadline() {
    let (feeds, mut opened) = tokio::sync::mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let (feed, body) = lab::streamed();
        let _ = feeds.send(feed);
        async move {
            if request.uri().path() == "/hang" {
                std::future::pending::<()>().await;
            }
            Ok(reply(200, "").map(|_| body))
        }
    })
    .await;
    let short =
        json!({"upstream": {"responseTimeout": "2s"}, "timeouts": {"idle": "1s", "stall": "1s"}});
    let (_proxy, client) = proxy_for(&server, short).await;
    let mut watch = client.get(WATCH).open().await;
    let feed = opened.recv().await.unwrap();

    assert_contains(
        client.apart().get("/hang").await.refused(503, "Unreachable"),
        "responseTimeout",
    );
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
}

#[tokio::test]
async fn an_ordinary_write_is_sent_again_however_little_budget_others_have_left() {
    let server = failing(1, Reason::REFUSED_STREAM).await;
    let (_proxy, client) = proxy_for(&server, json!({"limits": {"replayBudget": 1}})).await;
    client.post("/api/v1/pods", &json!("x".repeat(50_000))).await.ok();
}

#[tokio::test]
async fn a_late_answer_to_a_ping_does_not_kill_a_connection_that_is_alive() {
    let (server, mut feeds) = Scripted::streaming().await;
    let link = Relay::to(server.address).await;
    let kubeconfig = server.client().via(link.address).with_token(Scripted::TOKEN).kubeconfig();
    let settings = json!({"upstream": {"pingInterval": "200ms", "pingTimeout": "2s"}});
    let proxy = proxy().file("only", &kubeconfig).with(&settings).start().await;
    let mut watch = proxy.operator(ONLY).get(WATCH).open().await;
    let feed = feeds.recv().await.unwrap();

    // The sleeps set up the timing under test. The PING is held up past its timeout while events
    // still arrive, and then the watch is silent for long enough to need another PING.
    link.hold_requests();
    tokio::time::sleep(Duration::from_millis(700)).await;
    let mut pace = tokio::time::interval(Duration::from_millis(20));
    for _ in 0..120 {
        pace.tick().await;
        feed.send("{}\n").await;
        watch.event().await.unwrap();
    }
    link.mend();
    tokio::time::sleep(Duration::from_secs(3)).await;
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
}
