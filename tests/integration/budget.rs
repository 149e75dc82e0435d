//! No caller and no cluster can make the process hold more than its share of memory or sockets.
//! These tests show who is refused and who goes on. The `abuse` benchmark measures the memory.

use futures_util::future::join_all;
use lab::frames::{self, END_STREAM};
use lab::{
    Client, Flood, FloodingServer, Proxy, ProxyBuilder, Scripted, reply, streamed, until, within,
};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::isolation::firehose;
use crate::support::*;

const HELD: &str = "fleetgate_memory_held_bytes{part=\"shared\"}";
const DROPS: &str = "fleetgate_memory_drops_total";

/// Configures a proxy with a 32 MiB memory budget and the callers `ann` and `bob`. The clusters
/// `only` and `other` both point at `server`.
fn small_budget(server: &Scripted) -> ProxyBuilder {
    let builder = proxy().file("only", &server.kubeconfig()).file("other", &server.kubeconfig());
    builder.folder.write("tokens.csv", "ann,ann,1,operators\nbob,bob,2,operators");
    builder.with(&json!({"limits": {"memoryBudget": "32Mi"}, "timeouts": {"headers": "1h", "handshake": "1h", "idle": "1h", "stall": "1h"}}))
}

/// Asserts that the client is served on a new HTTP/2 connection and on a new HTTP/1.1 connection.
async fn assert_served(client: &Client) {
    client.apart().get("/api").await.ok();
    client.over_http1().get("/api").await.ok();
}

