//! One API server of a cluster fails, and the others serve.

use futures_util::future::join_all;
use lab::fixtures::config_map;
use lab::{Balancer, Client, Relay, Scripted, Sibling, Stream, reply, until, within};
use serde_json::json;

use crate::support::*;

/// Reads events until the one about `name`, and resumes the watch as an informer would. A watch that
/// does not end cleanly, or cannot resume, would have made that list again.
async fn follow(client: &Client, path: &str, mut watch: Stream, name: &str) {
    loop {
        match within("an event", watch.event()).await {
            Some(event) => return assert_eq!(event["object"]["metadata"]["name"], name, "{event}"),
            None => watch = client.get(path).open().await,
        }
        assert!([200, 429].contains(&watch.reply.status().as_u16()));
        while watch.reply.status() == 429 {
            watch = client.get(path).open().await;
        }
    }
}

/// Every connection leads to one server until `fail` befalls it. The balancer then has no health
/// check, so every other dial still goes there.
async fn callers_move_on_when(fail: impl FnOnce(&Sibling)) {
    let good = &fleet().await.a;
    let (bad, ns) = tokio::join!(good.sibling(), good.namespace("sick"));
    let balancer = Balancer::before(vec![bad.server.address]).await;
    let kubeconfig = good.admin().via(balancer.address).kubeconfig();
    let proxy = proxy().file("only", &kubeconfig).start().await;
    proxy.healthy(ONLY).await;
    let client = proxy.operator(ONLY);
    let list = client.get(&config_maps(&ns)).await.ok().json();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    let path = format!("{}?watch=true&resourceVersion={version}", config_maps(&ns));
    let watch = client.get(&path).open().await.ok();

    balancer.set_servers(&[bad.server.address, good.address]);
    fail(&bad);
    good.apply(&config_map(&ns, "new")).await;
    // This read is sent to the failed server, and then again to the other.
    within("the read", client.get(&format!("{}/new", config_maps(&ns)))).await.ok();
    good.create(&client, &config_map("default", &ns)).await;
    follow(&client, &path, watch, "new").await;
    proxy.logs("left an API server that is not ready").await;
    proxy.healthy(ONLY).await;
}

#[tokio::test]
async fn callers_and_watches_leave_a_server_that_has_lost_etcd() {
    callers_move_on_when(|sibling| sibling.etcd.freeze()).await;
}

#[tokio::test]
async fn callers_and_watches_leave_a_frozen_server() {
    callers_move_on_when(|sibling| sibling.server.process.freeze()).await;
}

#[tokio::test]
async fn a_connection_that_only_fails_is_left_over_either_protocol() {
    for is_http1 in [false, true] {
        let server = Scripted::plain().await;
        if is_http1 {
            server.speak_only_http1();
        }
        let (_proxy, client) = proxy_for(&server, json!({"threads": 1})).await;
        client.get("/api").await.ok();
        let sick = server.last().connection;
        server.sicken(sick);
        let check = || server.received().iter().any(|it| it.is_probe && it.connection == sick);
        until("the check", async || client.get("/api").await.code == 200 && check()).await;
        assert_ne!(server.last().connection, sick);
    }
}

#[tokio::test]
async fn errors_from_a_ready_server_close_no_connection_and_end_no_watch() {
    let (feeds, mut watches) = tokio::sync::mpsc::unbounded_channel();
    let server = Scripted::start(move |request| {
        let (feed, body) = lab::streamed();
        let answer = match request.uri().path().rsplit('/').next().unwrap().parse() {
            Ok(code) => reply(code, "{}"),
            Err(_) => reply(200, "").map(|_| feeds.send(feed).map(|()| body).unwrap()),
        };
        std::future::ready(Ok(answer))
    });
    let server = server.await;
    let (proxy, client) = proxy_for(&server, json!({"threads": 1})).await;
    let mut watch = client.get(WATCH).open().await.ok();
    let checks = || {
        let connection = server.last().connection;
        server.received().iter().filter(|it| it.is_probe && it.connection == connection).count()
    };
    // The second check shows that the first has ended.
    until("two checks", async || {
        let answers = join_all(
            [503, 500, 429].map(|code| client.get(&format!("/apis/a/{code}")).into_future()),
        );
        assert!(answers.await.iter().all(|answer| answer.code >= 429));
        checks() >= 2
    })
    .await;

    assert!(server.received().iter().all(|request| request.connection < 3));
    assert!(watches.recv().await.unwrap().send("{}\n").await);
    assert!(watch.event().await.is_some());
    assert_eq!(proxy.admin(&format!("/health/{ONLY}")).await.json()["state"], "healthy");
}

#[tokio::test]
async fn where_every_server_is_sick_no_watch_ends() {
    let (server, mut feeds) = Scripted::streaming().await;
    let (proxy, client) = proxy_for(&server, json!({"health": {"interval": "1s"}})).await;
    let mut watch = client.get(WATCH).open().await.ok();
    let own = server.last().connection;
    server.answer_probes(500, "[-]etcd failed");
    proxy.in_state(ONLY, "unhealthy").await;
    let checks =
        || server.received().iter().filter(|it| it.is_probe && it.connection == own).count();
    until("a check", async || checks() > 0).await;

    server.answer_probes(200, "ok");
    proxy.healthy(ONLY).await;
    assert!(feeds.recv().await.unwrap().send("{}\n").await);
    assert!(watch.event().await.is_some());
}

#[tokio::test]
async fn the_status_shows_what_callers_get_while_the_probes_own_connection_works() {
    let server = Scripted::plain().await;
    let (balancer, dead) =
        (Balancer::before(vec![server.address]).await, Relay::to(server.address).await);
    dead.cut();
    let kubeconfig = server.client().via(balancer.address).with_token(Scripted::TOKEN).kubeconfig();
    let settings = json!({"threads": 1, "health": {"interval": "1s"}});
    let proxy = proxy().file("only", &kubeconfig).with(&settings).start().await;
    let client = proxy.operator(ONLY);
    proxy.healthy(ONLY).await;

    balancer.set_servers(&[dead.address]);
    client.get("/api").await.refused(503, "Unreachable");
    proxy.in_state(ONLY, "unhealthy").await;
    balancer.set_servers(&[server.address]);
    proxy.healthy(ONLY).await;

    client.get("/api").await.ok();
    server.sicken(server.last().connection);
    balancer.set_servers(&[dead.address]);
    assert_eq!(client.get("/api").await.code, 500);
    assert_contains(&proxy.in_state(ONLY, "unhealthy").await["message"], "callers' connections");
    balancer.set_servers(&[server.address]);
    proxy.healthy(ONLY).await;
    client.get("/api").await.ok();
}
