//! Host routing, and requests that come back to the proxy.

use lab::fixtures::config_map;
use lab::{Proxy, Scripted, eventually, reply};
use serde_json::json;

use crate::support::*;

async fn host_of(proxy: &Proxy, id: &str) -> String {
    proxy.healthy(id).await["host"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_host_leads_to_its_cluster_alone_over_both_protocols() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let b = &tenant.fleet.b;
    let id = tenant.enrol("eu.prod", &a.admin().kubeconfig()).await;
    let other = tenant.enrol("other", &b.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&host_routing()).start().await;
    let host = host_of(&proxy, &id).await;
    let ns = a.namespace("hosts").await;
    assert!(host.starts_with("eu-prod-") && host.ends_with(".clusters.test"), "{host}");

    let client = proxy.client(&tenant.caller("app", &everything()).await, &id);
    let clients = [
        client.at_host(&host),
        client.over_http1().at_host(&format!("{}.:8443", host.to_uppercase())),
    ];
    for (name, client) in ["one", "two"].into_iter().zip(&clients) {
        let written = client.post(&config_maps(&ns), &config_map(&ns, name)).await.ok();
        assert_eq!(written.header("fleetgate-cluster"), Some(&*id));
        a.admin().get(&format!("{}/{name}", config_maps(&ns))).await.ok();
        // With host routing the whole path goes to the host's cluster, even if it names another.
        let nested = client.get(&format!("/clusters/{other}/api")).await;
        assert_eq!((nested.code, nested.header("fleetgate-cluster")), (404, Some(&*id)));
    }
    let stale = clients[0].get("/openapi/v3/api/v1?hash=stale").await;
    assert!(stale.header("location").unwrap().starts_with("/openapi/v3/api/v1?hash="));
}

#[tokio::test]
async fn an_unknown_host_and_a_forbidden_one_get_the_same_answer() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let proxy = tenant.proxy().with(&host_routing()).start().await;
    let host = host_of(&proxy, &id).await;
    let stranger = proxy.client(&tenant.caller("stranger", &json!([])).await, &id);

    let forbidden = stranger.at_host(&host).get("/api").await;
    assert!(!forbidden.refused(403, "Forbidden").contains(&id));
    for unknown in [&format!("x{host}"), "a.b.clusters.test", "_.clusters.test"] {
        let answer = stranger.at_host(unknown).get("/api").await;
        assert_eq!((&answer.headers, &answer.body), (&forbidden.headers, &forbidden.body));
        proxy.anonymous().at_host(unknown).get("/api").await.refused(401, "Unauthenticated");
    }
    let user =
        proxy.client(&tenant.caller("user", &json!([may_use(&[])])).await, &id).at_host(&host);
    user.get("/api").await.ok();
    assert_contains(user.get("/api/v1/pods").await.refused(403, "Forbidden"), "resources: [pods]");

    tenant.unenrol("c").await;
    proxy.status_when(&id, |status| status.is_null()).await;
    user.get("/api").await.refused(403, "Forbidden");
}

#[tokio::test]
async fn under_a_host_no_redirect_leads_to_another() {
    let server = Scripted::start(async |request| {
        let mut redirect = reply(302, "");
        redirect.headers_mut().insert("location", request.headers()["x-to"].clone());
        Ok(redirect)
    })
    .await;
    let (proxy, client) = proxy_for(&server, host_routing()).await;
    let client = client.at_host(&host_of(&proxy, ONLY).await);
    let own = server.client().url();
    for location in [
        &format!("{own}//other.example/"),
        "/.//other.example",
        "/\\other.example",
        "/\t/other.example",
    ] {
        client.get("/a").header("x-to", location).await.refused(502, "BadUpstream");
    }
    assert_eq!(client.get("/a").header("x-to", &own).await.header("location"), Some("/"));
}

#[tokio::test]
async fn a_request_that_comes_back_to_any_replica_is_refused_as_a_loop() {
    let server = Scripted::plain().await;
    let first = proxy().file("only", &server.kubeconfig()).path("back").start().await;
    let second = first.replica().await;
    for target in [&first, &second] {
        first.folder().write("back", target.operator(ONLY).kubeconfig().to_string());
        let is_loop = |status: &serde_json::Value| {
            status["server"] == target.operator(ONLY).url()
                && status["message"].to_string().contains("points at fleetgate itself")
        };
        assert_eq!(first.status_when("file/default/back", is_loop).await["state"], "invalid");
        let answer = first.operator("file/default/back").get("/api/v1/pods").await;
        assert_contains(answer.refused(502, "Loop"), "fleetgate.dev/ignore");
    }
    assert!(server.requests().is_empty());

    // A chain through another installation is not a loop.
    let outer = proxy().file("only", &first.operator(ONLY).kubeconfig()).start().await;
    eventually("a chain", async || outer.operator(ONLY).get("/api").await.success()).await;
    assert_eq!(server.last().values("via").len(), 2);
}

#[tokio::test]
async fn the_installation_id_and_not_the_certificate_says_what_is_a_loop() {
    let server = Scripted::plain().await;
    // These two proxies share an id but not a certificate, like replicas that started before and
    // after a certificate's renewal.
    let inner = proxy().file("only", &server.kubeconfig());
    let inner = inner.with(&json!({"installationId": "eu"})).start().await;
    let same = proxy().file("only", &inner.operator(ONLY).kubeconfig());
    let same = same.env("FLEETGATE_INSTALLATION_ID", "eu").start().await;
    same.operator(ONLY).get("/api").await.refused(502, "Loop");

    // This proxy has another id but shares the inner one's certificate, as installations with one
    // wildcard certificate do.
    let other = proxy().file("only", &inner.operator(ONLY).kubeconfig());
    for file in ["tls.crt", "tls.key"] {
        other.folder.write(file, std::fs::read(inner.folder().join(file)).unwrap());
    }
    let other = other.with(&json!({"installationId": "us"})).start().await;
    inner.operator(ONLY).via(other.address).get("/api").await.ok();
}
