//! A credential that the cluster refuses, and a Secret that turns bad.

use futures_util::future::join_all;
use lab::fixtures::{sveltos_cluster, sveltos_secret};
use lab::{Scripted, eventually, reply, until};
use serde_json::json;

use crate::support::{ONLY, Tenant, WATCH, assert_contains, proxy_for};

#[tokio::test]
async fn a_thousand_401s_cause_one_read_and_then_fail_fast_until_the_secret_is_mended() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let client = proxy.operator(&id);
    proxy.healthy(&id).await;
    until("the first read to be audited", async || tenant.secret_reads() == 1).await;

    server.revoke(Scripted::TOKEN);
    for answer in join_all((0..1000).map(|_| client.get("/api/v1/pods").into_future())).await {
        assert_contains(answer.refused(502, "CredentialRejected"), &format!("{}/c", tenant.ns));
    }
    proxy.status_when(&id, |status| status["message"].to_string().contains("rejects every")).await;

    let sent = server.requests().len();
    for _ in 0..200 {
        client.get("/api/v1/pods").await.refused(502, "CredentialRejected");
    }
    client.get(WATCH).await.refused(429, "CredentialRejected");
    assert_eq!(server.requests().len(), sent, "a known-bad credential was sent");
    // Probes of the rejected credential back off, so two more take a while. They read no Secret.
    let probes = server.received().len();
    let began = std::time::Instant::now();
    until("two more tests", async || server.received().len() >= probes + 2).await;
    assert!(began.elapsed().as_secs_f64() > 0.5, "the probes hammer the cluster");
    assert_eq!(tenant.secret_reads(), 2);

    server.accept("mended");
    tenant.enrol("c", &server.kubeconfig_with("mended")).await;
    eventually("recovery", async || client.get("/api").await.success()).await;
}

#[tokio::test]
async fn a_rejected_credential_is_taken_back_if_the_cluster_accepts_it_again() {
    let server = Scripted::plain().await;
    let (proxy, client) = proxy_for(&server, json!({"upstream": {"refreshWait": 0}})).await;
    server.revoke(Scripted::TOKEN);
    client.get("/api").await.refused(502, "CredentialRejected");
    proxy.status_when(ONLY, |status| status["message"].to_string().contains("rejects every")).await;

    server.accept(Scripted::TOKEN);
    proxy.healthy(ONLY).await;
    client.get("/api").await.ok();
}

#[tokio::test]
async fn another_key_takes_over_at_once_and_health_says_so() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let keys: [(_, &dyn ToString); 2] = [
        ("kubeconfig", &server.kubeconfig()),
        ("re-kubeconfig", &server.kubeconfig_with("renewed")),
    ];
    server.accept("renewed");
    tenant.apply(&sveltos_secret(&tenant.ns, "c", &keys)).await;
    tenant
        .apply(&sveltos_cluster(&tenant.ns, "c", &json!({"kubeconfigKeyName": "kubeconfig"})))
        .await;
    let proxy = tenant
        .proxy()
        .with(&json!({"upstream": {"refreshWait": 0}, "health": {"interval": "200ms"}}))
        .start()
        .await;
    let id = tenant.id("sveltos", "c");
    assert_eq!(proxy.healthy(&id).await["credential"]["key"], "kubeconfig");

    server.revoke(Scripted::TOKEN);
    proxy.operator(&id).post("/api/v1/pods", &json!({})).await.ok();
    assert_contains(proxy.warning(&id, "FallbackKey").await, "the cluster rejected its credential");
    assert_eq!(proxy.healthy(&id).await["credential"]["key"], "re-kubeconfig");

    server.accept(Scripted::TOKEN);
    let back = proxy.status_when(&id, |status| status["credential"]["key"] == "kubeconfig").await;
    assert_eq!(back["warnings"], json!([]));
}

