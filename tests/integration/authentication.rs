//! How callers authenticate, with tokens and with client certificates.

use futures_util::future::join_all;
use lab::fixtures::{base64url, merged};
use lab::{Action, Authority, Client, Interceptor, Scripted, eventually, until};
use serde_json::json;

use crate::support::{ONLY, Tenant, assert_contains, everything, proxy, proxy_for};

#[tokio::test]
async fn anything_but_a_valid_token_gets_401_and_reaches_no_cluster() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let anonymous = proxy.anonymous().cluster(&id);
    let foreign = tenant.fleet.a.token("default", "foreign", &json!({})).await;

    anonymous.get("/api").await.refused(401, "Unauthenticated");
    for value in [
        "",
        "Bearer",
        "Bearer  ",
        "Basic b3BlcmF0b3I6",
        "Bearer invented",
        &format!("Bearer {foreign}"),
    ] {
        anonymous.get("/api").header("authorization", value).await.refused(401, "Unauthenticated");
    }
    let twice = proxy.operator(&id).get("/api").header("authorization", "Bearer other");
    twice.await.refused(401, "Unauthenticated");
    assert!(server.requests().is_empty());
}

#[tokio::test]
async fn a_token_must_be_for_the_cluster_or_for_fleetgate_unless_audiences_are_set() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let own = tenant.caller("controller", &everything()).await;
    let for_audience = async |audience: &str| {
        tenant
            .fleet
            .management
            .token(&tenant.ns, "controller", &json!({"audiences": [audience]}))
            .await
    };
    let tokens = [own, for_audience("fleetgate").await, for_audience("vault").await];

    for (audiences, expected) in [(json!([]), [200, 200, 401]), (json!(["vault"]), [401, 401, 200])]
    {
        let settings = json!({"authentication": {"tokenReview": {"audiences": audiences}}});
        let proxy = tenant.proxy().with(&settings).start().await;
        let answers =
            join_all(tokens.iter().map(|token| proxy.client(token, &id).get("/api").into_future()))
                .await;
        assert_eq!(
            answers.iter().map(|answer| answer.code).collect::<Vec<_>>(),
            expected,
            "{audiences}"
        );
    }
}

#[tokio::test]
async fn the_callers_token_never_reaches_a_managed_cluster() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    // With a certificate, the proxy has no Authorization of its own to overwrite the caller's.
    let certificate = server.ca.client("proxy", "admins");
    server.accept(certificate.der());
    let by_certificate =
        tenant.enrol("cert", &server.client().with_certificate(&certificate).kubeconfig()).await;
    let by_token = tenant.enrol("token", &server.kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let token = tenant.caller("controller", &everything()).await;

    proxy.client(&token, &by_certificate).get("/api").await.ok();
    proxy.client(&token, &by_token).over_http1().get("/api").await.ok();
    let offer =
        format!("v5.channel.k8s.io, base64url.bearer.authorization.k8s.io.{}", base64url(&token));
    proxy
        .anonymous()
        .cluster(&by_certificate)
        .get("/api")
        .header("sec-websocket-protocol", &offer)
        .await
        .ok();

    let requests = server.requests();
    let sent: Vec<_> = requests.iter().map(|request| request.values("authorization")).collect();
    assert_eq!(sent, [vec![], vec!["Bearer scripted-token"], vec![]]);
    assert_eq!(requests[2].values("sec-websocket-protocol"), ["v5.channel.k8s.io"]);
    assert!(!format!("{requests:?}").contains(&token));
}

#[tokio::test]
async fn a_crowd_of_misses_is_one_review() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let long = json!({
        "authentication": {"tokenReview": {"cacheAcceptedFor": "1h", "cacheRejectedFor": "1h"}},
        "authorization": {"cacheAllowedFor": "1h", "cacheDeniedFor": "1h"},
    });
    let proxy = tenant.proxy().with(&long).start().await;
    let token = tenant.caller("controller", &everything()).await;

    for (token, code) in [(&*token, 200), ("invented", 401)] {
        let client = proxy.client(token, &id);
        let answers = join_all((0..300).map(|_| client.get("/api").into_future())).await;
        assert!(answers.iter().all(|answer| answer.code == code));
    }
    assert_eq!(proxy.metric("fleetgate_review_cache_misses_total{review=\"token\"}").await, 2.0);
    // The two access reviews ask for `use` in all namespaces, which is denied, and then for `use`
    // in the caller's namespace.
    assert_eq!(proxy.metric("fleetgate_review_cache_misses_total{review=\"access\"}").await, 2.0);
}

