//! A cluster's health names the failing stage, the Secret and key, and the remedy. It also checks
//! that the server is the expected cluster.

use futures_util::future::join_all;
use lab::fixtures::*;
use lab::{Authority, Relay, Scripted, free_address};
use serde_json::{Value, json};

use crate::support::{ONLY, Tenant, assert_contains, config_maps, proxy};

const EXPECTED_UID: &str = "fleetgate.dev/expected-uid";
const REQUIRED_APIS: &str = "fleetgate.dev/required-apis";

#[tokio::test]
async fn each_stage_that_fails_is_named_with_its_secret_its_key_and_a_remedy() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let user = json!({"token": "t"});
    let real = a.admin().kubeconfig();
    let unready = Scripted::plain().await;
    unready.answer_probes(500, "[+]ping ok\n[-]etcd failed: reason withheld\n");
    // A label this long is refused by the resolver itself, so no query leaves the machine.
    let mut unnamed = kubeconfig(&format!("https://{}.invalid", "x".repeat(70)), &a.ca.pem, &user);
    unnamed["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();
    let closed = kubeconfig(&format!("https://{}", free_address()), &a.ca.pem, &user);
    let strange = kubeconfig(&a.admin().url(), &Authority::new().pem, &user);
    let stages = [
        (
            "resolve",
            json!({"clusters": [{}], "contexts": [{}, {}]}),
            "no current-context",
            "set one",
        ),
        (
            "credential",
            kubeconfig(&a.admin().url(), &a.ca.pem, &json!({"token": "t", "username": "u"})),
            "both a token and a password",
            "keep one",
        ),
        ("dns", unnamed, "cannot look up", "check the server's name"),
        ("connect", closed, "Connection refused", "check that the API server is up"),
        ("tls", strange, "did not issue the server's certificate", "update the CA"),
        (
            "authenticate",
            a.anonymous().with_token("wrong").kubeconfig(),
            "rejects every credential",
            "write a valid one",
        ),
        ("ready", unready.kubeconfig(), "failing checks: etcd", "the API server's own log"),
        ("identity", real.clone(), "and another is expected", "mend the kubeconfig"),
        ("apis", real, "does not serve absent.example/v1/Widget", "install what is missing"),
    ];
    for (stage, kubeconfig, ..) in &stages {
        let secret = labelled_secret(&tenant.ns, stage, kubeconfig);
        tenant
            .apply(&match *stage {
                "identity" => annotated(secret, EXPECTED_UID, "another"),
                "apis" => annotated(secret, REQUIRED_APIS, "v1/Pod, absent.example/v1/Widget"),
                _ => secret,
            })
            .await;
    }
    let proxy = tenant.proxy().start().await;

    for (stage, _, cause, remedy) in stages {
        let id = tenant.id("secret", stage);
        let has_cause = |status: &Value| status["message"].to_string().contains(cause);
        let status = proxy.status_when(&id, has_cause).await;
        let message = status["message"].as_str().unwrap();
        assert_eq!(status["stage"], stage, "{message}");
        assert_contains(message, remedy);
        assert_contains(message, &format!("key \"value\" of Secret {}/{stage}", tenant.ns));
        assert_eq!(proxy.admin(&format!("/health/{id}")).await.code, 503);
    }
    let down = proxy.operator(&tenant.id("secret", "connect")).get("/api").await;
    assert_contains(down.refused(503, "Unreachable"), "Connection refused");
    assert_eq!(proxy.admin("/readyz").await.code, 200);
}

#[tokio::test]
async fn no_request_reaches_a_cluster_with_another_uid_than_expected() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let b = &tenant.fleet.b;
    let id = tenant.id("secret", "c");
    let expected = a.uid().await.to_uppercase();
    let point_at = async |kubeconfig: Value| {
        tenant
            .apply(&annotated(
                labelled_secret(&tenant.ns, "c", &kubeconfig),
                EXPECTED_UID,
                &expected,
            ))
            .await;
    };
    point_at(a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let client = proxy.operator(&id);
    client.get("/api").await.ok();

    // The link to the wrong cluster is frozen, so the writes arrive before any probe has ended.
    let ns = b.namespace("wrong").await;
    let link = Relay::to(b.address).await;
    link.freeze();
    point_at(b.admin().via(link.address).kubeconfig()).await;
    proxy.status_when(&id, |status| status["credential"]["rotatedAt"].is_string()).await;
    let write = |_| client.post(&config_maps(&ns), &config_map(&ns, "astray")).into_future();
    let mend = async {
        client.apart().get("/%2e").await;
        link.mend();
    };
    for answer in tokio::join!(join_all((0..20).map(write)), mend).0 {
        assert_contains(answer.refused(503, "WrongCluster"), &b.uid().await);
    }
    assert_eq!(b.admin().get(&config_maps(&ns)).await.json()["items"], json!([]));

    point_at(a.admin().kubeconfig()).await;
    assert_eq!(proxy.healthy(&id).await["warnings"], json!([]));
    client.get("/api").await.ok();
}

