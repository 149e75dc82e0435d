//! `/fleet/v1/clusters?watch=true`.

use lab::fixtures::{labelled_secret, object};
use lab::{Action, Client, Interceptor, Proxy, Scripted, Stream, until};
use serde_json::{Value, json};

use crate::support::*;

const WATCH_FLEET: &str = "/fleet/v1/clusters?watch=true";

/// Rounds and cached reviews are so short that a test need not wait for them.
fn quick_rounds() -> Value {
    json!({
        "authentication": {"tokenReview": {"cacheAcceptedFor": "200ms"}},
        "authorization": {"recheckInterval": "200ms", "cacheAllowedFor": "200ms", "cacheDeniedFor": "200ms"},
    })
}

/// With no rounds, only an announced change can cause an event.
fn no_rounds() -> Value {
    json!({"authorization": {"recheckInterval": "2h"}})
}

async fn watch(client: &Client, query: &str) -> Stream {
    client.get(&format!("{WATCH_FLEET}{query}")).open().await.ok()
}

fn summary(event: &Value) -> String {
    let name = event["object"]["id"].as_str().unwrap_or_default().rsplit('/').next().unwrap();
    format!("{} {name}", event["type"].as_str().unwrap()).trim_end().into()
}

/// The next event that is not a change of health, which comes at a time of its own.
async fn next(watch: &mut Stream) -> Value {
    loop {
        let event = watch.event().await.expect("the watch has ended");
        assert!(!event.to_string().contains("hidden"), "{event}");
        if event["type"] != "MODIFIED" {
            return event;
        }
    }
}

async fn enrol(tenant: &Tenant, server: &Scripted, name: &str, env: &str) {
    let secret = labelled_secret(&tenant.ns, name, &server.kubeconfig());
    tenant.apply(&labelled(secret, &json!({"env": env}))).await;
}

#[tokio::test]
async fn a_caller_hears_of_the_clusters_that_it_may_use_and_nothing_of_the_others() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    for name in ["a", "hidden-first"] {
        enrol(&tenant, &server, name, "prod").await;
    }
    let proxy = tenant.proxy().with(&no_rounds()).start().await;
    let token = tenant.caller("app", &json!([may_use(&["a", "b", "c"])])).await;
    let client = proxy.anonymous().with_token(&token);
    let mut status = proxy.healthy(&tenant.id("secret", "a")).await;
    let mut watches = [
        watch(&client, "&labelSelector=env%3Dprod&sendInitialEvents=true").await,
        watch(&client.over_http1(), "&labelSelector=env%3Dprod&allowWatchBookmarks=true").await,
    ];

    status["apiVersion"] = "fleetgate.dev/v1".into();
    status["kind"] = "ClusterStatus".into();
    for watch in &mut watches {
        assert_eq!(next(watch).await, json!({"type": "ADDED", "object": status}));
        let bookmark = next(watch).await;
        assert_eq!(bookmark["type"], "BOOKMARK");
        assert_eq!(
            bookmark["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
            "true"
        );
    }
    let mut expect = async |expected| {
        for watch in &mut watches {
            let event = next(watch).await;
            assert_eq!(summary(&event), expected);
            assert_eq!(event["object"]["labels"]["env"], "prod");
        }
    };
    enrol(&tenant, &server, "hidden-later", "prod").await;
    enrol(&tenant, &server, "c", "dev").await;
    proxy.healthy(&tenant.id("secret", "hidden-later")).await;
    enrol(&tenant, &server, "b", "prod").await;
    expect("ADDED b").await;
    enrol(&tenant, &server, "c", "prod").await;
    expect("ADDED c").await;
    enrol(&tenant, &server, "b", "dev").await;
    expect("DELETED b").await;
    tenant.unenrol("hidden-first").await;
    tenant.unenrol("a").await;
    expect("DELETED a").await;
}

#[tokio::test]
async fn a_change_of_health_is_one_event_and_a_probe_that_finds_none_is_none() {
    let server = Scripted::plain().await;
    let (proxy, _) = proxy_for(&server, json!({"health": {"interval": "100ms"}})).await;
    proxy.healthy(ONLY).await;
    let mut watch = watch(&proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN), "").await;
    let mut last = watch.event().await.unwrap();
    assert_eq!(summary(&last), "ADDED only");
    for (code, state) in [(500, "unhealthy"), (200, "healthy")] {
        let probes = server.received().len();
        until("more probes", async || server.received().len() > probes + 3).await;
        server.answer_probes(code, "ok");
        while last["object"]["state"] != state {
            let event = watch.event().await.unwrap();
            assert_eq!(summary(&event), "MODIFIED only");
            assert_ne!(event["object"], last["object"]);
            last = event;
        }
    }
}

