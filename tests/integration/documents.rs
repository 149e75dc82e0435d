//! The document cache.

use std::sync::Arc;

use futures_util::future::join_all;
use lab::fixtures::{crd, kubeconfig};
use lab::{Answer, Call, Client, Cluster, Proxy, Scripted, eventually, reply, streamed, until};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

const DISCOVERY: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const V2: &str = "/openapi/v2";

async fn counts(proxy: &Proxy) -> [f64; 2] {
    let hits = proxy.metric("fleetgate_document_cache_hits_total").await;
    [hits, proxy.metric("fleetgate_document_cache_misses_total").await]
}

/// A stand-in that gives `body` under `etag` at any path, and 304 to that ETag.
async fn claiming(etag: &'static str, body: impl Into<String>) -> Scripted {
    let body: String = body.into();
    Scripted::start(move |request| {
        let is_current = request.headers().get("if-none-match").is_some_and(|given| given == etag);
        let body = if request.method() == "HEAD" { "" } else { &body };
        let mut answer = if is_current { reply(304, "") } else { reply(200, body.to_owned()) };
        answer.headers_mut().insert("etag", etag.parse().unwrap());
        std::future::ready(Ok(answer))
    })
    .await
}

fn validators(server: &Scripted) -> Vec<String> {
    server.requests().iter().map(|request| request.values("if-none-match").concat()).collect()
}

#[tokio::test]
async fn each_form_of_each_document_is_what_the_cluster_gives_and_a_new_crd_shows_at_once() {
    let cluster = Cluster::start().await;
    let proxy = proxy().file("only", &cluster.admin().kubeconfig()).start().await;
    let (direct, client) = (cluster.admin(), proxy.operator(ONLY));
    let protobuf = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";
    let mut forms = 0.0;
    for (path, accept) in [
        ("/api?timeout=32s", DISCOVERY),
        ("/apis", DISCOVERY),
        (V2, "application/json"),
        (V2, protobuf),
        ("/openapi/v3/api/v1", "application/json"),
        ("/openapi/v3/apis/apps/v1", "application/json"),
        ("/openapi/v3/apis/rbac.authorization.k8s.io/v1", "application/json"),
    ] {
        for encoding in ["identity", "gzip"] {
            let get = |client: &Client| {
                client.get(path).header("accept", accept).header("accept-encoding", encoding)
            };
            let expected = get(&direct).await.ok();
            let [miss, hit] = [get(&client).await.ok(), get(&client.over_http1()).await.ok()];
            assert_ne!(miss.header("audit-id"), hit.header("audit-id"));
            for answer in [miss, hit] {
                assert!(answer.body == expected.body, "{path} as {accept} in {encoding}");
                for name in ["content-type", "content-encoding", "etag", "cache-control", "vary"] {
                    assert!(
                        answer.headers.get_all(name) == expected.headers.get_all(name),
                        "{name} of {path}"
                    );
                }
            }
            forms += 1.0;
            assert_eq!(counts(&proxy).await, [forms, forms], "{path} as {accept} in {encoding}");
        }
    }

    let discover = |client: &Client| client.get("/apis").header("accept", DISCOVERY);
    let before = discover(&client).await.ok();
    let with_own_copy =
        || discover(&client).header("if-none-match", before.header("etag").unwrap());
    assert_eq!(with_own_copy().await.code, 304);
    cluster.install(&crd("example.com/v1/Widget", "Namespaced")).await;
    until("the cluster's own discovery", async || {
        discover(&direct).await.text().contains("widgets")
    })
    .await;
    assert_contains(discover(&client).await.ok().text(), "widgets");
    assert_contains(with_own_copy().await.ok().text(), "widgets");

    let schema = "/openapi/v3/apis/example.com/v1";
    eventually("the CRD's schema", async || client.get(schema).await.success()).await;
    let [hits, _] = counts(&proxy).await;
    assert_contains(client.get(schema).await.ok().text(), "Widget");
    assert_eq!(counts(&proxy).await[0], hits + 1.0);
    for _ in 0..2 {
        let moved = client.get(&format!("{schema}?hash=stale")).await;
        assert_eq!(moved.code, 301);
        assert_contains(
            moved.header("location").unwrap(),
            &format!("/clusters/{ONLY}{schema}?hash="),
        );
    }
}

