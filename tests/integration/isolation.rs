//! No cluster and no caller can make the proxy unavailable to the others.

use futures_util::future::join_all;
use lab::fixtures::config_map;
use lab::{Relay, Scripted, Stream, reply, streamed, until, within};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    ONLY, Tenant, assert_contains, config_maps, everything, fleet, proxy, proxy_for,
};

const STREAMS: &str = "fleetgate_open_streams";

/// Starts a server that answers `/api` with an empty body, and any other path with endless events.
pub async fn firehose() -> Scripted {
    Scripted::start(async |request| {
        let (feed, body) = streamed();
        let endless = request.uri().path() != "/api";
        let event = bytes::Bytes::from(format!("{}\n", json!("x".repeat(16_000))));
        tokio::spawn(async move { while endless && feed.send(event.clone()).await {} });
        Ok(reply(200, "").map(|_| body))
    })
    .await
}

#[tokio::test]
async fn a_frozen_cluster_and_fifty_stalled_readers_hold_up_nobody() {
    let tenant = Tenant::new().await;
    let flooding = firehose().await;
    let real = tenant.fleet.a.admin();
    let link = Relay::to(tenant.fleet.a.address).await;
    let frozen = tenant.enrol("frozen", &real.via(link.address).kubeconfig()).await;
    let stalled = tenant.enrol("stalled", &flooding.kubeconfig()).await;
    let third = tenant.enrol("third", &tenant.fleet.b.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&json!({"threads": 1})).start().await;
    // The caller uses one connection for all three clusters, as a controller does.
    let client = proxy.operator(&frozen);
    client.get("/api").await.ok();

    link.freeze();
    let hanging: Vec<_> = (0..150).map(|_| tokio::spawn(client.get("/api").try_answer())).collect();
    let paths = ["/api/v1/pods", "/api/v1/pods?watch=1"].into_iter().cycle().take(50);
    let mut readers = join_all(paths.map(|path| client.cluster(&stalled).get(path).open())).await;
    readers.push(client.cluster(&stalled).over_http1().get("/api/v1/pods?watch=1").open().await);

    for _ in 0..50 {
        client.cluster(&stalled).get("/api").await.ok();
        client.cluster(&third).get("/api/v1/namespaces").await.ok();
    }
    let mut reading = client.cluster(&stalled).get("/api/v1/pods?watch=1").open().await;
    for _ in 0..500 {
        reading.event().await.unwrap();
    }
    drop(reading);

    // The stalled readers still read nothing, so only the proxy can have closed their streams.
    let tasks = proxy.metric("fleetgate_tasks{thread=\"data\"}").await;
    tenant.unenrol("stalled").await;
    tenant.unenrol("frozen").await;
    for request in hanging {
        assert_eq!(request.await.unwrap().unwrap().code, 503);
    }
    assert!(tasks > 50.0);
    proxy.metric_when("fleetgate_tasks{thread=\"data\"}", |tasks| tasks <= 4.0).await;
    for reader in readers.into_iter().step_by(2).take(25) {
        assert!(reader.finish().await.is_err(), "a cut-off list ended as if whole");
    }
}

#[tokio::test]
async fn a_stalled_reader_is_dropped_in_the_end() {
    let (proxy, client) = proxy_for(&firehose().await, json!({"timeouts": {"stall": "1s"}})).await;
    for client in [client.over_http1(), client] {
        let watch = client.get("/api/v1/pods?watch=1").open().await.ok();
        proxy.metric_when(STREAMS, |open| open == 0.0).await;
        assert!(watch.finish().await.is_err());
    }
}

