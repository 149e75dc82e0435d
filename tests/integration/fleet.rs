//! `/fleet/v1/clusters`.

use lab::fixtures::{labelled_secret, merged};
use lab::{Client, Proxy, Scripted, until};
use serde_json::{Value, json};

use crate::support::*;

async fn names(client: &Client, query: &str) -> Vec<String> {
    let list = client.get(&format!("/fleet/v1/clusters{query}")).await.ok().json();
    let name = |item: &Value| item["id"].as_str().unwrap().rsplit('/').next().unwrap().into();
    list["items"].as_array().unwrap().iter().map(name).collect()
}

#[tokio::test]
async fn a_caller_sees_the_clusters_that_it_may_use_and_nothing_of_the_others() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    for (name, env) in [("a", "prod"), ("b", "dev"), ("hidden", "prod")] {
        let secret = labelled_secret(&tenant.ns, name, &server.kubeconfig());
        tenant.apply(&labelled(secret, &json!({"env": env}))).await;
    }
    let proxy = tenant.proxy().start().await;
    let caller =
        async |name, rules| proxy.anonymous().with_token(&tenant.caller(name, &rules).await);
    let client = caller("app", json!([may_use(&["a", "b", "absent"])])).await;

    assert_eq!(names(&client, "").await, ["a", "b"]);
    assert_eq!(names(&client.over_http1(), "?labelSelector=env%3Dprod").await, ["a"]);
    let reader = caller("reader", json!([rule(&["*"], &["get", "list"], &[])])).await;
    assert_eq!(names(&reader, "").await, [""; 0]);

    let one =
        async |name| client.get(&format!("/fleet/v1/clusters/{}", tenant.id("secret", name))).await;
    let status = proxy.healthy(&tenant.id("secret", "a")).await;
    assert_eq!(one("a").await.ok().json(), status);
    one("absent").await.refused(503, "UnknownCluster");
    let [real, unreal] =
        [one("hidden").await, one("unreal").await].map(|a| a.refused(403, "Forbidden"));
    assert_eq!(real.replace("hidden", "unreal"), unreal);
    proxy.anonymous().get("/fleet/v1/clusters").await.refused(401, "Unauthenticated");
}

#[tokio::test]
async fn a_request_that_it_cannot_honour_is_refused() {
    let (proxy, _) = proxy_for(&Scripted::plain().await, json!({})).await;
    let client = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
    for query in ["labelSelector=env:prod", "labelSelector=a&labelSelector=b"] {
        let answer = client.get(&format!("/fleet/v1/clusters?{query}")).await;
        assert_contains(answer.refused(400, "BadRequest"), "labelSelector");
    }
    client.call("DELETE", &format!("/fleet/v1/clusters/{ONLY}")).await.refused(400, "BadRequest");
    client
        .get("/fleet/v1/clusters")
        .header("impersonate-user", "ann")
        .await
        .refused(403, "Forbidden");
    client.get("/fleet/v2/clusters").await.refused(400, "MissingClusterPrefix");
}

#[tokio::test]
async fn unread_lists_count_against_their_caller_until_they_stall() {
    let large = json!({"k": "x".repeat(50_000)});
    let entry = |n| json!({"name": format!("c{n}"), "path": "absent", "labels": large});
    let settings = json!({
        "sources": {"file": Vec::from_iter((0..10).map(entry))},
        "limits": {"maxFleetRequestsPerCaller": 1},
    });
    let start = async |stall| {
        let proxy = proxy()
            .with(&merged(settings.clone(), &json!({"timeouts": {"stall": stall}})))
            .start()
            .await;
        let client = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
        let unread = client.get("/fleet/v1/clusters").open().await.ok();
        (proxy, client, unread)
    };
    let (_proxy, client, _unread) = start("1h").await;
    client.get("/fleet/v1/clusters").await.refused(429, "TooManyRequests");

    let (_proxy, client, unread) = start("1s").await;
    until("the place to be free", async || {
        client.get("/fleet/v1/clusters").open().await.reply.status() == 200
    })
    .await;
    assert!(unread.finish().await.is_err());
}