#[tokio::test]
async fn a_caller_whom_the_cluster_refuses_gets_no_stored_body() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("a", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let client = proxy.operator(&id);
    client.get(V2).await.ok();

    // Only authenticated users may read the cluster's documents.
    let refused = client.get(V2).header("impersonate-user", "system:anonymous").await;
    assert_eq!((refused.code, &refused.json()["reason"]), (403, &json!("Forbidden")));
    assert_eq!(refused.header("fleetgate-error"), None);
    let stranger = tenant.caller("stranger", &json!([])).await;
    proxy.client(&stranger, &id).get(V2).await.refused(403, "Forbidden");
    assert_eq!(counts(&proxy).await, [0.0, 1.0]);
}

#[tokio::test]
async fn a_forged_etag_reaches_no_other_cluster_and_no_later_endpoint() {
    let (honest, forger) =
        tokio::join!(claiming("\"same\"", "honest"), claiming("\"same\"", "forged"));
    let builder = proxy().file("honest", &honest.kubeconfig()).file("forger", &forger.kubeconfig());
    let proxy = builder.start().await;
    let get = async |name: &str| {
        proxy.operator(&format!("file/default/{name}")).get(V2).await.ok().text()
    };
    for _ in 0..2 {
        assert_eq!([get("forger").await, get("honest").await], ["forged", "honest"]);
    }
    assert_eq!(counts(&proxy).await, [2.0, 2.0]);

    proxy.folder().write("forger", honest.kubeconfig().to_string());
    proxy
        .status_when("file/default/forger", |status| status["credential"]["rotatedAt"].is_string())
        .await;
    assert_eq!(get("forger").await, "honest");
}

#[tokio::test]
async fn like_clusters_cost_little_more_than_one() {
    let server = claiming("\"1\"", "x".repeat(1 << 20)).await;
    let names = Vec::from_iter((0..50).map(|number| format!("c{number}")));
    let builder =
        names.iter().fold(proxy(), |builder, name| builder.file(name, &server.kubeconfig()));
    let proxy = builder.start().await;
    for name in names.iter().chain(&names) {
        assert_eq!(
            proxy.operator(&format!("file/default/{name}")).get(V2).await.body.len(),
            1 << 20
        );
    }
    assert_eq!(counts(&proxy).await, [50.0, 50.0]);
    assert!(proxy.metric("fleetgate_document_cache_bytes").await < 1.1 * f64::from(1 << 20));
    assert_eq!(
        proxy.metric("fleetgate_document_cache_saved_bytes_total").await,
        f64::from(50 << 20)
    );
}

