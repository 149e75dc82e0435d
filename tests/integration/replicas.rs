//! Several replicas behind one address.

use std::cell::Cell;
use std::error::Error;

use futures_util::future::join_all;
use lab::{Answer, Client, Relay, Scripted, balance, until, within};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::*;

/// Like client-go, sends a request again only if a GOAWAY shows that it was not taken.
pub async fn post(client: &mut Client, path: &str, body: &Value) -> Answer {
    loop {
        let error = match within("an answer", client.post(path, body).try_answer()).await {
            Ok(answer) => return answer,
            Err(error) => error.downcast::<hyper::Error>().unwrap(),
        };
        let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
        let was_not_taken =
            error.is_canceled() || error.is_closed() || cause.is_some_and(h2::Error::is_go_away);
        assert!(was_not_taken, "{error:?}");
        *client = client.apart();
    }
}

#[tokio::test]
async fn two_replicas_are_restarted_in_turn_under_load_with_no_failed_request() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let ns = tenant.fleet.a.namespace("replicas").await;
    let id = tenant.enrol("c", &a.admin().kubeconfig()).await;
    let first = tenant.proxy().start().await;
    let mut replicas = [first.replica().await, first];
    let front = balance(replicas.iter().map(|replica| replica.address).collect()).await;
    let client = replicas[0].client(&tenant.caller("app", &everything()).await, &id);

    let written = Cell::new(0);
    let is_over = Cell::new(false);
    let writer = async |_| {
        let mut client = client.via(front);
        while !is_over.get() {
            let object = json!({"metadata": {"generateName": "write-"}});
            post(&mut client, &config_maps(&ns), &object).await.ok();
            written.set(written.get() + 1);
        }
    };
    let more_writes = async || {
        let goal = written.get() + 50;
        until("more writes", async || written.get() >= goal).await;
    };
    let restarts = async {
        for _ in 0..2 {
            more_writes().await;
            // When the second replica drains, its callers move to the first, which is listening but
            // may not have synced yet.
            for replica in &mut replicas {
                replica.relaunch().await;
            }
        }
        more_writes().await;
        is_over.set(true);
    };
    tokio::join!(join_all((0..6).map(writer)), restarts);
    let list = a.admin().get(&config_maps(&ns)).await.json();
    assert_eq!(list["items"].as_array().unwrap().len(), written.get());
}

#[tokio::test]
async fn old_connections_move_to_a_new_replica_and_their_watches_live_on() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (old, client) = proxy_for(&server, json!({"timeouts": {"maxConnectionAge": "1s"}})).await;
    let new = old.replica().await;
    let mut client = client.via(balance(vec![old.address, new.address]).await);
    let mut watch = client.get("/api/v1/pods?watch=1").open().await.ok();
    let feed = feeds.recv().await.unwrap();
    drop(feeds);

    until("a request to reach the new replica", async || {
        post(&mut client, "/api/v1/pods", &json!({})).await.ok();
        new.admin("/metrics").await.text().contains("fleetgate_requests_total")
    })
    .await;
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
}

#[tokio::test]
async fn a_client_that_would_fail_its_streams_on_a_goaway_gets_none_for_its_age() {
    let settings = json!({"timeouts": {"maxConnectionAge": "200ms"}});
    let (proxy, client) = proxy_for(&Scripted::plain().await, settings).await;
    let mut callers = Vec::new();
    for agent in [
        "Java-http-client/17.0.15",
        "manager/v0.0.0 (linux/amd64) kubernetes/$Format",
        "Go-http-client/2.0",
    ] {
        let link = Relay::to(proxy.address).await;
        callers.push((agent, client.via(link.address), link));
    }
    until("Go's clients to be sent away twice", async || {
        for (agent, client, _) in &callers {
            // A request may cross the GOAWAY.
            let _ = client.get("/api").header("user-agent", agent).try_answer().await;
        }
        callers[1..].iter().all(|(_, _, link)| link.accepted() >= 3)
    })
    .await;
    assert_eq!(callers[0].2.accepted(), 1);
}

#[tokio::test]
async fn a_busy_http1_connection_is_told_before_it_is_closed() {
    let settings = json!({"timeouts": {"maxConnectionAge": "300ms"}});
    let (_proxy, client) = proxy_for(&Scripted::plain().await, settings).await;
    let mut stream = BufReader::new(client.over_http1().connect().await.unwrap());
    until("Connection: close", async || {
        stream.write_all(b"HEAD / HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0, "closed with no warning");
        }
        head.contains("connection: close")
    })
    .await;
}
