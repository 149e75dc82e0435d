//! Watches end and resume in such a way that informers keep their place.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lab::fixtures::config_map;
use lab::{Cluster, Relay, Scheduler, Scripted, reply, streamed, until};
use serde_json::{Value, json};

use crate::support::{ONLY, WATCH, config_maps, fleet, proxy, proxy_for};

#[tokio::test]
async fn a_broken_watch_ends_cleanly_between_events_and_not_within_its_first_second() {
    for (caller_http1, cluster_http1) in [(false, false), (true, false), (false, true)] {
        let (server, mut feeds) = Scripted::streaming().await;
        if cluster_http1 {
            server.speak_only_http1();
        }
        let (_proxy, client) = proxy_for(&server, json!({})).await;
        let client = if caller_http1 { client.over_http1() } else { client };

        let began = Instant::now();
        // The headers come before any event does.
        let mut watch = client.get(WATCH).open().await.ok();
        let feed = feeds.recv().await.unwrap();
        feed.send("{\"n\":").await;
        feed.send("1}\n{\"n\":").await;
        assert_eq!(watch.event().await, Some(json!({"n": 1})));
        feed.reset().await;
        assert_eq!(watch.event().await, None);
        assert!(began.elapsed() > Duration::from_secs(1));
    }
}

#[tokio::test]
async fn a_real_protobuf_watch_ends_cleanly_and_the_next_is_told_to_retry() {
    let cluster = &fleet().await.a;
    let link = Relay::to(cluster.address).await;
    let proxy = proxy().file("only", &cluster.admin().via(link.address).kubeconfig()).start().await;
    let ns = cluster.namespace("protobuf").await;
    let call = || {
        let call = proxy.operator(ONLY).get(&format!("{}?watch=true", config_maps(&ns)));
        call.header("accept", "application/vnd.kubernetes.protobuf")
    };
    let mut watch = call().open().await.ok();
    // A DELETED event shows the proxy that the initial events are over, so it may end cleanly.
    cluster.apply(&config_map(&ns, "brief")).await;
    let mut all = watch.chunk().await.unwrap().unwrap().to_vec();
    cluster.delete(&config_map(&ns, "brief")).await;
    while !all.windows(7).any(|word| word == b"DELETED") {
        all.extend(watch.chunk().await.unwrap().unwrap());
    }
    link.cut();

    all.extend(watch.finish().await.unwrap().body);
    let mut rest = &all[..];
    while let Some((length, after)) = rest.split_first_chunk() {
        rest = after.get(u32::from_be_bytes(*length) as usize..).expect("half an event");
    }
    assert!(rest.is_empty());
    let retry = call().await;
    retry.refused(429, "Unreachable");
    assert_eq!(retry.header("retry-after"), Some("1"));
}

#[tokio::test]
async fn a_watch_that_cannot_be_cut_between_events_passes_as_bytes_and_is_reset() {
    let (feeds, mut opened) = tokio::sync::mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let (feed, body) = streamed();
        let mut answer = reply(200, "").map(|_| body);
        if let Some(encoding) = request.headers().get("x-encoding") {
            answer.headers_mut().insert("content-encoding", encoding.clone());
        }
        let _ = feeds.send(feed);
        std::future::ready(Ok(answer))
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({"limits": {"maxWatchEventSize": 16}})).await;

    for (call, chunk) in [
        (client.get(WATCH).header("x-encoding", "gzip"), "gzip"),
        (client.get(WATCH), "more than sixteen bytes"),
    ] {
        let mut watch = call.open().await;
        let feed = opened.recv().await.unwrap();
        feed.send(chunk).await;
        assert_eq!(watch.chunk().await.unwrap().unwrap(), chunk);
        feed.reset().await;
        assert!(watch.finish().await.is_err());
    }
}