#[tokio::test]
async fn a_new_expectation_ends_open_watches_and_its_removal_restores_traffic() {
    let tenant = Tenant::new().await;
    let secret = labelled_secret(&tenant.ns, "c", &tenant.fleet.a.admin().kubeconfig());
    tenant.apply(&secret).await;
    let proxy = tenant.proxy().start().await;
    let id = tenant.id("secret", "c");
    let client = proxy.operator(&id);
    let list = client.get(&config_maps("none")).await.ok().json();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    let path = format!("{}?watch=1&resourceVersion={version}", config_maps("none"));
    let mut watch = client.get(&path).open().await.ok();

    tenant.apply(&annotated(secret.clone(), EXPECTED_UID, "another")).await;
    assert_eq!(watch.event().await, None);
    client.get("/api").await.refused(503, "WrongCluster");
    tenant.apply(&secret).await;
    proxy.healthy(&id).await;
    client.get("/api").await.ok();
}

#[tokio::test]
async fn it_warns_of_the_management_cluster_and_of_a_changed_identity() {
    let tenant = Tenant::new().await;
    let management = &tenant.fleet.management;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().with(&json!({"serveManagementCluster": true})).start().await;
    assert_eq!(proxy.healthy(&id).await["uid"], tenant.fleet.a.uid().await);

    let secret = labelled_secret(&tenant.ns, "c", &management.admin().kubeconfig());
    tenant.apply(&secret).await;
    assert_contains(proxy.warning(&id, "ManagementCluster").await, "the management cluster itself");
    assert_contains(proxy.warning(&id, "IdentityChanged").await, &tenant.fleet.a.uid().await);
    proxy.operator(&id).get("/api").await.ok();

    tenant.apply(&annotated(secret, EXPECTED_UID, &management.uid().await)).await;
    proxy.status_when(&id, |status| status["warnings"] == json!([])).await;
}

#[tokio::test]
async fn a_missing_api_is_reported_until_it_is_installed_and_blocks_nothing() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let kind = format!("{}.example/v1/Widget", tenant.ns);
    let required = format!("apps/v1/Deployment,apps/v1/Scale,{kind},Nonsense");
    tenant.apply(&secret(&tenant.ns, "c-kubeconfig", &[("value", &a.admin().kubeconfig())])).await;
    tenant.apply(&annotated(capi_cluster(&tenant.ns, "c"), REQUIRED_APIS, &required)).await;
    let proxy = tenant.proxy().with(&json!({"health": {"interval": "200ms"}})).start().await;
    let id = tenant.id("capi", "c");

    let status = proxy.in_state(&id, "unhealthy").await;
    assert_contains(&status["message"], &format!("does not serve apps/v1/Scale, {kind};"));
    assert_contains(proxy.warning(&id, "BadRequiredApis").await, "\"Nonsense\" is not");
    proxy.operator(&id).get("/api").await.ok();

    tenant.apply(&annotated(capi_cluster(&tenant.ns, "c"), REQUIRED_APIS, &kind)).await;
    a.install(&crd(&kind, "Cluster")).await;
    assert_eq!(proxy.healthy(&id).await["warnings"], json!([]));
}

#[tokio::test]
async fn a_credential_too_narrow_to_read_the_identity_is_not_unhealthy() {
    let a = &crate::support::fleet().await.a;
    let narrow = a.anonymous().with_token(&a.token("default", "narrow", &json!({})).await);
    let entry = json!({"name": "c", "path": "c", "expectedUid": "any", "requiredApis": ["v1/Pod"]});
    let builder = proxy().file("c", &narrow.kubeconfig());
    let proxy = builder.with(&json!({"sources": {"file": [entry]}})).start().await;

    assert_eq!(proxy.healthy("file/default/c").await["uid"], Value::Null);
    assert_contains(proxy.warning("file/default/c", "IdentityUnverified").await, "kube-system");
    proxy.operator("file/default/c").get("/api").await.ok();
}

