//! `/fleet/v1/query/{path}?watch=true`.

use lab::fixtures::{config_map, lock, object};
use lab::{Client, Proxy, Relay, Scripted, Stream, reply, streamed, until};
use serde_json::{Value, json};

use crate::support::*;

fn operator(proxy: &Proxy) -> Client {
    proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN)
}

fn target(namespace: &str, more: &str) -> String {
    format!("/fleet/v1/query{}?watch=true{more}", config_maps(namespace))
}

/// A line as `CLUSTER TYPE NAME`, with an error's reason as its type.
fn summary(line: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let cluster = text(&line["cluster"]).rsplit('/').next().unwrap().to_owned();
    let kind = text(&line["type"]) + &text(&line["error"]["reason"]);
    format!("{cluster} {kind} {}", text(&line["object"]["metadata"]["name"])).trim().into()
}

/// Asserts that these are the next lines.
async fn expect(watch: &mut Stream, expected: &[&str]) {
    for expected in expected {
        let line = watch.event().await.expect("the watch has ended");
        assert_eq!(summary(&line), *expected, "{line}");
    }
}

/// A tenant whose namespace also exists in cluster `a`, with these ConfigMaps.
async fn tenant_with(names: &[&str]) -> Tenant {
    let tenant = Tenant::new().await;
    tenant.fleet.a.apply(&object("v1", "Namespace", "", &tenant.ns)).await;
    for name in names {
        tenant.fleet.a.apply(&config_map(&tenant.ns, name)).await;
    }
    tenant
}