#[tokio::test]
async fn a_streaming_list_arrives_whole_and_in_order() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let mut watch = client.get(&format!("{WATCH}&sendInitialEvents=true")).open().await;
    let events: Vec<Value> =
        (0..2000).map(|n| json!({"n": n, "padding": "x".repeat(n * 7 % 3000)})).collect();
    let feed = feeds.recv().await.unwrap();
    let text = events.iter().map(|e| format!("{e}\n")).collect::<String>();
    tokio::spawn(async move {
        for chunk in text.as_bytes().chunks(4099) {
            feed.send(chunk.to_vec()).await;
        }
    });
    for event in events {
        assert_eq!(watch.event().await, Some(event));
    }
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn sigterm_ends_watches_cleanly_and_lets_a_request_finish() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (proxy, client) =
        proxy_for(&server, json!({"shutdown": {"drain": "1s", "timeout": "80s"}})).await;
    let list = client.get("/api/v1/pods").open().await;
    let feed = feeds.recv().await.unwrap();
    let mut watches = join_all((0..20).map(|_| client.get(WATCH).open())).await;
    watches.push(client.over_http1().get(WATCH).open().await);

    proxy.process.terminate();
    for watch in &mut watches {
        assert_eq!(watch.event().await, None);
    }
    // The GOAWAY came first, so a new watch does not land on this replica.
    assert!(client.get(WATCH).try_open().await.is_err());
    assert_eq!(proxy.admin("/readyz").await.code, 503);
    feed.send("finished").await;
    drop(feed);
    assert_eq!(list.finish().await.unwrap().body, "finished");
    assert!(proxy.process.exit().await.success());
}

#[tokio::test]
async fn a_stream_that_never_ends_does_not_keep_the_process_alive() {
    let (server, _feeds) = Scripted::streaming().await;
    let (proxy, client) =
        proxy_for(&server, json!({"shutdown": {"drain": 0, "timeout": "200ms"}})).await;
    let log = client.get("/api/v1/namespaces/a/pods/p/log?follow=true").open().await;
    proxy.stop().await;
    assert!(log.finish().await.is_err());
}

#[tokio::test]
async fn a_real_scheduler_lists_nothing_again_after_a_restart_an_outage_or_a_new_certificate() {
    let cluster = Cluster::start().await;
    let link = Relay::to(cluster.address).await;
    let credential = || {
        let certificate = cluster.ca.client(Scheduler::USER, "system:masters");
        cluster.anonymous().via(link.address).with_certificate(&certificate).kubeconfig()
    };
    let settings = json!({"shutdown": {"drain": "1s"}, "upstream": {"retireOver": "1s"}});
    let mut proxy = proxy().file("only", &credential()).with(&settings).start().await;
    let scheduler = Scheduler::start(&cluster, &proxy.operator(ONLY)).await;
    let count = |verb| scheduler.count(verb);
    let lists = count("list");
    assert!(lists >= 15, "{lists} lists");
    let informers = proxy.metric_when("fleetgate_open_streams", |open| open >= lists as f64).await;
    let resumed = async |proxy: &lab::Proxy, ended_before: usize, name: &str| {
        until("the watches to end", async || count("watch") >= ended_before + lists).await;
        proxy.metric_when("fleetgate_open_streams", |open| open == informers).await;
        scheduler.notices(name).await;
        assert_eq!(count("list"), lists, "new lists {name}");
        count("watch")
    };

    proxy.restart().await;
    let ended = resumed(&proxy, 0, "after-restart").await;

    link.cut();
    // This sleep sets the length of the outage. It does not wait for any condition.
    tokio::time::sleep(Duration::from_secs(10)).await;
    link.mend();
    let ended = resumed(&proxy, ended, "after-outage").await;

    proxy.folder().write("only", credential().to_string());
    resumed(&proxy, ended, "after-rotation").await;
}

#[tokio::test]
async fn during_the_shutdown_delay_it_is_unready_and_still_serves_and_a_second_signal_ends_it() {
    let (proxy, client) =
        proxy_for(&Scripted::plain().await, json!({"shutdown": {"delay": "1h"}})).await;
    proxy.process.terminate();
    until("unreadiness", async || proxy.admin("/readyz").await.code == 503).await;
    client.get("/api").await.ok();
    proxy.stop().await;
}
