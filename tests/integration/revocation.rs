//! Open streams end once the grant, the caller or the cluster is gone, and not before.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lab::fixtures::{capi_cluster, eks_secret, object};
use lab::{Action, Interceptor, Management, Scripted, eventually, within};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{ONLY, Tenant, WATCH, everything, proxy, proxy_for};
use crate::upgrades::{EXEC, shell, switched, upgrade};

fn short_memory() -> Value {
    json!({
        "authentication": {"tokenReview": {"cacheAcceptedFor": "300ms"}},
        "authorization": {"cacheAllowedFor": "300ms", "recheckInterval": "200ms"},
    })
}

#[tokio::test]
async fn a_lost_grant_or_a_deleted_account_ends_only_that_callers_streams() {
    let tenant = Tenant::new().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let with_shell = tenant.enrol("shell", &shell().await.kubeconfig()).await;
    let proxy = tenant.proxy().with(&short_memory()).start().await;
    let mut bystander = proxy
        .client(&tenant.caller("bystander", &everything()).await, &id)
        .get(WATCH)
        .open()
        .await
        .ok();
    let feed = feeds.recv().await.unwrap();

    // Each case also starts a `patient` proxy with one long cache lifetime. That proxy must still
    // accept the caller after the main one has ended the caller's streams.
    let long_grant = json!({"authorization": {"cacheAllowedFor": "1h"}});
    let long_token = json!({"authentication": {"tokenReview": {"cacheAcceptedFor": "1h"}}});
    for (name, code, long) in [("unbound", 403, long_grant), ("deleted", 401, long_token)] {
        let patient = tenant.proxy().with(&short_memory()).with(&long).start().await;
        let token = tenant.caller(name, &json!([])).await;
        let binding =
            tenant.fleet.management.grant(&tenant.ns, &tenant.user(name), &everything()).await;
        let _outliving = patient.client(&token, &id).get(WATCH).open().await.ok();
        let mut watch = proxy.client(&token, &id).get(WATCH).open().await.ok();
        let mut session =
            switched(upgrade(&proxy.client(&token, &with_shell), "POST", EXEC, "SPDY/3.1")).await;

        let account = object("v1", "ServiceAccount", &tenant.ns, name);
        tenant.delete(if name == "unbound" { &binding } else { &account }).await;
        assert_eq!(watch.event().await, None);
        let _ = within("the session to end", session.read_to_end(&mut Vec::new())).await;
        assert_eq!(proxy.client(&token, &id).get(WATCH).open().await.reply.status(), code);
        patient.client(&token, &id).get(WATCH).open().await.ok();
    }
    feed.send("{}\n").await;
    assert_eq!(bystander.event().await, Some(json!({})));
}

#[tokio::test]
async fn removing_a_static_token_ends_its_streams() {
    let (server, mut feeds) = Scripted::streaming().await;
    let revoked = async |interval: &str| {
        let (proxy, client) =
            proxy_for(&server, json!({"authorization": {"recheckInterval": interval}})).await;
        let watch = client.get(WATCH).open().await.ok();
        proxy.folder().write("tokens.csv", "");
        (proxy, watch)
    };
    // Revoke the token on the proxy with the long interval first. If `recheckInterval` were
    // ignored, its watch would end before the other proxy's.
    let (_patient, mut outliving) = revoked("1h").await;
    let (_proxy, mut watch) = revoked("200ms").await;
    assert_eq!(watch.event().await, None);
    feeds.recv().await.unwrap().send("{}\n").await;
    assert_eq!(outliving.event().await, Some(json!({})));
}

#[tokio::test]
async fn deleting_the_secret_or_the_object_ends_the_clusters_streams() {
    let tenant = Tenant::new().await;
    let (server, _feeds) = Scripted::streaming().await;
    let objects =
        [capi_cluster(&tenant.ns, "c"), eks_secret(&tenant.ns, "c", &server.kubeconfig())];
    let proxy = tenant.proxy().start().await;
    let id = tenant.id("capi", "c");
    for doomed in &objects {
        for object in &objects {
            tenant.apply(object).await;
        }
        proxy.healthy(&id).await;
        let mut watch = proxy.operator(&id).get(WATCH).open().await.ok();
        tenant.delete(doomed).await;
        assert_eq!(watch.event().await, None);
    }
    proxy.metric_when("fleetgate_tasks{thread=\"data\"}", |tasks| tasks <= 3.0).await;
}