#[tokio::test]
async fn misses_at_once_make_one_download_and_each_waiter_needs_its_own_304() {
    let (feed, body) = streamed();
    let download = Arc::new(Mutex::new(Some(body)));
    let server = Scripted::start(move |request| {
        let mut answer = match request.headers().contains_key("if-none-match") {
            _ if request.headers().contains_key("impersonate-user") => reply(403, "refused"),
            true => reply(304, ""),
            false => reply(200, "").map(|_| download.lock().take().expect("a second download")),
        };
        answer.headers_mut().insert("etag", "\"1\"".parse().unwrap());
        std::future::ready(Ok(answer))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;

    let first = tokio::spawn(client.get(V2).into_future());
    proxy.metric_when("fleetgate_document_cache_misses_total", |misses| misses == 1.0).await;
    let waiters =
        (0..9).map(|_| client.get(V2)).chain([client.get(V2).header("impersonate-user", "u")]);
    let waiters = tokio::spawn(join_all(waiters.map(Call::into_future)));
    until("the waiters", async || proxy.admin("/callers").await.json()["total"]["requests"] == 11)
        .await;
    assert_eq!(server.requests().len(), 1);

    feed.send("document").await;
    drop(feed);
    assert_eq!(first.await.unwrap().text(), "document");
    let texts = Vec::from_iter(waiters.await.unwrap().iter().map(Answer::text));
    assert_eq!(texts, [&["document"; 9][..], &["refused"]].concat());
    assert_eq!(validators(&server), [&[""][..], &["\"1\""; 10]].concat());
}

#[tokio::test]
async fn a_download_that_never_ends_does_not_keep_the_others_from_theirs() {
    let (_feed, body) = streamed();
    let stuck = Arc::new(Mutex::new(Some(body)));
    let server = Scripted::start(move |_| {
        let mut answer = reply(200, "document").map(|whole| stuck.lock().take().unwrap_or(whole));
        answer.headers_mut().insert("etag", "\"1\"".parse().unwrap());
        std::future::ready(Ok(answer))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let _first = tokio::spawn(client.get(V2).into_future());
    proxy.metric_when("fleetgate_document_cache_misses_total", |misses| misses == 1.0).await;
    assert_eq!(client.get(V2).await.ok().text(), "document");
}

#[tokio::test]
async fn a_group_whose_api_service_the_credential_may_not_read_is_passed_on() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let token = cluster.token("default", &tenant.ns, &json!({})).await;
    let unprivileged = cluster.anonymous().with_token(&token).kubeconfig();
    let proxy = proxy().file("only", &unprivileged).start().await;
    for group in ["rbac.authorization.k8s.io", "apps"].repeat(2) {
        let path = format!("/openapi/v3/apis/{group}/v1");
        assert_contains(proxy.operator(ONLY).get(&path).await.ok().text(), group);
    }
    assert_eq!(counts(&proxy).await, [1.0, 1.0]);
}

#[tokio::test]
async fn what_could_differ_under_one_etag_bypasses_it() {
    let server = claiming("\"1\"", r#"{"kind": "APIService", "spec": {"service": {}}}"#).await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    let discover = || client.get("/apis").header("accept", DISCOVERY);
    client.get(V2).await.ok();
    discover().await.ok();
    server.forget();
    for _ in 0..2 {
        for call in [
            client.get("/openapi/v3/apis/metrics.k8s.io/v1beta1"),
            client.get("/openapi/v3/apis/undotted/v1"),
            client.get("/apis/metrics.k8s.io/v1beta1"),
            client.get("/apis"),
            client.get("/openapi/v2?pretty=true"),
            client.get("/openapi/v2?timeout=1s&other=1"),
            client.get(V2).header("range", "bytes=0-1"),
            client.get(V2).body("a body"),
            client.call("HEAD", V2),
            discover().header("user-agent", "curl/8.5.0"),
            discover().header("user-agent", "Mozilla/5.0"),
        ] {
            call.await.ok();
        }
    }
    assert_eq!(validators(&server), [""; 22]);
    assert_eq!(counts(&proxy).await, [0.0, 2.0]);

    let (_off, client) = proxy_for(&server, json!({"documentCache": {"enabled": false}})).await;
    client.get(V2).await.ok();
    client.get(V2).await.ok();
    assert_eq!(validators(&server), [""; 24]);
}

#[tokio::test]
async fn only_a_whole_reply_with_an_etag_that_fits_is_stored() {
    let server = Scripted::start(async |request| {
        let case = request.uri().query().unwrap().trim_start_matches("hash=");
        let mut answer =
            reply(200, if case == "large" { "x".repeat(600 << 10) } else { "x".into() });
        let headers = answer.headers_mut();
        headers
            .extend((case != "untagged").then(|| (http::header::ETAG, "\"1\"".parse().unwrap())));
        match case {
            "empty" => *answer.body_mut() = reply(200, "").into_body(),
            "private" => drop(headers.insert("cache-control", "no-store".parse().unwrap())),
            "cut" => {
                let (feed, body) = streamed();
                *answer.body_mut() = body;
                tokio::spawn(async { (feed.send("half").await, feed.reset().await) });
            }
            _ => {}
        }
        Ok(answer)
    })
    .await;
    let (_proxy, client) = proxy_for(&server, json!({"documentCache": {"maxSize": "1Mi"}})).await;
    for _ in 0..2 {
        for (case, length) in [("untagged", 1), ("empty", 0), ("private", 1), ("large", 600 << 10)]
        {
            assert_eq!(client.get(&format!("{V2}?hash={case}")).await.ok().body.len(), length);
        }
        let cut = client.get(&format!("{V2}?hash=cut")).try_answer().await;
        assert!(cut.is_err() || cut.is_ok_and(|answer| answer.code == 503));
    }
    assert!(validators(&server).iter().all(String::is_empty));
}

#[tokio::test]
async fn a_document_that_a_gateway_has_cut_and_ended_cleanly_is_not_kept() {
    let bodies = Mutex::new([r#"{"paths": {"/ap"#, r#"{"paths": {}}"#].into_iter());
    let server = Scripted::start(move |request| {
        let mut answer = match request.headers().contains_key("if-none-match") {
            true => reply(304, ""),
            false => reply(200, bodies.lock().next().unwrap()),
        };
        answer.headers_mut().insert("etag", "\"1\"".parse().unwrap());
        std::future::ready(Ok(answer))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    client.get(V2).await.ok();
    for _ in 0..2 {
        assert_eq!(client.get(V2).await.ok().json(), json!({"paths": {}}));
    }
    assert_eq!(counts(&proxy).await, [1.0, 2.0]);
}

#[tokio::test]
async fn servers_of_mixed_versions_each_give_their_own_document() {
    let turn = Arc::new(Mutex::new(0));
    let server = Scripted::start(move |request| {
        let mut turn = turn.lock();
        let version = ["old", "old", "new"][*turn % 3];
        *turn += 1;
        // A balancer that compresses has made the ETags weak.
        let strong = format!("\"{version}\"");
        let is_current =
            request.headers().get("if-none-match").is_some_and(|given| *given == strong);
        let mut answer = if is_current { reply(304, "") } else { reply(200, version) };
        answer.headers_mut().insert("etag", format!("W/{strong}").parse().unwrap());
        std::future::ready(Ok(answer))
    })
    .await;
    let (proxy, client) = proxy_for(&server, json!({})).await;
    for version in ["old", "old", "new"].repeat(3) {
        assert_eq!(client.get(V2).await.ok().text(), version);
    }
    assert_eq!(counts(&proxy).await, [3.0, 6.0]);
}

#[tokio::test]
async fn the_cache_comes_out_of_the_memory_budget() {
    let unused =
        kubeconfig("https://127.0.0.1:1", &lab::Authority::new().pem, &json!({"token": "t"}));
    let builder = |size: Value| {
        let settings = json!({"limits": {"memoryBudget": "512Mi"}, "documentCache": size});
        proxy().file("only", &unused).with(&settings)
    };
    let shared = async |size| {
        builder(size).start().await.metric("fleetgate_memory_budget_bytes{part=\"shared\"}").await
    };
    let without = shared(json!({"enabled": false})).await;
    assert_eq!(without - shared(json!({})).await, f64::from(64 << 20));
    assert_eq!(without - shared(json!({"maxSize": "128Mi"})).await, f64::from(128 << 20));
    let refused = builder(json!({"maxSize": "129Mi"})).spawn();
    assert!(!refused.process.exit().await.success());
    assert_contains(refused.process.log(), "over a quarter of limits.memoryBudget");
}
