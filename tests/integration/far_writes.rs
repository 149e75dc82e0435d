//! A large body goes to a far cluster over HTTP/1.1, and its caller cannot tell.

use http_body_util::BodyExt;
use lab::fixtures::{config_map, merged};
use lab::{Scripted, reply};
use serde_json::json;

use crate::support::{config_maps, far_proxy_for, fleet};

#[tokio::test]
async fn large_bodies_share_a_connection_for_http1_and_small_ones_do_not_use_it() {
    let server = Scripted::start(async |request| {
        let version = request.version();
        let length = request.into_body().collect().await.unwrap().to_bytes().len();
        Ok(reply(200, format!("{version:?} {length}")))
    })
    .await;
    let (_proxy, client, _link) = far_proxy_for(&server.client().with_token(Scripted::TOKEN)).await;
    for (size, version) in [(900_000, "1.1"), (9000, "2.0"), (900_000, "1.1")] {
        let answer = client.call("PUT", "/api/v1/nodes/a").body(vec![0; size]).await.ok();
        assert_eq!(answer.text(), format!("HTTP/{version} {size}"));
    }
    let requests = server.requests();
    assert_eq!(requests[0].connection, requests[2].connection);
}

#[tokio::test]
async fn a_large_body_takes_the_open_connection_if_no_new_one_can_be_made() {
    let server = Scripted::plain().await;
    let (_proxy, client, _link) = far_proxy_for(&server.client().with_token(Scripted::TOKEN)).await;
    client.get("/api/v1/nodes").await.ok();
    server.present(lab::Authority::new().server());
    for _ in 0..2 {
        client.call("PUT", "/api/v1/nodes/a").body(vec![0; 600_000]).await.ok();
    }
    assert!(server.requests().iter().all(|request| request.connection == server.last().connection));
}

#[tokio::test]
async fn an_api_server_that_answers_before_it_has_read_a_large_body_is_heard() {
    let cluster = &fleet().await.a;
    let ns = cluster.namespace("far").await;
    let large = merged(config_map(&ns, "large"), &json!({"data": {"k": "x".repeat(1_000_000)}}));
    let token = cluster.token(&ns, "powerless", &json!({})).await;
    for (credential, code) in
        [(cluster.anonymous().with_token(&token), 403), (cluster.admin(), 201)]
    {
        let (_proxy, client, _link) = far_proxy_for(&credential).await;
        assert_eq!(client.post(&config_maps(&ns), &large).await.code, code);
    }
}