#[tokio::test]
async fn a_401_from_an_aggregated_api_or_a_workload_does_not_take_the_cluster_down() {
    let server = Scripted::start(async |request| {
        Ok(reply(if request.uri().path() == "/api/v1/pods" { 200 } else { 401 }, "theirs"))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({"upstream": {"refreshWait": "100ms"}})).await;

    let aggregated = client.get("/apis/metrics.k8s.io/v1beta1/nodes").await;
    assert_contains(aggregated.refused(502, "CredentialRejected"), "aggregated API");
    let log = client.get("/api/v1/namespaces/a/pods/p/log").await;
    assert_contains(log.refused(502, "CredentialRejected"), "kubelet answered 401");
    let workload = client.get("/api/v1/namespaces/a/services/s/proxy/login").await;
    assert_eq!((workload.code, workload.text()), (401, "theirs".into()));
    assert_eq!(server.requests().len(), 3, "the same credential was tried twice");

    until("the inquiry", async || {
        server.received().iter().any(|r| r.is_probe && r.target == "/api")
    })
    .await;
    client.get("/api/v1/pods").await.ok();
    proxy.healthy(ONLY).await;
}

#[tokio::test]
async fn a_body_too_large_to_keep_is_not_sent_again() {
    use http_body_util::BodyExt;
    let server = Scripted::start(async |request| {
        let _ = request.into_body().collect().await;
        Ok(reply(401, ""))
    })
    .await;
    for limits in [json!({"maxReplayBodySize": "1Ki"}), json!({"replayBudget": "1Ki"})] {
        let (_proxy, client) = proxy_for(&server, json!({"limits": limits})).await;
        let answer = client.post("/api/v1/pods", &json!("x".repeat(100_000))).await;
        assert_contains(answer.refused(502, "CredentialRejected"), "could not be kept");
    }
}

#[tokio::test]
async fn the_last_good_secret_serves_for_a_bounded_time_and_only_while_it_works() {
    let tenant = Tenant::new().await;
    for (name, keep) in [("bounded", "3s"), ("rejected", "1h")] {
        let (server, _feeds) = Scripted::streaming().await;
        let id = tenant.enrol(name, &server.kubeconfig()).await;
        let settings = json!({"upstream": {"keepLastGoodFor": keep, "refreshWait": 0}});
        let proxy = tenant.proxy().with(&settings).start().await;
        let mut watch = proxy.operator(&id).get(WATCH).open().await;

        tenant.enrol(name, &"clusters: {{ oops").await;
        if name == "rejected" {
            assert_contains(proxy.warning(&id, "LastGoodSecret").await, "it is not valid YAML");
            proxy.operator(&id).get("/api").open().await.ok();
            server.revoke(Scripted::TOKEN);
        } else {
            assert_eq!(watch.event().await, None);
        }
        until("access to end", async || {
            proxy.operator(&id).get("/api").open().await.reply.status() == 503
        })
        .await;
        assert_contains(&proxy.in_state(&id, "invalid").await["message"], "it is not valid YAML");
    }
}

#[tokio::test]
async fn another_secret_gets_no_help_from_the_last_good_one() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let naming = |name: &str| {
        sveltos_cluster(
            &tenant.ns,
            "c",
            &json!({"kubeconfigName": format!("{name}-sveltos-kubeconfig")}),
        )
    };
    tenant
        .apply(&sveltos_secret(&tenant.ns, "good", &[("kubeconfig", &server.kubeconfig())]))
        .await;
    tenant.apply(&sveltos_secret(&tenant.ns, "bad", &[("kubeconfig", &"junk")])).await;
    tenant.apply(&naming("good")).await;
    let proxy = tenant.proxy().start().await;
    let id = tenant.id("sveltos", "c");
    proxy.healthy(&id).await;

    // The first Secret must not serve as the last good one, because the proxy no longer follows it
    // and would miss its deletion.
    tenant.apply(&naming("bad")).await;
    proxy.in_state(&id, "invalid").await;
}