#[tokio::test]
async fn a_grant_adds_and_deletes_a_cluster_and_a_dead_token_ends_the_watch() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    let server = Scripted::plain().await;
    enrol(&tenant, &server, "a", "prod").await;
    let proxy = tenant.proxy().with(&quick_rounds()).start().await;
    let client = proxy.anonymous().with_token(&tenant.caller("app", &json!([])).await);
    let mut watch = watch(&client, "").await;

    let binding =
        management.grant(&tenant.ns, &tenant.user("app"), &json!([may_use(&["a"])])).await;
    assert_eq!(summary(&next(&mut watch).await), "ADDED a");
    tenant.delete(&binding).await;
    assert_eq!(summary(&next(&mut watch).await), "DELETED a");

    tenant.delete(&object("v1", "ServiceAccount", &tenant.ns, "app")).await;
    let error = watch.event().await.unwrap();
    assert_eq!((&error["type"], &error["object"]["code"]), (&json!("ERROR"), &json!(401)));
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn a_source_that_goes_down_ends_the_watch_with_an_error_and_deletes_nothing() {
    let tenant = Tenant::new().await;
    enrol(&tenant, &Scripted::plain().await, "a", "prod").await;
    let interceptor = Interceptor::before(&tenant.fleet.management).await;
    let settings = json!({"management": {"watchTimeout": "1s"}});
    let proxy =
        tenant.proxy().through(&interceptor).with(&quick_rounds()).with(&settings).start().await;
    let client = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
    let mut watch = watch(&client, "").await;
    assert_eq!(summary(&next(&mut watch).await), "ADDED a");

    interceptor.set(
        |call| {
            if call.path.contains("/secrets") { Action::Fail(403) } else { Action::Pass }
        },
    );
    let error = next(&mut watch).await;
    assert_eq!(error["type"], "ERROR");
    assert_contains(&error["object"]["message"], "clusters may be missing");
    client.get(WATCH_FLEET).await.refused(503, "NotReady");
}

#[tokio::test]
async fn a_reader_that_falls_behind_more_changes_than_are_kept_still_ends_up_with_each_cluster() {
    const CLUSTERS: usize = 1500;
    let entry =
        |n| json!({"name": format!("c{n}"), "path": "shared", "labels": {"k": "x".repeat(2000)}});
    let settings = json!({"sources": {"file": Vec::from_iter((0..CLUSTERS).map(entry))}});
    let proxy = proxy().with(&settings).with(&no_rounds()).start().await;
    let mut watch = watch(&proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN), "").await;
    // The first clusters are reported now, and the watch then waits for its reader.
    let first = watch.event().await.unwrap();

    proxy.folder().write("shared", "{");
    let has_changed = |status: &Value| status["message"] != first["object"]["message"];
    for n in [0, CLUSTERS - 1] {
        proxy.status_when(&format!("file/default/c{n}"), has_changed).await;
    }
    let mut changed = std::collections::HashSet::new();
    while changed.len() < CLUSTERS {
        let object = watch.event().await.unwrap()["object"].take();
        if has_changed(&object) {
            changed.insert(object["id"].to_string());
        }
    }
}

#[tokio::test]
async fn a_watch_ends_cleanly_at_its_timeout_and_at_a_shutdown() {
    let server = Scripted::plain().await;
    let (proxy, _) = proxy_for(&server, json!({"shutdown": {"timeout": "1h"}})).await;
    let client = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
    let endless = watch(&client, "").await;
    assert_contains(
        watch(&client, "&timeoutSeconds=1").await.finish().await.unwrap().text(),
        "ADDED",
    );
    proxy.process.terminate();
    assert_contains(endless.finish().await.unwrap().text(), "ADDED");
    assert!(proxy.process.exit().await.success());
}

#[tokio::test]
async fn watches_have_a_limit_of_their_own_and_bad_parameters_are_named() {
    let limits = json!({"limits": {"maxFleetWatchesPerCaller": 1, "maxFleetRequestsPerCaller": 1}});
    let (proxy, _) = proxy_for(&Scripted::plain().await, limits).await;
    let client = proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN);
    for query in ["resourceVersion=7", "timeoutSeconds=-1", "labelSelector=a:b", "watch=false"] {
        let message =
            client.get(&format!("{WATCH_FLEET}&{query}")).await.refused(400, "BadRequest");
        assert_contains(message, query.split('=').next().unwrap());
    }

    let open = watch(&client, "").await;
    let message = client.get(WATCH_FLEET).await.refused(429, "TooManyRequests");
    assert_contains(message, "limits.maxFleetWatchesPerCaller of 1");
    client.get("/fleet/v1/clusters?watch=false").await.ok();
    drop(open);
    until("the place to be free", async || {
        client.get(WATCH_FLEET).open().await.reply.status() == 200
    })
    .await;
}
