//! The proxy is never worse than a direct connection. It reports no failure in a way that makes a
//! client repeat a write or miss an object.

use h2::Reason;
use http_body_util::BodyExt;
use lab::fixtures::{config_map, merged};
use lab::{Answer, Relay, Scripted, reply, streamed, until};
use serde_json::json;

use crate::support::*;
use crate::upgrades::{EXEC, upgrade};

const PODS: &str = "/api/v1/namespaces/a/pods";

#[track_caller]
fn assert_outcome_unknown(answer: &Answer, cause: &str) {
    assert_contains(answer.refused(502, "OutcomeUnknown"), cause);
    assert_eq!(answer.header("retry-after"), None);
}

async fn silent() -> Scripted {
    Scripted::start(|_| std::future::pending()).await
}

async fn arrival(server: &Scripted, count: usize) {
    until("the request to arrive", async || server.requests().len() == count).await;
}

#[tokio::test]
async fn a_write_whose_stream_is_reset_has_an_unknown_outcome() {
    for http1 in [false, true] {
        let server = Scripted::start(async |request| {
            request.into_body().collect().await.unwrap();
            Err(Reason::INTERNAL_ERROR.into())
        })
        .await;
        if http1 {
            server.speak_only_http1();
        }
        let (_proxy, client) = proxy_for(&server, json!({})).await;
        for method in ["POST", "PUT", "PATCH", "DELETE"] {
            let answer = client.call(method, PODS).body("{}").await;
            assert_outcome_unknown(&answer, "before the cluster answered");
        }
        // A GET that starts a command is a write too.
        assert_outcome_unknown(&upgrade(&client, "GET", EXEC, "websocket").await, "before");
        assert_eq!(server.requests().len(), 5);
    }
}

#[tokio::test]
async fn a_write_whose_connection_closes_has_an_unknown_outcome_and_one_never_sent_has_not() {
    let server = silent().await;
    let link = Relay::to(server.address).await;
    let kubeconfig = server.client().via(link.address).with_token(Scripted::TOKEN).kubeconfig();
    let proxy = proxy().file("only", &kubeconfig).start().await;
    let client = proxy.operator(ONLY);

    let write = tokio::spawn(client.post(PODS, &json!({})).into_future());
    arrival(&server, 1).await;
    link.cut();
    assert_outcome_unknown(&write.await.unwrap(), "before the cluster answered");
    client.post(PODS, &json!({})).await.refused(503, "Unreachable");
}

#[tokio::test]
async fn a_write_that_the_proxy_itself_ends_has_an_unknown_outcome() {
    let server = silent().await;
    let (_proxy, client) = proxy_for(&server, json!({"upstream": {"responseTimeout": "2s"}})).await;
    assert_outcome_unknown(&client.post(PODS, &json!({})).await, "responseTimeout");

    let settings = json!({"authorization": {"recheckInterval": "200ms"}});
    for (file, cause) in [("only", "does not exist"), ("tokens.csv", "token file")] {
        server.forget();
        let (proxy, client) = proxy_for(&server, settings.clone()).await;
        let write = tokio::spawn(client.post(PODS, &json!({})).into_future());
        arrival(&server, 1).await;
        match file {
            "only" => std::fs::remove_file(proxy.folder().join(file)).unwrap(),
            _ => drop(proxy.folder().write(file, "")),
        }
        assert_outcome_unknown(&write.await.unwrap(), cause);
    }
}

#[tokio::test]
async fn a_reply_that_breaks_just_after_its_headers_still_gives_its_status() {
    let server = Scripted::start(async |_| {
        // The headers promise a body, and the stream ends without one.
        let (feed, body) = streamed();
        drop(feed);
        let mut short = reply(201, "").map(|_| body);
        short.headers_mut().insert("content-length", 10.into());
        Ok(short)
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    for client in [client.over_http1(), client] {
        for _ in 0..30 {
            let reply = client.post(PODS, &json!({})).open().await;
            assert_eq!(reply.reply.status(), 201);
            assert!(reply.finish().await.is_err());
        }
    }
}

#[tokio::test]
async fn a_cut_among_a_real_servers_initial_events_is_an_error() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("initial").await;
    for n in 0..20 {
        let data = json!({"data": {"padding": "x".repeat(20_000)}});
        cluster.apply(&merged(config_map(&ns, &format!("c{n}")), &data)).await;
    }
    for version in ["", "&resourceVersion=0"] {
        let link = Relay::to(cluster.address).await;
        let kubeconfig = cluster.admin().via(link.address).kubeconfig();
        let proxy = proxy().file("only", &kubeconfig).start().await;
        let path = format!("{}?watch=true{version}", config_maps(&ns));
        let mut watch = proxy.operator(ONLY).get(&path).open().await.ok();
        assert_eq!(watch.event().await.unwrap()["type"], "ADDED");
        link.cut();
        assert!(watch.finish().await.is_err(), "the watch ended as if it could be resumed");
    }
}

#[tokio::test]
async fn a_watch_ends_cleanly_only_where_resuming_is_safe() {
    let (server, mut feeds) = Scripted::streaming().await;
    let cases = [
        ("", "ADDED", false),
        ("", "BOOKMARK", true),
        ("&resourceVersion=0", "ADDED", false),
        ("&resourceVersion=0", "MODIFIED", true),
        ("&resourceVersion=7", "ADDED", true),
        ("&sendInitialEvents=true", "ADDED", true),
    ];
    for ending in ["reset", "half an event", "shutdown"] {
        let (proxy, client) = proxy_for(&server, json!({"shutdown": {"drain": 0}})).await;
        let mut watches = Vec::new();
        let mut open = Vec::new();
        for (query, kind, _) in cases {
            let mut watch = client.get(&format!("{PODS}?watch=true{query}")).open().await.ok();
            let feed = feeds.recv().await.unwrap();
            feed.send(format!("{}\n{{\"type\":", json!({"type": kind, "object": {}}))).await;
            watch.event().await.unwrap();
            watches.push(watch);
            match ending {
                "reset" => feed.reset().await,
                "half an event" => drop(feed),
                _ => open.push(feed),
            }
        }
        if ending == "shutdown" {
            proxy.process.terminate();
        }
        for (watch, (query, kind, is_clean)) in watches.into_iter().zip(cases) {
            assert_eq!(watch.finish().await.is_ok(), is_clean, "{ending}: {query} {kind}");
        }
    }
}

#[tokio::test]
async fn only_a_watch_is_asked_for_uncompressed() {
    let server = Scripted::plain().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    for (path, expected) in [(WATCH, &[][..]), (PODS, &["gzip"])] {
        client.get(path).header("accept-encoding", "gzip").await.ok();
        assert_eq!(server.last().values("accept-encoding"), expected);
    }
}

#[tokio::test]
async fn a_streaming_list_is_told_of_an_invalid_cluster_as_a_list_is() {
    let proxy = proxy().file("only", &"").start().await;
    let client = proxy.operator(ONLY);
    client.get(WATCH).await.refused(429, "InvalidCluster");
    let answer = client.get(&format!("{PODS}?watch=true&sendInitialEvents=true")).await;
    answer.refused(503, "InvalidCluster");
    assert_eq!(answer.header("retry-after"), None);
}