#[tokio::test]
async fn each_quota_refuses_only_what_is_over_it_and_frees_its_places() {
    let (server, _feeds) = Scripted::streaming().await;
    for (kind, path) in [("requests", "/api/v1/pods"), ("streams", "/api/v1/pods?watch=1")] {
        let limits = json!({"perCallerAndCluster": {kind: 2}, "perCaller": {kind: 3}, "perCluster": {kind: 3}});
        let builder = proxy().file("a", &server.kubeconfig()).file("b", &server.kubeconfig());
        builder
            .folder
            .write("tokens.csv", "ann,ann,1,operators\nann-2,ann,1,operators\nbob,bob,2,operators");
        let proxy = builder.with(&json!({"limits": limits})).start().await;
        let call =
            |token, cluster| proxy.client(token, &format!("file/default/{cluster}")).get(path);

        let mut open = Vec::new();
        for (token, cluster, refusal) in [
            ("ann", "a", None),
            ("ann", "a", None),
            ("ann-2", "a", Some("perCallerAndCluster")),
            ("ann", "b", None),
            ("ann", "b", Some("perCaller")),
            ("bob", "a", None),
            ("bob", "a", Some("perCluster")),
            ("bob", "b", None),
        ] {
            let Some(limit) = refusal else {
                open.push(call(token, cluster).open().await.ok());
                continue;
            };
            let answer = call(token, cluster).await;
            assert_contains(
                answer.refused(429, "TooManyRequests"),
                &format!("limits.{limit}.{kind}"),
            );
            assert_eq!(answer.header("retry-after"), Some("1"));
        }
        drop(open);
        until("a free place", async || call("ann", "a").open().await.reply.status() == 200).await;
    }
}

#[tokio::test]
async fn a_rate_limit_applies_to_each_caller_alone() {
    let builder = proxy().file("only", &Scripted::plain().await.kubeconfig());
    builder.folder.write("tokens.csv", "ann,ann,1,operators\nbob,bob,2,operators");
    let proxy = builder
        .with(&json!({"limits": {"perCaller": {"rate": {"perSecond": 1, "burst": 5}}}}))
        .start()
        .await;
    let ann = proxy.client("ann", ONLY);

    let answers = join_all((0..200).map(|_| ann.get("/api").into_future())).await;
    let (served, refused): (Vec<_>, Vec<_>) = answers.iter().partition(|answer| answer.code == 200);
    assert!((5..100).contains(&served.len()), "{} served", served.len());
    assert_contains(refused[0].refused(429, "TooManyRequests"), "perCaller.rate");
    proxy.client("bob", ONLY).get("/api").await.ok();
}

#[tokio::test]
async fn oversized_headers_and_bodies_are_refused_with_the_limit_named() {
    use http_body_util::BodyExt;
    let server = Scripted::start(async |request| {
        Ok(reply(200, request.into_body().collect().await.unwrap_or_default().to_bytes()))
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({"limits": {"maxBodySize": "1Ki"}})).await;
    for client in [client.over_http1(), client] {
        client.get("/api").header("x-large", &"x".repeat(60_000)).await.ok();
        assert_contains(
            client
                .get("/api")
                .header("x-large", &"x".repeat(70_000))
                .await
                .refused(431, "TooLarge"),
            "maxHeaderSize",
        );
        assert_contains(
            client.call("POST", "/api").body(vec![0; 1025]).await.refused(413, "TooLarge"),
            "maxBodySize",
        );

        let (feed, body) = streamed();
        feed.send(vec![0; 1025]).await;
        client.call("POST", "/api").streaming(body).await.refused(413, "TooLarge");
    }
}

#[tokio::test]
async fn connections_that_never_make_a_request_are_closed_at_their_deadlines() {
    let server = Scripted::plain().await;
    let start = async |deadline: &str| {
        let timeouts = json!({"handshake": deadline, "headers": deadline});
        let (proxy, client) = proxy_for(&server, json!({"timeouts": timeouts})).await;
        let no_handshake = tokio::net::TcpStream::connect(proxy.address).await.unwrap();
        let no_preface = client.connect().await.unwrap();
        let mut half_a_request = client.over_http1().connect().await.unwrap();
        half_a_request.write_all(b"GET /clusters HTTP/1.1\r\nhost: slow").await.unwrap();
        (proxy, client, no_handshake, no_preface, half_a_request)
    };
    // Start the proxy with long deadlines first. If the settings were ignored, its connections
    // would close before the other proxy's, and the last assertion would fail.
    let patient = start("1h").await;
    let (proxy, client, mut no_handshake, mut no_preface, mut half_a_request) = start("3s").await;

    let _ = within("the handshake deadline", no_handshake.read_to_end(&mut Vec::new())).await;
    let _ = within("the preface deadline", no_preface.read_to_end(&mut Vec::new())).await;
    let _ = within("the header deadline", half_a_request.read_to_end(&mut Vec::new())).await;
    proxy.metric_when("fleetgate_caller_connections", |open| open == 0.0).await;
    client.get("/api").await.ok();
    assert_eq!(patient.0.metric("fleetgate_caller_connections").await, 3.0);
}

#[tokio::test]
async fn one_callers_cancellations_do_not_cost_another_its_watch() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("cancelled").await;
    let proxy = proxy()
        .file("only", &cluster.admin().kubeconfig())
        .with(&json!({"threads": 1}))
        .start()
        .await;
    let path = format!("{}?watch=true", config_maps(&ns));
    let mut bystander: Stream = proxy.operator(ONLY).get(&path).open().await.ok();

    let restless = proxy.operator(ONLY);
    for _ in 0..40 {
        // As soon as one watch of the round is answered, all of them are dropped and so cancelled.
        let round: Vec<_> = (0..90).map(|_| Box::pin(restless.get(&path).try_open())).collect();
        let _ = futures_util::future::select_all(round).await;
    }
    cluster.apply(&config_map(&ns, "after")).await;
    assert_eq!(bystander.event().await.unwrap()["object"]["metadata"]["name"], "after");
    proxy.metric_when(STREAMS, |open| open == 1.0).await;
}

