//! What the API server takes or answers is not lost to a limit of the HTTP libraries.

use std::time::Duration;

use lab::{Client, Kubectl, Scripted, reply, within};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

/// Writes every piece before it reads, as Python's client does. Returns the reply.
async fn over_http1(client: &Client, pieces: &[&str]) -> String {
    let mut stream = client.over_http1().connect().await.unwrap();
    let mut pace = tokio::time::interval(Duration::from_millis(20));
    for piece in pieces {
        pace.tick().await;
        stream.write_all(piece.as_bytes()).await.unwrap();
    }
    let mut reply = Vec::new();
    while !reply.ends_with(b"}\n") {
        assert_ne!(within("a reply", stream.read_buf(&mut reply)).await.unwrap(), 0, "{reply:?}");
    }
    String::from_utf8(reply).unwrap()
}

#[tokio::test]
async fn a_head_that_hyper_will_not_read_gets_a_status_that_names_the_limit() {
    let (_proxy, client) = proxy_for(&Scripted::plain().await, json!({})).await;
    let head =
        |target: &str, fields: &str| format!("GET {target} HTTP/1.1\r\nhost: a\r\n{fields}\r\n");
    for (request, code, cause) in [
        (head(&format!("/?{}", "x".repeat(70_000)), ""), 414, "65,534 bytes"),
        (head("/", &"a: b\r\n".repeat(3000)), 431, "limits.maxHeaderSize"),
        (head("/", &format!("a: {}\r\n", "b".repeat(600_000))), 431, "limits.maxHeaderSize"),
        (head("/?a=<b>", ""), 400, "percent-encoded"),
    ] {
        let reply = over_http1(&client, &[&request]).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {code} ")), "{reply}");
        let status: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert_eq!(status["code"], code);
        assert_contains(&status["message"], cause);
    }
}

#[tokio::test]
async fn kubectl_is_told_of_a_url_that_is_too_long_and_gets_through_with_many_groups() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("long").await;
    let spec = json!({"spec": {"containers": [{"name": "c", "image": "none"}]}});
    cluster
        .apply(&lab::fixtures::merged(lab::fixtures::object("v1", "Pod", &ns, "box"), &spec))
        .await;
    let roomy = json!({"limits": {"maxHeaderSize": "512Ki"}});
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).with(&roomy).start().await;
    let kubectl = Kubectl::new(&proxy.operator(ONLY));
    let long = "x".repeat(70_000);
    // The first goes over HTTP/1.1, and the second over HTTP/2.
    for command in [
        format!("exec box -- echo {long}"),
        format!("get pods --field-selector metadata.name={long}"),
    ] {
        assert_contains(kubectl.run(&format!("-n {ns} {command}")).await.failed(), "65,534 bytes");
    }

    // No node has the pod, which the API server finds out only once it has the request.
    let groups = String::from_iter((0..120).map(|number| format!(" --as-group=g{number}")));
    let exec = format!("-n {ns} --as=ann --as-group=system:masters{groups} exec box -- true");
    assert_contains(kubectl.run(&exec).await.failed(), "does not have a host assigned");
}

#[tokio::test]
async fn headers_that_h2_will_not_read_get_a_status_and_the_connections_watches_go_on() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    for body in ["", "a body"] {
        let client = client.apart();
        let mut watch = client.get(WATCH).open().await.ok();
        let large = (0..30).fold(client.get("/api"), |call, _| call.header("a", &"b".repeat(9000)));
        assert_contains(large.body(body).await.refused(431, "TooLarge"), "limits.maxHeaderSize");
        feeds.recv().await.unwrap().send("{}\n").await;
        assert_eq!(watch.event().await, Some(json!({})));
    }
}

#[tokio::test]
async fn only_the_size_of_its_headers_limits_a_reply_over_http1() {
    let server = Scripted::start(async |request| {
        let mut answer = reply(201, "{}");
        for _ in 0..request.uri().query().unwrap().parse().unwrap() {
            answer.headers_mut().append("warning", "299 - \"unknown field\"".parse().unwrap());
        }
        Ok(answer)
    })
    .await;
    server.speak_only_http1();
    let (_proxy, client) = proxy_for(&server, json!({})).await;
    let created = client.post("/api/v1/pods?400", &json!({})).await.ok();
    assert_eq!(created.headers.get_all("warning").iter().count(), 400);
    assert_contains(
        client.get("/api?2000").await.refused(502, "BadUpstream"),
        "maxReplyHeaderSize",
    );
}

#[tokio::test]
async fn a_caller_that_is_still_sending_its_body_gets_to_read_the_refusal() {
    let (_proxy, client) = proxy_for(&Scripted::plain().await, json!({})).await;
    let piece = "x".repeat(200_000);
    for (token, code) in [(lab::Proxy::OPERATOR_TOKEN, 503), ("invented", 401)] {
        let head = format!(
            "POST /clusters/file/default/absent/api/v1/pods HTTP/1.1\r\nhost: a\r\n\
             authorization: Bearer {token}\r\ncontent-length: 2000000\r\n\r\n"
        );
        let reply = over_http1(&client, &[&[&*head][..], &[&*piece; 10]].concat()).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {code} ")), "{reply}");
    }
}
