//! Many connections at once, and a budget that is full.

use futures_util::future::join_all;
use lab::{Client, Scripted, until};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn every_valid_caller_of_a_crowd_is_served_though_each_is_slow_to_ask() {
    let server = Scripted::plain().await;
    // This budget has 64 anonymous places.
    let (proxy, client) = proxy_for(&server, json!({"limits": {"memoryBudget": "64Mi"}})).await;
    let request = format!(
        "GET /clusters/{ONLY}/api HTTP/1.1\r\nhost: a\r\nconnection: close\r\nauthorization: Bearer {}\r\n\r\n",
        lab::Proxy::OPERATOR_TOKEN
    );
    let call = async |client: Client| {
        let mut stream = client.connect().await.unwrap();
        // This stands for a client that is busy with its other handshakes.
        tokio::time::sleep(std::time::Duration::from_millis(700)).await;
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    };
    join_all((0..200).map(|_| call(client.over_http1()))).await;
    assert_eq!(proxy.metric("fleetgate_memory_drops_total").await, 0.0);
}

/// P-384 would cost an OpenSSL client more than all the rest of its handshake.
#[tokio::test]
async fn a_caller_that_offers_the_usual_curves_gets_the_cheapest() {
    let (proxy, _) = proxy_for(&Scripted::plain().await, json!({})).await;
    for (offered, chosen) in [("X25519:P-256:P-384", "X25519"), ("P-384", "ECDH, secp384r1")] {
        let mut openssl = std::process::Command::new(lab::tool("openssl"));
        openssl.args(["s_client", "-groups", offered, "-connect", &proxy.address.to_string()]);
        assert_contains(lab::run(openssl, "").await.stdout, &format!("Temp Key: {chosen}"));
    }
}

#[tokio::test]
async fn connections_that_trickle_their_hello_take_no_callers_place() {
    let server = Scripted::plain().await;
    let (proxy, client) = proxy_for(&server, json!({"limits": {"memoryBudget": "64Mi"}})).await;
    let mut slow = Vec::new();
    for _ in 0..200 {
        slow.push(TcpStream::connect(proxy.address).await.unwrap());
        slow.last_mut().unwrap().write_all(&[22, 3, 1, 1, 0, 1]).await.unwrap();
    }
    client.get("/api").await.ok();
    assert_eq!(proxy.metric("fleetgate_memory_drops_total").await, 0.0);
}

#[tokio::test]
async fn one_caller_cannot_hold_all_of_max_connections() {
    let server = Scripted::plain().await;
    let builder = proxy().file("only", &server.kubeconfig());
    builder.folder.write("tokens.csv", "greedy,greedy,1\nother,other,2,operators\n");
    let proxy = builder.with(&json!({"limits": {"maxConnections": 40}})).start().await;
    let mut held = Vec::new();
    let refusal = loop {
        held.push(proxy.client("greedy", ONLY));
        let answer = held.last().unwrap().get("/api").await;
        if answer.code != 403 || held.len() == 40 {
            break answer.refused(429, "TooManyRequests");
        }
    };
    assert_contains(refusal, "limits.maxConnections");
    proxy.client("other", ONLY).get("/api").await.ok();
}

#[tokio::test]
async fn with_more_clusters_than_descriptors_each_is_probed_and_served_in_its_turn() {
    lab::raise_file_limit();
    const CLUSTERS: usize = 300;
    let server = Scripted::plain().await;
    let builder = proxy().under(&["prlimit", "--nofile=400"]);
    builder.folder.write("config", server.kubeconfig().to_string());
    let file =
        |namespace, n| json!({"namespace": namespace, "name": format!("c{n}"), "path": "config"});
    let files = (0..CLUSTERS).map(|n| file("large", n)).chain((0..10).map(|n| file("small", n)));
    let proxy = builder.with(&json!({"sources": {"file": Vec::from_iter(files)}})).start().await;
    proxy.metric_when("fleetgate_cluster_up", |up| up == (CLUSTERS + 10) as f64).await;

    let client = proxy.operator(ONLY);
    client.cluster("file/small/c0").get("/api").await.ok();
    for n in 0..CLUSTERS {
        let large = client.cluster(&format!("file/large/c{n}"));
        until("a free socket", async || {
            let answer = large.get("/api").await;
            assert!(answer.code == 200 || answer.text().contains("file descriptors"), "{answer:?}");
            answer.code == 200
        })
        .await;
        client.cluster(&format!("file/small/c{}", n % 10)).get("/api").await.ok();
    }
}
