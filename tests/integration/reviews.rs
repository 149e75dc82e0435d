//! One caller's pending reviews neither extend its own access nor delay another caller's reviews.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lab::fixtures::merged;
use lab::{Action, Intercepted, Interceptor, Scripted, until};
use serde_json::{Value, json};

use crate::support::*;

fn review_with(call: &Intercepted, status: &Value) -> Action {
    Action::Reply(merged(call.body.clone(), &json!({"status": status})))
}

#[tokio::test]
async fn a_caller_that_keeps_its_own_queue_busy_still_loses_a_revoked_grant() {
    let tenant = Tenant::new().await;
    let (server, _feeds) = Scripted::streaming().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    management.set(|call| match call.asks()["name"].as_str() {
        Some("other") => Action::Delay(Duration::from_secs(3)),
        _ => Action::Pass,
    });
    let settings = json!({
        "management": {"maxConcurrentCalls": 4, "timeout": "10m", "staleAnswersFor": "1h"},
        "authorization": {"broadReviews": false, "cacheAllowedFor": "1s", "recheckInterval": "200ms"},
    });
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    let token = tenant.caller("busy", &json!([])).await;
    let binding =
        tenant.fleet.management.grant(&tenant.ns, &tenant.user("busy"), &everything()).await;
    let client = proxy.client(&token, &id);
    let mut watch = client.get(WATCH).open().await.ok();

    // Queue ten minutes of reviews: 200 that take three seconds each, one at a time.
    let other =
        |n| tokio::spawn(client.cluster(&format!("secret/n{n}/other")).get("/api").try_answer());
    let _queued = Vec::from_iter((0..200).map(other));
    proxy.metric_when("fleetgate_review_cache_misses_total", |misses| misses > 200.0).await;
    tenant.delete(&binding).await;
    assert_eq!(watch.event().await, None);
    until("the refusal", async || client.get("/api").open().await.reply.status() == 403).await;
}

#[tokio::test]
async fn an_anonymous_connection_has_one_token_reviewed_at_a_time() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let invented = Arc::new(AtomicUsize::new(0));
    let count = invented.clone();
    management.set(move |call| match call.body["spec"]["token"].as_str() {
        Some(token) if token.starts_with("invented") => {
            count.fetch_add(1, Relaxed);
            Action::Hang
        }
        _ => Action::Pass,
    });
    let patient = json!({"management": {"timeout": "10m"}});
    let proxy = tenant.proxy().through(&management).with(&patient).start().await;
    let honest = tenant.caller("honest", &everything()).await;

    let stranger = proxy.anonymous().cluster(&id);
    let body = bytes::Bytes::from(vec![b'x'; 256 << 10]);
    let guess = |n| {
        let write = stranger.with_token(&format!("invented-{n}")).call("POST", "/api");
        tokio::spawn(write.body(body.clone()).try_answer())
    };
    let _guesses = Vec::from_iter((0..100).map(guess));
    until("a review", async || invented.load(Relaxed) > 0).await;
    // A valid caller's first burst waits for its token's review, and then every request is served.
    let honest = proxy.client(&honest, &id);
    for answer in join_all((0..300).map(|_| honest.get("/api").into_future())).await {
        answer.ok();
    }
    assert_eq!(invented.load(Relaxed), 1);

    // Once a user has authenticated on a connection, its token reviews get that user's share: 8 of
    // the 32 concurrent calls. That leaves room for other callers.
    let guess = |n| {
        tokio::spawn(honest.with_token(&format!("invented-again-{n}")).get("/api").try_answer())
    };
    let _guesses = Vec::from_iter((0..100).map(guess));
    until("more reviews", async || invented.load(Relaxed) == 9).await;
    proxy.client(&tenant.caller("third", &everything()).await, &id).get("/api").await.ok();
    assert_eq!(invented.load(Relaxed), 9);
}