#[tokio::test]
async fn a_remote_peer_sees_details_only_if_the_operator_says_so() {
    for (details, message) in [(false, ""), (true, "it is empty")] {
        let proxy = proxy().file("c", &"").with(&json!({"adminDetails": details})).start().await;
        // A `Host` that is not local makes the peer count as remote, since DNS rebinding sends one.
        let as_remote =
            async |path| proxy.try_admin_at("fleetgate.example", "GET", path).await.unwrap();
        let status = as_remote("/health/file/default/c").await.json();
        assert_eq!((&status["state"], &status["stage"]), (&json!("invalid"), &json!("resolve")));
        assert!(status["message"].as_str().unwrap().ends_with(message));
        assert_eq!(as_remote("/").await.text().contains("it is empty"), details);
        assert_eq!(status["message"] == "", !details);
    }
}

#[tokio::test]
async fn a_credential_that_loses_its_rights_draws_a_warning_until_it_has_them_again() {
    let cluster = &crate::support::fleet().await.a;
    let ns = cluster.namespace("demoted").await;
    let own = cluster.anonymous().with_token(&cluster.token(&ns, "proxy", &json!({})).await);
    let rules = json!([{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]}]);
    let binding = cluster.grant("", &format!("system:serviceaccount:{ns}:proxy"), &rules).await;
    let builder = proxy().file("only", &own.kubeconfig());
    let proxy = builder.with(&json!({"health": {"interval": "200ms"}})).start().await;
    assert_eq!(proxy.healthy(ONLY).await["warnings"], json!([]));

    cluster.delete(&binding).await;
    let client = proxy.operator(ONLY);
    lab::until("a 403", async || client.get("/api/v1/namespaces/default").await.code == 403).await;
    assert_contains(proxy.warning(ONLY, "AccessLost").await, "RBAC");
    cluster.apply(&binding).await;
    proxy.status_when(ONLY, |status| status["warnings"] == json!([])).await;
}

#[tokio::test]
async fn a_frozen_server_is_not_blamed_on_tls_and_its_outage_is_remembered() {
    let server = Scripted::plain().await;
    let link = Relay::to(server.address).await;
    let kubeconfig = server.client().via(link.address).with_token(Scripted::TOKEN).kubeconfig();
    link.freeze();
    let settings = json!({"upstream": {"connectTimeout": "1s"}, "health": {"interval": "200ms"}});
    let proxy = proxy().file("only", &kubeconfig).with(&settings).start().await;
    let frozen = proxy.in_state(ONLY, "unhealthy").await;
    assert_eq!((&frozen["stage"], &frozen["previousFault"]), (&json!("connect"), &json!(null)));
    assert_contains(&frozen["message"], "accepts connections and does not answer");

    // When the cause changes, the outage goes on and keeps its start time.
    server.answer_probes(500, "");
    link.mend();
    let unready = proxy.status_when(ONLY, |status| status["stage"] == "ready").await;
    assert_eq!(unready["since"], frozen["since"]);
    server.answer_probes(200, "{}");
    let healthy = proxy.healthy(ONLY).await;
    let fault = &healthy["previousFault"];
    assert_eq!((&fault["since"], &fault["until"]), (&frozen["since"], &healthy["since"]));
    assert_contains(&fault["message"], "/readyz answered 500");
    assert!(healthy["since"].is_string() && healthy["since"] != frozen["since"]);
}

#[tokio::test]
async fn a_token_that_is_revoked_just_before_the_check_of_the_uid_is_found_rejected_at_once() {
    let (tenant, server) = (Tenant::new().await, Scripted::plain().await);
    let is_first_request = std::sync::atomic::AtomicBool::new(true);
    server.accept_if(move |_| is_first_request.swap(false, std::sync::atomic::Ordering::Relaxed));
    let id = tenant.enrol("revoked", &server.kubeconfig_with("brief")).await;
    let proxy = tenant.proxy().with(&json!({"health": {"interval": "1h"}})).start().await;
    proxy.operator(&id).get("/api").await.refused(502, "CredentialRejected");
}