#[tokio::test]
async fn a_client_certificate_is_a_caller_for_as_long_as_its_ca_is_trusted() {
    let server = Scripted::plain().await;
    let callers = Authority::new();
    let strangers = Authority::new();
    let builder = proxy()
        .file("only", &server.kubeconfig())
        .with(&json!({"tls": {"clientCAFile": "callers.crt"}}));
    builder.folder.write("callers.crt", &callers.pem);
    let proxy = builder.start().await;
    let holder = |certificate| proxy.anonymous().cluster(ONLY).with_certificate(&certificate);

    let operator = holder(callers.client("ann", "operators"));
    operator.get("/api").await.ok();
    let message =
        holder(callers.client("bob", "guests")).get("/api").await.refused(403, "Forbidden");
    assert_contains(message, "user \"bob\"");
    let expired = holder(callers.client_until("ann", "operators", 2020)).get("/api").await;
    assert_contains(expired.refused(401, "Unauthenticated"), "expired");
    let stranger = holder(strangers.client("eve", "operators"));
    stranger.get("/api").await.refused(401, "Unauthenticated");
    stranger.with_token(lab::Proxy::OPERATOR_TOKEN).get("/api").await.ok();

    proxy.folder().write("callers.crt", &strangers.pem);
    until("the open connection to lose its trust", async || operator.get("/api").await.code == 401)
        .await;
    stranger.get("/api").await.ok();
}

#[tokio::test]
async fn the_token_file_is_reloaded_and_a_bad_one_changes_nothing() {
    let (proxy, old) = proxy_for(&Scripted::plain().await, json!({})).await;
    let new = old.with_token("new-token");
    proxy.folder().write("tokens.csv", "new-token,ann,1,operators\n");
    eventually("the new token", async || new.get("/api").await.success()).await;
    old.get("/api").await.refused(401, "Unauthenticated");

    proxy.folder().write("tokens.csv", "hunter2\n");
    until("the complaint", async || {
        proxy.process.log().contains("line 1: it has fewer than three")
    })
    .await;
    new.get("/api").await.ok();
    assert!(!proxy.process.log().contains("hunter2"));
}

#[tokio::test]
async fn the_serving_certificate_is_reloaded_once_its_key_matches() {
    let (proxy, old) = proxy_for(&Scripted::plain().await, json!({})).await;
    let ca = Authority::new();
    let serving = ca.server();
    let new = Client::new(proxy.address, &ca.pem);

    proxy.folder().write("tls.crt", &serving.certificate);
    until("the complaint", async || proxy.process.log().contains("key does not belong")).await;
    old.get("/api").await.ok();
    proxy.folder().write("tls.key", &serving.key);
    eventually("the new certificate", async || new.connect().await).await;
    old.get("/api").await.ok();
}

#[tokio::test]
async fn invented_tokens_and_clusters_cannot_grow_the_caches() {
    let tenant = Tenant::new().await;
    let settings = json!({
        "limits": {"maxCachedTokens": 8, "maxCachedDecisions": 8},
        "authentication": {"tokenReview": {"cacheRejectedFor": "1h"}},
        "authorization": {"cacheDeniedFor": "1h", "broadReviews": false},
    });
    let proxy = tenant.proxy().with(&settings).start().await;
    let token = tenant.caller("nobody", &json!([])).await;
    let client = proxy.anonymous().with_token(&token);
    for number in (0..100).chain(0..100) {
        let invented = client.cluster(&format!("capi/a/c{number}"));
        invented.get("/api").await.refused(403, "Forbidden");
        invented
            .with_token(&format!("t{number}"))
            .get("/api")
            .await
            .refused(401, "Unauthenticated");
    }
    // If the caches had kept all of the first hundred answers, there would be only 100 misses.
    for review in ["token", "access"] {
        assert!(
            proxy
                .metric(&format!("fleetgate_review_cache_misses_total{{review=\"{review}\"}}"))
                .await
                > 150.0
        );
    }
}

#[tokio::test]
async fn the_same_authorization_header_may_come_twice() {
    let (_proxy, client) = proxy_for(&Scripted::plain().await, json!({})).await;
    let again = format!("Bearer {}", lab::Proxy::OPERATOR_TOKEN);
    client.get("/api").header("authorization", &again).await.ok();
}

/// The API server's OIDC authenticator is skipped in a review that names another audience than its
/// own, and the interceptor does the same.
#[tokio::test]
async fn an_oidc_token_may_have_the_audience_fleetgate() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    management.set(|call| match &call.body["spec"] {
        spec if spec["token"].is_string() && spec["audiences"].is_null() => {
            let user = json!({"username": "ann", "groups": ["operators"]});
            let status = json!({"status": {"authenticated": true, "user": user}});
            Action::Reply(merged(call.body.clone(), &status))
        }
        _ => Action::Pass,
    });
    let proxy = tenant.proxy().through(&management).start().await;
    for audience in [json!("fleetgate"), json!(["kubernetes", "fleetgate"])] {
        let claims = json!({"iss": "https://sso.example", "sub": "ann", "aud": audience});
        proxy
            .client(&format!("e30.{}.c2ln", base64url(claims.to_string())), &id)
            .get("/api")
            .await
            .ok();
    }
}