#[tokio::test]
async fn known_callers_go_on_working_while_the_management_cluster_is_down() {
    let mut management = Management::without_crds().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let id = "secret/default/c";
    management.apply(&lab::fixtures::labelled_secret("default", "c", &server.kubeconfig())).await;
    let start = async |more: Value| {
        let builder = proxy()
            .managed_by(&management)
            .with(&json!({"sources": {"secret": [{"namespaces": ["*"]}]}}));
        builder.with(&short_memory()).with(&more).start().await
    };
    let proxy = start(json!({})).await;
    let forgetful = start(json!({"management": {"staleAnswersFor": "1s"}})).await;
    let known = management.caller("default", "known", &everything()).await;
    let new = management.caller("default", "new", &everything()).await;
    let controller = proxy.client(&known, id);
    let newcomer = proxy.client(&new, id);
    let mut watch = controller.get(WATCH).open().await.ok();
    let feed = feeds.recv().await.unwrap();
    controller.get("/api/v1/pods").open().await.ok();
    forgetful.client(&known, id).get("/api/v1/pods").open().await.ok();

    // The management cluster first hangs, and then refuses connections.
    for outage in [lab::Process::freeze, lab::Process::kill] {
        outage(&management.process);
        let began = Instant::now();
        newcomer.get("/api/v1/pods").await.refused(503, "AuthUnavailable");
        newcomer.get(WATCH).await.refused(429, "AuthUnavailable");
        let mut pace = tokio::time::interval(Duration::from_millis(100));
        while began.elapsed() < Duration::from_secs(15) {
            pace.tick().await;
            controller.get("/api/v1/pods").open().await.ok();
        }
    }
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
    assert_eq!(proxy.admin("/readyz").await.code, 200);
    forgetful.client(&known, id).get("/api/v1/pods").await.refused(503, "AuthUnavailable");

    management.restart().await;
    eventually("the newcomer", async || {
        let code = newcomer.get("/api/v1/pods").open().await.reply.status();
        code.is_success().then_some(()).ok_or(code)
    })
    .await;
}

#[tokio::test]
async fn a_session_outlives_its_tokens_expiry_and_still_ends_with_its_grant() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("shell", &shell().await.kubeconfig()).await;
    // The stand-in for the reviewer decides when this token is over.
    let token = lab::fixtures::jwt("ann", jiff::Timestamp::now().as_second());
    let user = tenant.user("ann");
    let binding = tenant.fleet.management.grant(&tenant.ns, &user, &everything()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let has_expired = Arc::new(AtomicBool::new(false));
    let is_over = has_expired.clone();
    management.set(move |call| match call.body["spec"]["token"] {
        Value::Null => Action::Pass,
        _ => {
            let status =
                json!({"authenticated": !is_over.load(Relaxed), "user": {"username": user}});
            Action::Reply(lab::fixtures::merged(call.body.clone(), &json!({"status": status})))
        }
    });
    let proxy = tenant.proxy().through(&management).with(&short_memory()).start().await;
    let client = proxy.client(&token, &id);
    let mut session = switched(upgrade(&client, "POST", EXEC, "SPDY/3.1")).await;

    has_expired.store(true, Relaxed);
    lab::until("the refusal of new requests", async || client.get("/api").await.code == 401).await;
    let reviews = management.count("subjectaccessreviews");
    lab::until("rechecks", async || management.count("subjectaccessreviews") > reviews + 10).await;
    session.write_all(b"!").await.unwrap();
    assert_eq!(within("the echo", session.read_u8()).await.unwrap(), b'!');

    tenant.delete(&binding).await;
    let _ = within("the session to end", session.read_to_end(&mut Vec::new())).await;
}

/// A real API server issues no token for less than ten minutes, so a scripted one reviews these.
#[tokio::test]
async fn a_remembered_review_never_outlives_the_token_or_vouches_for_nobody() {
    let reviewer = Scripted::start(async |request| {
        use http_body_util::BodyExt;
        let review: Value =
            serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes())
                .unwrap();
        let user = if review["spec"]["token"] == "nameless" { "" } else { "ann" };
        let status =
            json!({"authenticated": true, "user": {"username": user, "groups": ["operators"]}});
        Ok(lab::reply(201, lab::fixtures::merged(review, &json!({"status": status})).to_string()))
    })
    .await;
    let builder = proxy().file("only", &Scripted::plain().await.kubeconfig());
    builder.folder.write("management", reviewer.kubeconfig().to_string());
    let settings = json!({"management": {"kubeconfig": "management"}, "authentication": {"tokenReview": {"cacheAcceptedFor": "1h"}}});
    let proxy = builder.with(&settings).start().await;
    proxy.client("nameless", ONLY).get("/api").await.refused(401, "Unauthenticated");

    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let [brief, lasting] =
        [2, 3600].map(|life| proxy.client(&lab::fixtures::jwt("ann", now + life), ONLY));
    brief.get("/api").await.ok();
    lasting.get("/api").await.ok();
    reviewer.revoke(Scripted::TOKEN);
    lab::until("the token to expire", async || {
        brief.get("/api").await.is_refusal(503, "AuthUnavailable")
    })
    .await;
    lasting.get("/api").await.ok();
}
