//! Upgraded connections. `make test-node` runs the real protocols against a real kubelet.

use std::time::Duration;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use lab::fixtures::config_map;
use lab::{Call, Client, Scripted, reply, within};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use crate::support::{ONLY, config_maps, fleet, proxy, proxy_for};

pub const EXEC: &str = "/api/v1/namespaces/a/pods/p/exec";

pub fn upgrade(client: &Client, method: &str, path: &str, protocol: &str) -> Call {
    client
        .over_http1()
        .call(method, path)
        .header("connection", "Upgrade")
        .header("upgrade", protocol)
}

fn websocket(client: &Client, path: &str) -> Call {
    upgrade(client, "GET", path, "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==")
        .header("origin", "https://localhost")
}

pub async fn switched(call: Call) -> TokioIo<Upgraded> {
    let reply = call.open().await.reply;
    assert_eq!(reply.status(), 101, "{reply:?}");
    TokioIo::new(hyper::upgrade::on(reply).await.unwrap())
}

/// Starts a server that accepts any upgrade, echoes the input, and sends `bye` once the input ends.
pub async fn shell() -> Scripted {
    Scripted::start(async |request| {
        let mut switching = reply(101, "");
        switching.headers_mut().insert("connection", "Upgrade".parse().unwrap());
        switching.headers_mut().insert("upgrade", request.headers()["upgrade"].clone());
        tokio::spawn(async move {
            let (mut input, mut output) =
                tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.ok()?));
            tokio::io::copy(&mut input, &mut output).await.ok()?;
            output.write_all(b"bye").await.ok()?;
            output.shutdown().await.ok()
        });
        Ok(switching)
    })
    .await
}

#[tokio::test]
async fn both_protocols_carry_bytes_both_ways_and_close_one_way_at_a_time() {
    let server = shell().await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let sent: Vec<u8> = (0..4 << 20).map(|n: u32| (n % 251) as u8).collect();

    for (method, protocol) in [("POST", "SPDY/3.1"), ("GET", "websocket")] {
        let offering = ["v4.channel.k8s.io", "channel.k8s.io"];
        let call =
            offering.iter().fold(upgrade(&client, method, EXEC, protocol), |call, version| {
                call.header("x-stream-protocol-version", version)
                    .header("sec-websocket-protocol", version)
            });
        let (mut input, mut output) = tokio::io::split(switched(call).await);
        let request = server.last();
        let mut received = Vec::new();
        assert_eq!(request.values("upgrade"), [protocol]);
        assert_eq!(request.values("x-stream-protocol-version"), offering);
        assert_eq!(request.values("sec-websocket-protocol"), offering);

        let write = async { output.write_all(&sent).await.and(output.shutdown().await) };
        within("the echo", async { tokio::try_join!(write, input.read_to_end(&mut received)) })
            .await
            .unwrap();
        assert!(received == [&sent[..], b"bye"].concat());
    }
    proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
}

#[tokio::test]
async fn an_upgrade_that_meets_a_401_goes_through_with_the_next_credential() {
    let server = shell().await;
    let (proxy, client) = proxy_for(&server, json!({"upstream": {"refreshWait": "20s"}})).await;
    proxy.healthy(ONLY).await;
    server.revoke(Scripted::TOKEN);
    let session = tokio::spawn(switched(upgrade(&client, "POST", EXEC, "SPDY/3.1")));
    proxy.in_state(ONLY, "unhealthy").await;
    server.accept("next");
    proxy.folder().write("only", server.kubeconfig_with("next").to_string());
    session.await.unwrap();
}