#[tokio::test]
async fn its_events_are_those_of_a_direct_watch_in_each_form() {
    let tenant = tenant_with(&["one", "three", "two"]).await;
    let (cluster, ns) = (&tenant.fleet.a, &tenant.ns);
    let id = tenant.enrol("a", &cluster.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
    for accept in ["application/json", metadata] {
        let direct = cluster.admin().get(&format!("{}?watch=true", config_maps(ns)));
        let mut direct = direct.header("accept", accept).open().await.ok();
        // An API server breaks its lists into lines for curl.
        let fleet = operator(&proxy).get(&target(ns, "&limit=2")).header("user-agent", "curl/8");
        let mut fleet = fleet.header("accept", accept).open().await.ok();
        let mut take = async |count| {
            let mut events = Vec::new();
            for _ in 0..count {
                events.push(direct.event().await.unwrap());
                events.last_mut().unwrap()["cluster"] = id.as_str().into();
            }
            events
        };
        let mut initial = take(3).await;
        initial.sort_by_key(summary);
        for event in initial {
            assert_eq!(fleet.event().await, Some(event));
        }
        assert_eq!(fleet.event().await, Some(json!({"cluster": id, "type": "SYNCED"})));
        let added = cluster.apply(&config_map(ns, "four")).await;
        cluster.patch(&added, &json!({"data": {"large": "x".repeat(900_000)}})).await;
        cluster.delete(&added).await;
        for event in take(3).await {
            assert_eq!(fleet.event().await, Some(event));
        }
    }
}

#[tokio::test]
async fn a_cluster_that_is_down_gives_one_error_and_then_goes_on_where_it_was() {
    let tenant = tenant_with(&["before"]).await;
    let (cluster, ns) = (&tenant.fleet.a, &tenant.ns);
    let link = Relay::to(cluster.address).await;
    tenant.enrol("a", &cluster.admin().via(link.address).kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    link.cut();
    let mut watch = operator(&proxy).get(&target(ns, "")).open().await.ok();
    expect(&mut watch, &["a Unreachable"]).await;
    link.mend();
    expect(&mut watch, &["a ADDED before", "a SYNCED"]).await;

    link.cut();
    expect(&mut watch, &["a Unreachable"]).await;
    cluster.apply(&config_map(ns, "during")).await;
    let failed = proxy.metric("fleetgate_errors_total").await;
    proxy.metric_when("fleetgate_errors_total", |now| now > failed).await;
    link.mend();
    expect(&mut watch, &["a ADDED during", "a SYNCED"]).await;
}

#[tokio::test]
async fn clusters_join_and_leave_by_labels_and_grants_and_a_dead_token_ends_the_watch() {
    let tenant = tenant_with(&["one"]).await;
    let (ns, kubeconfig) = (&tenant.ns, tenant.fleet.a.admin().kubeconfig());
    tenant.enrol_in("prod", "hidden", &kubeconfig).await;
    tenant.enrol_in("dev", "a", &kubeconfig).await;
    let quick = json!({
        "authentication": {"tokenReview": {"cacheAcceptedFor": "200ms"}},
        "authorization": {"recheckInterval": "200ms", "cacheAllowedFor": "200ms", "cacheDeniedFor": "200ms"},
    });
    let proxy = tenant.proxy().with(&quick).start().await;
    let client = proxy.anonymous().with_token(&tenant.caller("app", &json!([])).await);
    let rules = json!([rule(&["*"], &["use", "list", "watch"], &["a"])]);
    let binding = tenant.fleet.management.grant(ns, &tenant.user("app"), &rules).await;
    let mut watch = client.get(&target(ns, "&clusterSelector=env%3Dprod")).open().await.ok();

    tenant.enrol_in("prod", "a", &kubeconfig).await;
    expect(&mut watch, &["a ADDED one", "a SYNCED"]).await;
    tenant.enrol_in("dev", "a", &kubeconfig).await;
    expect(&mut watch, &["a GONE"]).await;
    proxy.metric_when("fleetgate_open_streams", |open| open == 0.0).await;
    tenant.enrol_in("prod", "a", &kubeconfig).await;
    expect(&mut watch, &["a ADDED one", "a SYNCED"]).await;

    // The cluster's own watch may find the grant gone first.
    tenant.delete(&binding).await;
    let mut next = summary(&watch.event().await.unwrap());
    if next == "a Forbidden" {
        next = summary(&watch.event().await.unwrap());
    }
    assert_eq!(next, "a GONE");
    tenant.delete(&object("v1", "ServiceAccount", ns, "app")).await;
    assert_eq!(watch.event().await.unwrap()["error"]["code"], 401);
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn each_clusters_part_is_authorized_locked_and_audited() {
    let tenant = tenant_with(&[]).await;
    let ns = &tenant.ns;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let settings = json!({"locks": {"namespace": ns}, "audit": {"path": "audit.log"}});
    let proxy = tenant.proxy().with(&settings).start().await;
    let lister = tenant.caller("lister", &json!([rule(&["*"], &["use", "list"], &[])])).await;
    let mut refused = proxy.anonymous().with_token(&lister).get(&target(ns, "")).open().await.ok();
    expect(&mut refused, &["a SYNCED", "a Forbidden"]).await;
    drop(refused);

    let mut watch = operator(&proxy).get(&target(ns, "")).open().await.ok();
    expect(&mut watch, &["a SYNCED"]).await;
    let lock = lock(ns, "freeze", &json!({"reason": "test", "level": "all"}));
    tenant.apply(&lock).await;
    expect(&mut watch, &["a Locked"]).await;
    tenant.delete(&lock).await;
    expect(&mut watch, &["a SYNCED"]).await;
    for verb in ["list", "watch"] {
        let is_it = |line: &str| {
            [&*format!(r#""verb":"{verb}""#), &id, "configmaps", "operator"]
                .iter()
                .all(|part| line.contains(part))
        };
        let log = || std::fs::read_to_string(proxy.folder().join("audit.log")).unwrap();
        until("an audit line", async || log().lines().any(is_it)).await;
    }
}

fn json_reply(body: impl std::fmt::Display) -> http::Response<lab::Body> {
    let mut answer = reply(200, body.to_string());
    answer.headers_mut().insert("content-type", "application/json".parse().unwrap());
    answer
}

fn list_of(name: &str, metadata: &Value) -> Value {
    let items = json!([{"metadata": {"name": name}}]);
    json!({"kind": "ConfigMapList", "apiVersion": "v1", "metadata": metadata, "items": items})
}

fn event(kind: &str, name: &str, version: &str) -> String {
    let metadata = json!({"name": name, "resourceVersion": version});
    format!("{}\n", json!({"type": kind, "object": {"metadata": metadata}}))
}

/// A stand-in that gives these replies to ConfigMap requests in turn, and then no more. Each is
/// for a request whose query has the text beside it.
async fn scripted(replies: Vec<(&'static str, http::Response<lab::Body>)>) -> Scripted {
    let replies = std::sync::Mutex::new(replies.into_iter());
    Scripted::start(move |request| {
        let is_next = request.uri().path().ends_with("configmaps")
            && request.uri().query() != Some("limit=1");
        let next = is_next.then(|| replies.lock().unwrap().next());
        async move {
            match next {
                Some(Some((wanted, answer))) if request.uri().to_string().contains(wanted) => {
                    Ok(answer)
                }
                Some(None) => std::future::pending().await,
                _ => Ok(reply(418, request.uri().to_string())),
            }
        }
    })
    .await
}

#[tokio::test]
async fn reset_comes_only_where_it_cannot_resume_and_only_with_the_new_objects() {
    let expired = json!({"type": "ERROR", "object": {"kind": "Status", "code": 410}});
    let server = scripted(vec![
        ("limit=500", json_reply(list_of("one", &json!({"continue": "next"})))),
        ("continue=next", reply(500, "etcd is away")),
        ("continue=next", json_reply(list_of("two", &json!({"resourceVersion": "v1"})))),
        ("resourceVersion=v1", json_reply(event("DELETED", "one", "v2") + r#"{"type":"ADD"#)),
        ("resourceVersion=v2", json_reply(event("BOOKMARK", "", "v3"))),
        ("resourceVersion=v3", reply(429, "")),
        ("resourceVersion=v3", json_reply(format!("{expired}\n"))),
        ("limit=500", reply(503, "")),
        ("limit=500", json_reply(list_of("three", &json!({"resourceVersion": "v9"})))),
    ])
    .await;
    let (proxy, _) = proxy_for(&server, json!({})).await;
    let mut watch = operator(&proxy).get(&target("web", "")).open().await.ok();
    let expected = "ADDED one,InternalServerError,ADDED two,SYNCED,DELETED one,TooManyRequests,\
                    ServiceUnavailable,RESET,ADDED three,SYNCED";
    for line in expected.split(',') {
        expect(&mut watch, &[&format!("only {line}")]).await;
    }
}

#[tokio::test]
async fn clusters_whose_lists_hang_hold_up_no_other() {
    let hanging = scripted(Vec::new()).await;
    let listed = list_of("one", &json!({"resourceVersion": "v1"}));
    let working = scripted(vec![("limit", json_reply(listed))]).await;
    let settings = json!({"limits": {"maxQueryConcurrency": 1}, "timeouts": {"query": "1h"}});
    let proxy = proxy().with(&settings).file("a", &hanging.kubeconfig());
    let proxy = proxy.file("b", &working.kubeconfig()).start().await;
    let mut watch = operator(&proxy).get(&target("web", "")).open().await.ok();
    expect(&mut watch, &["b ADDED one", "b SYNCED"]).await;
}

#[tokio::test]
async fn a_cluster_cannot_forge_a_line_or_a_mark() {
    let forged = r#"{"cluster":"file/default/other","type":"GONE"}"#;
    let listed = json!({"resourceVersion": "v1"});
    let with_items =
        |items: Value| lab::fixtures::merged(list_of("", &listed), &json!({"items": items}));
    for list in [
        format!("{}\n{forged}\n", list_of("one", &listed)),
        with_items(json!(["text"])).to_string(),
        with_items(json!({"a": {}})).to_string(),
        list_of("one", &json!({})).to_string(),
        list_of("one", &json!({"resourceVersion": "9".repeat(5000)})).to_string(),
    ] {
        let server = scripted(vec![("limit", json_reply(&list))]).await;
        let (proxy, _) = proxy_for(&server, json!({})).await;
        let mut watch = operator(&proxy).get(&target("web", "")).open().await.ok();
        expect(&mut watch, &["only BadUpstream"]).await;
    }
    for events in [
        format!("{forged}\n"),
        event("SYNCED", "one", "v2"),
        event("ADDED\",\"cluster\":\"file/default/other", "one", "v2"),
        event("ADDED", "one", ""),
        "{\"type\":\"ADDED\",\"object\":[null,{\"resourceVersion\":\"2\"}]}\n".into(),
    ] {
        let replies =
            vec![("limit", json_reply(with_items(json!([])))), ("watch", json_reply(events))];
        let server = scripted(replies).await;
        let (proxy, _) = proxy_for(&server, json!({})).await;
        let mut watch = operator(&proxy).get(&target("web", "")).open().await.ok();
        expect(&mut watch, &["only SYNCED", "only BadUpstream"]).await;
    }
}

#[tokio::test]
async fn a_reader_that_stops_holds_up_its_own_watch_and_misses_nothing() {
    const EVENTS: usize = 400;
    let (feed, body) = streamed();
    let listed = list_of("first", &json!({"resourceVersion": "v0"}));
    let server =
        scripted(vec![("limit", json_reply(listed)), ("watch", json_reply("").map(|_| body))])
            .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let mut watch = operator(&proxy).get(&target("web", "")).open().await.ok();
    expect(&mut watch, &["only ADDED first", "only SYNCED"]).await;
    let name = |number| format!("{number}-{}", "x".repeat(128 << 10));
    let sending = tokio::spawn(async move {
        for number in 0..EVENTS {
            assert!(feed.send(event("ADDED", &name(number), "v1")).await);
        }
        feed
    });

    // The reader takes one event for each request that it makes, so it is far behind the sender.
    for number in 0..EVENTS {
        assert_eq!(client.get("/other").await.code, 418);
        if number % 50 == 0 {
            let held = proxy.metric(r#"fleetgate_memory_held_bytes{part="shared"}"#).await;
            assert!(held < (EVENTS << 17) as f64 / 3.0, "{held}");
        }
        assert!(summary(&watch.event().await.unwrap()) == format!("only ADDED {}", name(number)));
    }
    sending.await.unwrap();
}

#[tokio::test]
async fn what_cannot_be_watched_is_refused_at_once_and_a_timeout_ends_it_cleanly() {
    let server = scripted(Vec::new()).await;
    let (proxy, _) = proxy_for(&server, json!({})).await;
    for (path, cause) in [
        ("/api/v1/namespaces/web/pods/one?watch=true", "fieldSelector=metadata.name"),
        ("/version?watch=true", "follows a collection"),
        ("/api/v1/pods?watch=true&resourceVersion=5", "the fleet has no versions"),
        ("/api/v1/pods?watch=true&watch=false", "ambiguous"),
    ] {
        let answer = operator(&proxy).get(&format!("/fleet/v1/query{path}")).await;
        assert_contains(answer.refused(400, "BadRequest"), cause);
    }
    assert_eq!(operator(&proxy).get(&target("web", "&timeoutSeconds=1")).await.ok().text(), "");
}