#[tokio::test]
async fn an_upload_that_nobody_reads_ends_with_its_request() {
    let (feeds, mut opened) = tokio::sync::mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let (feed, body) = streamed();
        let _ = feeds.send((feed, request));
        std::future::ready(Ok(reply(200, "").map(|_| body)))
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let (sending, body) = streamed();
    sending.send(vec![0; 16 << 20]).await;
    let upload = client.call("POST", "/api/v1/namespaces/a/pods/p/proxy/").streaming(body);
    let mut reply = upload.open().await.ok();
    let (feed, _unread) = opened.recv().await.unwrap();
    for _ in 0..200 {
        feed.send("the upload fills every window meanwhile").await;
        reply.chunk().await.unwrap();
    }
    sending.reset().await;
    drop(reply);
    within("the cluster's stream to be reset", feed.closed()).await;
}

#[tokio::test]
async fn a_reply_counts_until_the_caller_has_room_for_its_last_byte() {
    // The reply is one byte larger than the lab client's 64 KiB stream window.
    let server = Scripted::start(async |_| Ok(reply(200, vec![0; (64 << 10) + 1]))).await;
    let (_proxy, client) =
        proxy_for(&server, json!({"limits": {"perCaller": {"requests": 1}}})).await;
    let unread = client.get("/api").open().await.ok();
    for _ in 0..20 {
        client.get("/api").await.refused(429, "TooManyRequests");
    }
    unread.finish().await.unwrap();
}

#[tokio::test]
async fn a_flood_of_reviews_from_one_caller_keeps_no_other_out() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    // With two concurrent calls, the shared queue holds 2,048 reviews, fewer than the flood sends.
    let proxy =
        tenant.proxy().with(&json!({"management": {"maxConcurrentCalls": 2}})).start().await;
    let flooder = tenant.caller("flooder", &json!([])).await;
    let honest = tenant.caller("honest", &everything()).await;
    let flooder = proxy.client(&flooder, &id);
    flooder.get("/api").await.refused(403, "Forbidden");

    let invented =
        |n| tokio::spawn(flooder.cluster(&format!("secret/n{n}/c")).get("/api").try_answer());
    let _flood: Vec<_> = (0..4000).map(invented).collect();
    proxy
        .metric_when("fleetgate_errors_total{reason=\"AuthUnavailable\"}", |refused| refused > 0.0)
        .await;
    proxy.client(&honest, &id).get("/api/v1/pods").await.ok();
}