#[tokio::test]
async fn a_real_server_upgrades_a_watch_and_its_refusals_are_ordinary_replies() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("websocket").await;
    cluster.apply(&config_map(&ns, "seen")).await;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let websocket = |path: &str| websocket(&proxy.operator(ONLY), path);

    let mut watch = switched(websocket(&format!("{}?watch=true", config_maps(&ns)))).await;
    let mut frames = Vec::new();
    while !String::from_utf8_lossy(&frames).contains("\"name\":\"seen\"") {
        assert!(within("a frame", watch.read_buf(&mut frames)).await.unwrap() > 0);
    }
    let refusal = websocket(&format!("{EXEC}?command=sh&stdout=true")).await;
    assert_eq!((refusal.code, refusal.header("fleetgate-error")), (404, None));
    // The API server ignores an offer to upgrade a list.
    assert_eq!(websocket("/api/v1/pods").await.ok().json()["kind"], "PodList");
}

#[tokio::test]
async fn a_session_ends_when_its_caller_dies_even_if_the_far_end_stays_silent() {
    let server = Scripted::start(async |request| {
        tokio::spawn(async move {
            let _held = hyper::upgrade::on(request).await;
            std::future::pending::<()>().await;
        });
        Ok(reply(101, ""))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let session = switched(upgrade(&client, "POST", EXEC, "SPDY/3.1")).await.into_inner();
    let socket =
        session.downcast::<TokioIo<TlsStream<TcpStream>>>().unwrap().io.into_inner().into_inner().0;
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    drop(socket);
    proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
}

#[tokio::test]
async fn a_subresource_of_an_aggregated_api_can_be_upgraded() {
    let (_proxy, client) = proxy_for(&shell().await, json!({})).await;
    let console =
        "/apis/subresources.kubevirt.io/v1/namespaces/a/virtualmachineinstances/m/console";
    let mut session = switched(upgrade(&client, "GET", console, "websocket")).await;
    session.write_all(b"!").await.unwrap();
    assert_eq!(within("the echo", session.read_u8()).await.unwrap(), b'!');
}

#[tokio::test]
async fn a_cut_log_is_reset_and_a_cut_websocket_is_closed_with_the_cause() {
    let (server, mut feeds) = Scripted::streaming().await;
    let soon = json!({"authorization": {"recheckInterval": "100ms"}});
    let (proxy, client) = proxy_for(&server, soon.clone()).await;
    let log = "/api/v1/namespaces/a/pods/p/log?follow=true";
    let logs = [client.get(log).open().await, client.over_http1().get(log).open().await];
    let _feeds = [feeds.recv().await, feeds.recv().await];
    proxy.folder().write("tokens.csv", "");
    for log in logs {
        assert!(log.ok().finish().await.is_err());
    }

    let cluster = &fleet().await.a;
    let proxy = crate::support::proxy()
        .file("only", &cluster.admin().kubeconfig())
        .with(&soon)
        .start()
        .await;
    let path = format!("{}?watch=true", config_maps(&cluster.namespace("cut").await));
    let mut watch = switched(websocket(&proxy.operator(ONLY), &path)).await;
    proxy.folder().write("tokens.csv", "");
    let mut frames = Vec::new();
    within("the end", watch.read_to_end(&mut frames)).await.unwrap();
    assert_eq!((frames[0], &frames[2..4]), (0x88, &1011u16.to_be_bytes()[..]));
    assert!(frames[4..].starts_with(b"fleetgate: the session was cut short: the token is not"));
}

#[tokio::test]
async fn a_session_whose_reader_pauses_for_longer_than_the_stall_timeout_loses_nothing() {
    let (_proxy, client) = proxy_for(&shell().await, json!({"timeouts": {"stall": "1s"}})).await;
    let (mut input, mut output) =
        tokio::io::split(switched(upgrade(&client, "POST", EXEC, "SPDY/3.1")).await);
    let sent = vec![7; 32 << 20];
    let write = async { output.write_all(&sent).await.and(output.shutdown().await) };
    let read_late = async {
        tokio::time::sleep(Duration::from_secs(4)).await;
        tokio::io::copy(&mut input, &mut tokio::io::sink()).await
    };
    let ((), length) =
        within("the echo", async { tokio::try_join!(write, read_late) }).await.unwrap();
    assert_eq!(length as usize, sent.len() + "bye".len());
}
