//! The proxy asks for gzip where the link gains by it, and each caller gets what it would directly.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use lab::fixtures::{config_map, merged};
use lab::{Client, Feed, Scripted, reply, streamed, until};
use serde_json::json;
use tokio::sync::mpsc;

use crate::support::{WATCH, config_maps, far_proxy_for, fleet, proxy_for};

const STREAMING_LIST: &str =
    "/api/v1/pods?watch=true&sendInitialEvents=true&allowWatchBookmarks=true";
const LIST: &str = "/api/v1/pods";

fn gzip(plain: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(plain.as_ref()).and(encoder.finish()).unwrap()
}

/// A server whose replies say that they are in gzip if that was asked for, and the writing end of each.
async fn compressing() -> (Scripted, mpsc::UnboundedReceiver<Feed>) {
    let (feeds, opened) = mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let (feed, body) = streamed();
        let _ = feeds.send(feed);
        let mut reply = reply(200, "").map(|_| body);
        if request.headers().get("accept-encoding").is_some_and(|offer| offer == "gzip") {
            reply.headers_mut().insert("content-encoding", "gzip".try_into().unwrap());
        }
        std::future::ready(Ok(reply))
    });
    (server.await, opened)
}

/// What the cluster is asked for if the caller asks for `offer`.
async fn asked(server: &Scripted, client: &Client, path: &str, offer: &str) -> String {
    let call = client.get(path);
    if offer.is_empty() { call } else { call.header("accept-encoding", offer) }.open().await.ok();
    server.last().values("accept-encoding").concat()
}

#[tokio::test]
async fn a_far_clusters_large_reply_crosses_in_gzip_and_arrives_as_it_would_directly() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("far").await;
    cluster
        .apply(&merged(config_map(&ns, "large"), &json!({"data": {"k": "x".repeat(900_000)}})))
        .await;
    let (_proxy, client, link) = far_proxy_for(&cluster.admin()).await;
    let path = format!("{}/large", config_maps(&ns));
    for client in [client.over_http1(), client] {
        for offer in ["identity", "gzip", "br", "gzip;q=0"] {
            let direct = cluster.admin().get(&path).header("accept-encoding", offer).await.ok();
            let before = link.bytes();
            let proxied = client.get(&path).header("accept-encoding", offer).await.ok();
            assert!(proxied.body == direct.body && link.bytes() - before < 100_000, "{offer}");
            for name in ["content-encoding", "content-length", "vary"] {
                assert_eq!(proxied.header(name), direct.header(name), "{offer} {name}");
            }
        }
    }
}

#[tokio::test]
async fn gzip_is_asked_for_on_a_callers_behalf_only_from_a_far_cluster_and_only_for_objects() {
    for is_http1 in [false, true] {
        let (server, _feeds) = compressing().await;
        if is_http1 {
            server.speak_only_http1();
        }
        let (_proxy, near) = proxy_for(&server, json!({"health": {"interval": "1s"}})).await;
        // A busy machine can make a first round trip long.
        until("a short round trip", async || asked(&server, &near, LIST, "").await.is_empty())
            .await;
        let (_proxy, far, _link) =
            far_proxy_for(&server.client().with_token(Scripted::TOKEN)).await;
        for (path, offer, expected) in [
            (LIST, "", ["", "gzip"]),
            (LIST, "identity", ["identity", "gzip"]),
            (LIST, "deflate, gzip", ["deflate, gzip"; 2]),
            (STREAMING_LIST, "", ["", "gzip"]),
            (STREAMING_LIST, "deflate, gzip", ["gzip"; 2]),
            (WATCH, "gzip", [""; 2]),
            ("/api/v1/namespaces/a/pods/b/log", "", [""; 2]),
            ("/api/v1/namespaces/a/services/b/proxy/", "", [""; 2]),
            ("/metrics", "", [""; 2]),
        ] {
            let found =
                [asked(&server, &near, path, offer).await, asked(&server, &far, path, offer).await];
            assert_eq!(found, expected, "{path} {offer}");
        }
    }
}

#[tokio::test]
async fn a_streaming_list_that_is_cut_inside_or_between_members_ends_between_events() {
    let (server, mut feeds) = compressing().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let second = gzip("{\"n\":2}\n{\"n\":");
    let mut watches = Vec::new();
    for (cut, is_reset) in (0..=second.len()).flat_map(|cut| [(cut, true), (cut, false)]) {
        let mut watch =
            client.get(STREAMING_LIST).header("accept-encoding", "gzip").open().await.ok();
        assert!(!watch.reply.headers().contains_key("content-encoding"));
        let feed = feeds.recv().await.unwrap();
        feed.send([&gzip("{\"n\":1}\n"), &second[..cut]].concat()).await;
        assert_eq!(watch.event().await, Some(json!({"n": 1})));
        if is_reset {
            feed.reset().await;
        }
        watches.push((cut, watch));
    }
    for (cut, mut watch) in watches {
        match watch.event().await {
            Some(second) => assert_eq!((second, watch.event().await), (json!({"n": 2}), None)),
            // Only the last eight bytes, which are the checksum, hold no part of the event.
            None => assert!(cut < second.len() - 8, "{cut}"),
        }
    }
}

#[tokio::test]
async fn a_list_whose_gzip_is_cut_or_damaged_never_looks_whole() {
    let (server, mut feeds) = compressing().await;
    let (_proxy, client, _link) = far_proxy_for(&server.client().with_token(Scripted::TOKEN)).await;
    let whole = gzip("{\"items\":[]}");
    let damaged = [&whole[..whole.len() - 8], &[0; 8]].concat();
    for client in [client.over_http1(), client] {
        for body in [&whole[..], &whole[..whole.len() - 1], &whole[..15], &damaged] {
            let list = client.get(LIST).open().await.ok();
            feeds.recv().await.unwrap().send(body.to_vec()).await;
            assert_eq!(list.finish().await.is_ok(), body == whole);
        }
    }
}

#[tokio::test]
async fn replies_that_inflate_a_thousandfold_take_little_memory_and_leave_others_served() {
    let (server, mut feeds) = compressing().await;
    let (proxy, client) = proxy_for(&server, json!({"threads": 1})).await;
    let event = [vec![b' '; 1 << 20], b"1\n".into()].concat();
    let gibibyte = bytes::Bytes::from(gzip(&event).repeat(1 << 10));
    let before = proxy.process.resident_kib();
    let mut bombs = Vec::new();
    for _ in 0..20 {
        let call = client.apart().get(STREAMING_LIST).header("accept-encoding", "gzip");
        let mut bomb = call.open().await.ok();
        let feed = feeds.recv().await.unwrap();
        feed.send(gibibyte.clone()).await;
        assert!(bomb.chunk().await.unwrap().is_some());
        bombs.push((bomb, feed));
    }
    let (mut read, _feed) = bombs.pop().unwrap();
    let reading = tokio::spawn(async move { while read.chunk().await.unwrap().is_some() {} });

    let mut other = client.get(WATCH).open().await.ok();
    feeds.recv().await.unwrap().send("2\n").await;
    assert_eq!(other.event().await, Some(json!(2)));
    assert!(!reading.is_finished() && proxy.process.resident_kib() - before < 200.0 * 1024.0);
    assert_eq!(proxy.metric("fleetgate_memory_drops_total").await, 0.0);
}
