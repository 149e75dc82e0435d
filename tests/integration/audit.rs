//! The audit log.

use lab::fixtures::{merged, object};
use lab::{Proxy, Scripted, eventually};
use serde_json::{Value, json};

use crate::support::{Tenant, may_use, proxy, proxy_for, rule};

async fn lines(proxy: &Proxy, count: usize) -> Vec<Value> {
    eventually("audit lines", async || {
        let log = std::fs::read_to_string(proxy.folder().join("audit.log")).unwrap_or_default();
        let lines: Vec<Value> =
            log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        if lines.len() == count { Ok(lines) } else { Err(log) }
    })
    .await
}

#[track_caller]
fn assert_has(line: &Value, fields: &Value) {
    assert_eq!(merged(merged(json!({}), line), fields), merged(json!({}), line));
}

#[tokio::test]
async fn it_records_who_did_what_and_who_was_refused() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&json!({"audit": {"path": "audit.log"}})).start().await;
    let rules = json!([
        may_use(&[]),
        rule(&["configmaps", "users"], &["get", "watch", "impersonate"], &[])
    ]);
    tenant.caller("app", &rules).await;
    let spec = json!({"spec": {"serviceAccountName": "app", "containers": [{"name": "c", "image": "none"}]}});
    tenant.apply(&merged(object("v1", "Pod", &tenant.ns, "app-1"), &spec)).await;
    let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": "app-1"}});
    let client = proxy.client(&tenant.fleet.management.token(&tenant.ns, "app", &bound).await, &id);

    let read = client
        .get("/api/v1/namespaces/default/configmaps/a%0Ab")
        .header("impersonate-user", "ann")
        .await;
    let line = lines(&proxy, 1).await.remove(0);
    assert_has(
        &line,
        &json!({
            "stage": "finished", "user": tenant.user("app"), "pod": "app-1", "impersonatedUser": "ann", "cluster": id,
            "verb": "get", "resource": "configmaps", "namespace": "default", "name": "a\nb", "code": 403, "reason": null,
            "auditId": read.header("audit-id").unwrap(), "sourceIp": "127.0.0.1",
        }),
    );
    assert!(
        line["time"].is_string()
            && line["replica"].is_string()
            && line["durationMs"].as_f64() > Some(0.0)
    );

    client.get("/api/v1/secrets").await.refused(403, "Forbidden");
    assert_has(
        &lines(&proxy, 2).await[1],
        &json!({"pod": "app-1", "verb": "list", "code": 403, "reason": "Forbidden"}),
    );
    proxy.anonymous().cluster(&id).get("/api").await.refused(401, "Unauthenticated");
    assert_has(&lines(&proxy, 3).await[2], &json!({"user": null, "cluster": id, "code": 401}));

    let watch = client.get("/api/v1/configmaps?watch=1").open().await.ok();
    assert_has(
        &lines(&proxy, 4).await[3],
        &json!({"stage": "started", "verb": "watch", "code": 200}),
    );
    std::fs::rename(proxy.folder().join("audit.log"), proxy.folder().join("rotated.log")).unwrap();
    drop(watch);
    assert_has(&lines(&proxy, 1).await[0], &json!({"stage": "finished", "verb": "watch"}));
}

#[tokio::test]
async fn a_line_has_the_agent_the_sizes_and_the_trace_but_never_a_querys_values() {
    let server = Scripted::start(async |request| {
        http_body_util::BodyExt::collect(request.into_body()).await.unwrap();
        Ok(lab::reply(200, "x".repeat(5000)))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({"audit": {"path": "audit.log"}})).await;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

    let write = client.call("POST", "/api/v1/namespaces?fieldManager=hunter2").body("x".repeat(70));
    write.header("user-agent", "helm/3 \"x\"").header("traceparent", trace).await.ok();
    assert_has(
        &lines(&proxy, 1).await[0],
        &json!({"userAgent": "helm/3 \"x\"", "traceparent": trace, "requestBytes": 70, "responseBytes": 5000, "path": null}),
    );
    client.get("/logs/a?token=hunter2").header("traceparent", "hunter2").await.ok();
    let lines = lines(&proxy, 2).await;
    assert_has(&lines[1], &json!({"path": "/logs/a", "traceparent": null, "requestBytes": 0}));
    assert!(!json!(lines).to_string().contains("hunter2"));
}

#[tokio::test]
async fn a_sink_that_takes_nothing_stalls_no_request_and_its_drops_are_counted() {
    let builder = proxy().file("only", &Scripted::plain().await.kubeconfig());
    let pipe = std::process::Command::new("mkfifo").arg(builder.folder.join("pipe")).status();
    assert!(pipe.unwrap().success());
    let proxy = builder.with(&json!({"audit": {"path": "pipe", "queue": 10}})).start().await;
    let client = proxy.operator(crate::support::ONLY);
    for _ in 0..500 {
        client.get("/api").await.ok();
    }
    assert!(proxy.metric("fleetgate_audit_dropped_total").await > 400.0);
}

#[tokio::test]
async fn nothing_is_lost_at_shutdown() {
    let (proxy, client) =
        proxy_for(&Scripted::plain().await, json!({"audit": {"path": "audit.log"}})).await;
    futures_util::future::join_all((0..300).map(|_| client.get("/api").into_future())).await;
    proxy.process.terminate();
    proxy.process.exit().await;
    lines(&proxy, 300).await;
}

#[tokio::test]
async fn the_level_decides_which_requests_are_logged() {
    let server = Scripted::plain().await;
    for (audit, logged) in [
        (json!({"path": "audit.log"}), &["list", "create"][..]),
        (json!({"path": "audit.log", "level": "changes"}), &["create"]),
        (json!({"path": "audit.log", "level": "off"}), &[]),
        // Helm turns a bare `off` into this.
        (json!({"path": "audit.log", "level": false}), &[]),
    ] {
        let (proxy, client) = proxy_for(&server, json!({"audit": audit})).await;
        client.get("/api/v1/pods").await.ok();
        client.post("/api/v1/namespaces", &json!({})).await.ok();
        proxy.stop().await;
        let lines = lines(&proxy, logged.len()).await;
        assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["verb"])), logged, "{audit}");
    }
}

#[tokio::test]
async fn refused_requests_cannot_crowd_out_changes() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let settings = json!({"audit": {"path": "audit.log", "level": "changes"}});
    let proxy = tenant.proxy().with(&settings).start().await;
    let stranger = proxy.client(&tenant.caller("stranger", &json!([])).await, &id);
    let began = std::time::Instant::now();
    for _ in 0..300 {
        stranger.call("DELETE", "/api/v1/nodes/a").await.refused(403, "Forbidden");
        proxy.operator(&id).post("/api/v1/nodes", &json!({})).await.ok();
    }
    let seconds = began.elapsed().as_secs() as usize + 2;
    proxy.stop().await;
    let log = std::fs::read_to_string(proxy.folder().join("audit.log")).unwrap();
    assert_eq!(log.matches(r#""verb":"create""#).count(), 300);
    assert!((20..=20 * seconds).contains(&log.matches(r#""verb":"delete""#).count()), "{log}");
}