async fn closed(mut stream: impl AsyncRead + Unpin) {
    let _ = within("the connection to close", stream.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn an_anonymous_connection_that_reads_no_refusal_is_closed() {
    let proxy = small_budget(&Scripted::plain().await).start().await;
    let mut stranger = proxy.anonymous().connect().await.unwrap();
    let path = format!("/clusters/{ONLY}/api");
    let requests = (0..10_000).flat_map(|index| frames::get(index, &path, &[]));
    let _ =
        stranger.write_all(&Vec::from_iter(frames::opening(0).into_iter().chain(requests))).await;
    closed(stranger).await;
    assert_served(&proxy.client("bob", ONLY)).await;
}

#[tokio::test]
async fn unfinished_headers_beyond_the_anonymous_part_are_cut_off() {
    let large = "x".repeat(250_000);
    let block = frames::block("GET", "/", &[("x-large", &large)]);
    let http2 = [frames::opening(0), frames::block_frames(1, END_STREAM, &block, 0)].concat();
    let http1 = format!("GET / HTTP/1.1\r\nx-large: {large}").into_bytes();
    for (bytes, is_http1) in [(http1, true), (http2, false)] {
        let proxy = small_budget(&Scripted::plain().await).start().await;
        let client = if is_http1 { proxy.anonymous().over_http1() } else { proxy.anonymous() };
        let mut open = Vec::new();
        for _ in 0..20 {
            let mut stranger = client.connect().await.unwrap();
            let _ = stranger.write_all(&bytes).await;
            open.push(stranger);
        }
        proxy.metric_when("fleetgate_caller_connections", |open| open <= 5.0).await;
        assert_served(&proxy.client("bob", ONLY)).await;
    }
}

#[tokio::test]
async fn idle_anonymous_connections_make_way_for_callers_and_never_the_reverse() {
    let (server, mut feeds) = Scripted::streaming().await;
    let proxy = small_budget(&server).start().await;
    let mut watch = proxy.client("ann", ONLY).get(WATCH).open().await.ok();
    let feed = feeds.recv().await.unwrap();
    drop(feeds);

    let mut idle = Vec::new();
    // This budget has room for some 130 anonymous connections.
    for _ in 0..300 {
        idle.push(TcpStream::connect(proxy.address).await.unwrap());
    }
    assert_served(&proxy.client("bob", ONLY)).await;
    closed(idle.swap_remove(0)).await;
    assert!(proxy.metric("fleetgate_caller_connections").await < 140.0);
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
}

#[tokio::test]
async fn a_caller_that_stops_reading_lists_is_refused_new_ones_and_loses_none() {
    let list = bytes::Bytes::from(vec![b'x'; 300 << 10]);
    let server = Scripted::start(move |_| std::future::ready(Ok(reply(200, list.clone())))).await;
    let proxy = small_budget(&server).start().await;
    let ann = proxy.client("ann", ONLY);

    let replies = join_all((0..400).map(|_| ann.get("/api/v1/pods").open())).await;
    let (unread, refused): (Vec<_>, Vec<_>) =
        replies.into_iter().partition(|r| r.reply.status() == 200);
    assert!((50..300).contains(&unread.len()), "{} were let in", unread.len());
    for refusal in refused {
        let answer = refusal.finish().await.unwrap();
        assert_contains(answer.refused(429, "TooManyRequests"), "limits.memoryBudget");
    }
    assert_served(&proxy.client("bob", ONLY)).await;
    ann.cluster("file/default/other").get("/api").await.ok();

    for reply in unread {
        assert_eq!(reply.finish().await.unwrap().body.len(), 300 << 10);
    }
    drop(ann);
    proxy.metric_when(HELD, |held| held == 0.0).await;
}

#[tokio::test]
async fn a_caller_that_stops_reading_watches_loses_some_and_no_other_caller_does() {
    let proxy = small_budget(&firehose().await).start().await;
    let mut bobs = proxy.client("bob", ONLY).get(WATCH).open().await.ok();
    let ann = proxy.client("ann", ONLY);
    let _unread = join_all((0..600).map(|_| ann.get(WATCH).open())).await;

    proxy.metric_when(DROPS, |drops| drops > 0.0).await;
    let limit = proxy.metric("fleetgate_memory_budget_bytes{part=\"shared\"}").await;
    assert!(proxy.metric(HELD).await < limit * 0.6);
    for _ in 0..300 {
        bobs.event().await.unwrap();
    }
    assert_served(&proxy.client("bob", ONLY)).await;
}

#[tokio::test]
async fn a_quiet_followed_log_holds_only_a_small_window() {
    let (server, _feeds) = Scripted::streaming().await;
    let proxy = small_budget(&server).start().await;
    let log = proxy.client("ann", ONLY).get("/api/v1/namespaces/n/pods/p/log?follow=true");
    let _open = log.open().await.ok();
    assert!(proxy.metric(HELD).await < 256.0 * 1024.0);
}

#[tokio::test]
async fn an_unfinished_head_behind_a_request_is_charged() {
    let (server, mut feeds) = Scripted::streaming().await;
    let proxy = small_budget(&server).start().await;
    let mut ann = proxy.anonymous().over_http1().connect().await.unwrap();
    let request =
        format!("GET /clusters/{ONLY}{WATCH} HTTP/1.1\r\nauthorization: Bearer ann\r\n\r\n");
    ann.write_all(request.as_bytes()).await.unwrap();
    let feed = feeds.recv().await.unwrap();
    let unfinished = format!("GET / HTTP/1.1\r\nx-large: {}", "x".repeat(60_000));
    ann.write_all(unfinished.as_bytes()).await.unwrap();
    ann.flush().await.unwrap();
    drop(feed);
    proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
    proxy.metric_when(HELD, |held| held > 128.0 * 1024.0).await;
}

#[tokio::test]
async fn uploads_that_are_stuck_on_one_cluster_leave_their_caller_its_others() {
    let server = Scripted::start(async |request| {
        if request.method() == "POST" {
            std::future::pending::<()>().await;
        }
        Ok(reply(200, "{}"))
    })
    .await;
    let proxy = small_budget(&server).start().await;
    let ann = proxy.client("ann", ONLY);
    ann.get("/api").await.ok();

    let mut stuck = Vec::new();
    let refusal = loop {
        let (feed, body) = streamed();
        let mut upload = tokio::spawn(ann.call("POST", "/api").streaming(body).into_future());
        let arrived = until("the upload", async || server.requests().len() == stuck.len() + 2);
        tokio::select! {
            refusal = &mut upload => break refusal.unwrap(),
            () = arrived => stuck.push((feed, upload)),
        }
        assert!(stuck.len() < 100, "no upload was refused");
    };
    assert_contains(refusal.refused(429, "TooManyRequests"), "limits.memoryBudget");
    ann.cluster("file/default/other").get("/api").await.ok();
}

#[tokio::test]
async fn a_cluster_gets_only_so_many_connections_and_one_caller_not_all_of_them() {
    for http1 in [true, false] {
        let (server, _feeds) = Scripted::streaming().await;
        match http1 {
            true => server.speak_only_http1(),
            false => server.allow_streams(1),
        }
        let limits =
            json!({"limits": {"maxConnectionsPerCluster": 8}, "health": {"interval": "100ms"}});
        let proxy = small_budget(&server).with(&limits).start().await;
        proxy.healthy(ONLY).await;
        let ann = proxy.client("ann", ONLY);

        let replies = join_all((0..20).map(|_| ann.get(WATCH).open())).await;
        let (open, mut refused): (Vec<_>, Vec<_>) =
            replies.into_iter().partition(|r| r.reply.status() == 200);
        assert!((6..=8).contains(&open.len()), "{} were let in", open.len());
        let answer = refused.pop().unwrap().finish().await.unwrap();
        assert_contains(answer.refused(429, "TooManyRequests"), "limits.maxConnectionsPerCluster");
        if http1 {
            proxy.client("bob", ONLY).get(WATCH).open().await.ok();
        }
        ann.cluster("file/default/other").get(WATCH).open().await.ok();

        server.forget();
        until("a probe", async || server.received().iter().any(|request| request.is_probe)).await;
        assert!(proxy.healthy(ONLY).await["previousFault"].is_null());
        drop(open);
        until("a free connection", async || ann.get("/api").open().await.reply.status() == 200)
            .await;
    }
}

/// Opens connections as `ann` until one is refused for lack of file descriptors. Returns the rest.
async fn hoard_connections(proxy: &Proxy) -> Vec<Client> {
    let mut hoard = Vec::new();
    loop {
        let ann = proxy.client("ann", ONLY);
        let answer = ann.get("/api").await;
        if answer.code != 200 {
            assert_contains(answer.refused(429, "TooManyRequests"), "file descriptors");
            return hoard;
        }
        hoard.push(ann);
    }
}

#[tokio::test]
async fn with_few_descriptors_the_admin_listener_and_other_callers_are_still_served() {
    let builder = small_budget(&Scripted::plain().await).under(&["prlimit", "--nofile=256"]);
    let proxy = builder.with(&json!({"limits": {"memoryBudget": "512Mi"}})).start().await;
    let _hoard = hoard_connections(&proxy).await;
    let mut idle = Vec::new();
    for address in [proxy.address, proxy.admin_address] {
        for _ in 0..100 {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
    }
    within("an answer", proxy.admin("/livez")).await.ok();
    assert_served(&proxy.client("bob", "file/default/other")).await;
    assert!(!proxy.process.log().contains("Too many open files"));
}

#[tokio::test]
async fn a_reply_with_headers_that_could_break_the_callers_connection_is_refused() {
    for http1 in [false, true] {
        let server = Scripted::start(async |request| {
            let (count, value) = match request.uri().path() {
                "/one" => (1, vec![b'x'; 100_000]),
                "/many" => (50, vec![b'x'; 4000]),
                "/longer-when-coded" => (1, vec![0xfe; 30_000]),
                _ => (1, vec![b'x'; 30_000]),
            };
            let mut large = reply(200, "{}");
            for _ in 0..count {
                large.headers_mut().append("x-large", value.clone().try_into().unwrap());
            }
            Ok(large)
        })
        .await;
        if http1 {
            server.speak_only_http1();
        }
        let (_proxy, client) = proxy_for(&server, json!({})).await;
        for path in ["/one", "/many", "/longer-when-coded"] {
            client.get(path).await.refused(502, "BadUpstream");
        }
        client.get("/allowed").await.ok();

        let raised = json!({"upstream": {"maxReplyHeaderSize": "256Ki"}});
        let (_proxy, client) = proxy_for(&server, raised).await;
        client.get("/one").await.ok();
    }
}

#[tokio::test]
async fn a_cluster_that_floods_a_closed_stream_is_hung_up_on() {
    for flood in [Flood::OneByteData, Flood::PaddingOnly, Flood::LargeHeaders] {
        let server = FloodingServer::start(flood).await;
        // The ping interval and probe timeout are long, so that only the flood ends the connection.
        let patient = json!({"upstream": {"pingInterval": "1h"}, "health": {"timeout": "1h"}});
        let proxy = proxy().file("only", &server.kubeconfig()).with(&patient).start().await;
        until("a hang-up", async || server.hang_ups() > 0).await;
        assert!(proxy.metric("fleetgate_tasks{thread=\"probe\"}").await > 0.0);
    }
}