#[tokio::test]
async fn an_authorizers_outage_is_no_denial() {
    let tenant = Tenant::new().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let settings =
        json!({"authorization": {"cacheAllowedFor": "300ms", "recheckInterval": "200ms"}});
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    let [known, narrow, new] = ["known", "narrow", "new"];
    let client = async |name| proxy.client(&tenant.caller(name, &everything()).await, &id);
    let controller = client(known).await;
    let mut watch = controller.get(WATCH).open().await.ok();
    let feed = feeds.recv().await.unwrap();
    drop(feeds);

    let narrow_user = tenant.user(narrow);
    management.set(move |call| match call.asks() {
        Value::Null => Action::Pass,
        asks if asks["name"] == "c" && call.body["spec"]["user"] == narrow_user => Action::Pass,
        _ => {
            review_with(call, &json!({"allowed": false, "evaluationError": "the webhook is down"}))
        }
    });
    proxy
        .metric_when("fleetgate_review_cache_stale_total{review=\"access\"}", |stale| stale > 4.0)
        .await;
    controller.get("/api").await.ok();
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
    client(narrow).await.get("/api").await.ok();
    assert_contains(
        client(new).await.get("/api").await.refused(503, "AuthUnavailable"),
        "the webhook is down",
    );

    management.set(|call| match call.asks() {
        Value::Null => Action::Pass,
        _ => review_with(
            call,
            &json!({"allowed": false, "denied": true, "evaluationError": "one is down"}),
        ),
    });
    assert_eq!(watch.event().await, None);
}

#[tokio::test]
async fn a_review_that_fails_is_sent_once_and_reports_its_status() {
    let tenant = Tenant::new().await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    management
        .set(|call| if call.path.ends_with("reviews") { Action::Fail(500) } else { Action::Pass });
    let proxy = tenant.proxy().through(&management).start().await;
    let answer = proxy.client("any", &tenant.id("secret", "c")).get("/api").await;
    assert_contains(answer.refused(503, "AuthUnavailable"), "500 spoilt");
    assert_eq!(management.count("tokenreviews"), 1);
}

#[tokio::test]
async fn a_throttled_review_is_sent_again_and_only_then_does_the_caller_get_429() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let token = tenant.caller("patient", &json!([may_use(&[])])).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let proxy = tenant.proxy().through(&management).start().await;
    let throttled = parking_lot::Mutex::new(std::collections::HashSet::new());
    management.set(move |call| {
        let is_first = call.path.ends_with("reviews") && throttled.lock().insert(call.path.clone());
        if is_first { Action::Throttle(1) } else { Action::Pass }
    });
    proxy.client(&token, &id).get("/api").await.ok();

    for (retry_after, tries) in [(2, 2..=3), (600, 1..=1)] {
        management.set(move |_| Action::Throttle(retry_after));
        let before = management.count("tokenreviews");
        let answer = proxy.client(&format!("token-{retry_after}"), &id).get("/api").await;
        assert_contains(answer.refused(429, "AuthUnavailable"), "management.timeout");
        assert_eq!(answer.header("retry-after"), Some("1"));
        assert!(tries.contains(&(management.count("tokenreviews") - before)));
    }
}

#[tokio::test]
async fn a_review_that_failed_long_ago_lets_no_expired_answer_stand_in() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let timeout = Duration::from_secs(3);
    let settings =
        json!({"management": {"timeout": "3s"}, "authorization": {"cacheAllowedFor": "1s"}});
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    let client = proxy.client(&tenant.caller("quiet", &everything()).await, &id);
    client.get("/api").await.ok();
    management.set(|call| if call.asks().is_null() { Action::Pass } else { Action::Fail(500) });
    client.get("/api/v1/pods").await.refused(503, "AuthUnavailable");

    let failed_at = Instant::now();
    management.set(|call| match call.asks() {
        Value::Null => Action::Pass,
        _ => review_with(call, &json!({"allowed": false})),
    });
    until("the failure to be old", async || failed_at.elapsed() > timeout).await;
    client.get("/api").await.refused(403, "Forbidden");
}

#[tokio::test]
async fn writes_to_a_whole_fleet_cost_the_reviews_of_one_cluster() {
    let tenant = Tenant::new().await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let server = Scripted::plain().await;
    let mut ids = Vec::new();
    for number in 0..20 {
        ids.push(tenant.enrol(&format!("c{number}"), &server.kubeconfig()).await);
    }
    tenant.fleet.management.grant("", &tenant.user("writer"), &everything()).await;
    let token = tenant.fleet.management.token(&tenant.ns, "writer", &json!({})).await;
    let proxy = tenant.proxy().through(&management).start().await;

    let began = Instant::now();
    while management.count("tokenreviews") < 4 {
        for id in &ids {
            proxy.client(&token, id).post("/api/v1/namespaces", &json!({})).await.ok();
        }
    }
    // A round is of the token, `use` and `create`, and none comes within 1.6 seconds of the last.
    let rounds = 2 + (began.elapsed().as_secs_f64() / 1.6) as usize;
    assert!(management.count("reviews") <= 3 * rounds, "{}", management.count("reviews"));
}
