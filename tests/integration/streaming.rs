//! Bodies stream in both directions, with back-pressure, and unchanged.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http_body_util::BodyExt;
use lab::{Client, Scripted, reply, streamed, until};
use serde_json::json;

use crate::support::{ONLY, config_maps, fleet, proxy, proxy_for};

/// Runs `test` for every pairing of HTTP/1.1 and HTTP/2 on the caller's side and the cluster's.
async fn each_protocol(server: impl AsyncFn() -> Scripted, test: impl AsyncFn(Client)) {
    for cluster_http1 in [false, true] {
        let server = server().await;
        if cluster_http1 {
            server.speak_only_http1();
        }
        let (_proxy, client) = proxy_for(&server, json!({})).await;
        test(client.over_http1()).await;
        test(client).await;
    }
}

async fn echo() -> Scripted {
    Scripted::start(async |request| {
        let body = request.into_body().map_err(|_| h2::Reason::INTERNAL_ERROR.into());
        Ok(reply(200, "").map(|_| body.boxed_unsync()))
    })
    .await
}

#[tokio::test]
async fn a_reply_flows_while_the_request_is_still_being_sent() {
    each_protocol(echo, async |client| {
        let (feed, body) = streamed();
        feed.send("ping").await;
        let mut stream = client.call("POST", "/echo").streaming(body).open().await;
        assert_eq!(stream.chunk().await.unwrap().unwrap(), "ping");
        feed.send("pong").await;
        drop(feed);
        assert_eq!(stream.finish().await.unwrap().body, "pong");
    })
    .await;
}

#[tokio::test]
async fn a_body_larger_than_every_window_arrives_intact() {
    let mut random = fastrand::Rng::with_seed(1);
    let body: bytes::Bytes = std::iter::repeat_with(|| random.u8(..)).take(9 << 20).collect();
    each_protocol(echo, async |client| {
        assert!(client.call("PUT", "/echo").body(body.clone()).await.ok().body == body);
    })
    .await;
}

#[tokio::test]
async fn a_cut_off_reply_is_reset_and_never_ended_as_if_whole() {
    let cut_off = async || {
        Scripted::start(async |request| {
            let (feed, body) = streamed();
            tokio::spawn(async move {
                feed.send("{\"items\": [").await;
                let _ = request.into_body().collect().await;
                feed.reset().await;
            });
            Ok(reply(200, "").map(|_| body))
        })
        .await
    };
    each_protocol(cut_off, async |client| {
        let (cue, body) = streamed();
        cue.send("cue").await;
        let mut stream = client.call("POST", "/list").streaming(body).open().await.ok();
        stream.chunk().await.unwrap();
        drop(cue);
        assert!(stream.finish().await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_cut_off_request_never_reaches_the_cluster_as_whole() {
    let (outcomes, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let outcomes = outcomes.clone();
        async move {
            tokio::spawn(async move { outcomes.send(request.into_body().collect().await.is_ok()) });
            std::future::pending().await
        }
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    for (count, client) in [(1, client.over_http1()), (2, client)] {
        let (feed, body) = streamed();
        feed.send("half").await;
        let call = tokio::spawn(client.call("POST", "/api/v1/pods").streaming(body).try_answer());
        until("the request to arrive", async || server.requests().len() == count).await;
        feed.reset().await;
        assert!(call.await.unwrap().is_err());
        assert_eq!(lab::within("the body to end", seen.recv()).await, Some(false));
    }
}

#[tokio::test]
async fn a_caller_that_does_not_read_holds_the_cluster_back() {
    const CHUNK: usize = 64 << 10;
    let (server, mut feeds) = Scripted::streaming().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let mut stream = client.get("/api/v1/pods").open().await;
    let feed = feeds.recv().await.unwrap();
    let sent = Arc::new(AtomicUsize::new(0));
    let progress = sent.clone();
    tokio::spawn(async move {
        while progress.fetch_add(CHUNK, Relaxed) < 64 << 20 && feed.send(vec![b'x'; CHUNK]).await {}
    });

    let mut read = 0;
    while let Some(chunk) = stream.chunk().await.unwrap() {
        read += chunk.len();
        let ahead = sent.load(Relaxed) - read;
        assert!(ahead < 4 << 20, "the cluster is {ahead} bytes ahead of the reader");
    }
    assert_eq!(read, 64 << 20);
}

#[tokio::test]
async fn protobuf_and_gzip_pass_untouched() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("encodings").await;
    let large = json!({"data": {"k": "x".repeat(300_000)}});
    cluster.apply(&lab::fixtures::merged(lab::fixtures::config_map(&ns, "large"), &large)).await;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let path = format!("{}/large", config_maps(&ns));

    for (header, value, magic) in [
        ("accept", "application/vnd.kubernetes.protobuf", &b"k8s\0"[..]),
        ("accept-encoding", "gzip", b"\x1f\x8b"),
    ] {
        let direct = cluster.admin().get(&path).header(header, value).await.ok();
        let proxied = proxy.operator(ONLY).get(&path).header(header, value).await.ok();
        assert!(proxied.body.starts_with(magic) && proxied.body == direct.body, "{value}");
        assert_eq!(proxied.header("content-encoding"), direct.header("content-encoding"));
    }
}
