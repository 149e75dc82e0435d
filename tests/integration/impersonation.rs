//! Impersonation, and which user a managed cluster sees for a request.

use lab::{Call, Client};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains, everything, may_use, rule};

fn who_am_i(client: &Client) -> Call {
    client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}))
}

async fn user(call: Call) -> Value {
    call.await.ok().json()["status"]["userInfo"].take()
}

#[tokio::test]
async fn in_impersonate_mode_the_managed_clusters_rbac_applies_to_the_caller() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let ns = &tenant.ns;
    let id = tenant.enrol("c", &cluster.admin().kubeconfig()).await;
    let overrides = json!([
        {"source": "capi", "mode": "credential"},
        {"source": "secret", "namespaces": [ns], "mode": "impersonate"},
    ]);
    let builder = tenant.proxy().file("other", &cluster.admin().kubeconfig());
    let proxy = builder.with(&json!({"identity": {"overrides": overrides}})).start().await;
    let client = proxy.client(&tenant.caller("app", &everything()).await, &id);
    let name = format!("fleetgate:{}", tenant.user("app"));

    let groups = json!([
        "fleetgate:system:serviceaccounts",
        format!("fleetgate:system:serviceaccounts:{ns}"),
        "fleetgate:system:authenticated",
        "system:authenticated",
    ]);
    assert_eq!(user(who_am_i(&client)).await, json!({"username": name, "groups": groups}));
    let denied = client.get("/api/v1/pods").await;
    assert_eq!((denied.code, denied.header("fleetgate-error")), (403, None));
    cluster
        .grant("", &name, &json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]))
        .await;
    client.get("/api/v1/pods").await.ok();

    assert_contains(
        who_am_i(&client).header("impersonate-user", "admin").await.refused(403, "Forbidden"),
        "are refused",
    );
    assert_eq!(user(who_am_i(&proxy.operator("file/default/other"))).await["username"], "admin");
    assert_eq!(proxy.healthy(&id).await["warnings"], json!([]));
}

#[tokio::test]
async fn health_names_the_rbac_that_impersonation_lacks_until_it_is_granted() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let token = cluster.token("default", &tenant.ns, &json!({})).await;
    let id = tenant.enrol("c", &cluster.anonymous().with_token(&token).kubeconfig()).await;
    let settings = json!({"identity": {"mode": "impersonate"}, "health": {"interval": "200ms"}});
    let proxy = tenant.proxy().with(&settings).start().await;

    assert_contains(
        proxy.warning(&id, "ImpersonationRefused").await,
        "resources: [users, groups], verbs: [impersonate]",
    );
    let rules =
        json!([{"apiGroups": [""], "resources": ["users", "groups"], "verbs": ["impersonate"]}]);
    cluster.grant("", &format!("system:serviceaccount:default:{}", tenant.ns), &rules).await;
    proxy
        .status_when(&id, |status| status["state"] == "healthy" && status["warnings"] == json!([]))
        .await;
    assert_eq!(user(who_am_i(&proxy.operator(&id))).await["username"], "fleetgate:operator");
}

#[tokio::test]
async fn a_callers_own_headers_each_need_their_grant() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let rules = json!([
        may_use(&[]),
        rule(&["*"], &["create"], &[]),
        rule(&["users"], &["impersonate"], &[])
    ]);
    let client = proxy.client(&tenant.caller("flux", &rules).await, &id);
    let as_ann = || who_am_i(&client).header("impersonate-user", "ann");

    assert_eq!(user(as_ann()).await["username"], "ann");
    for (header, resource) in [
        ("impersonate-group", "\"groups/system:masters\""),
        ("impersonate-uid", "uids"),
        ("impersonate-extra-a", "userextras"),
    ] {
        let refusal = as_ann().header(header, "system:masters").await.refused(403, "Forbidden");
        assert_contains(
            refusal,
            &format!("resources: [{resource}], resourceNames: [c], verbs: [impersonate]"),
        );
    }
    let named_away = who_am_i(&client.over_http1())
        .header("impersonate-user", "ann")
        .header("connection", "impersonate-user");
    assert_eq!(user(named_away).await["username"], "ann");
}

#[tokio::test]
async fn a_grant_to_impersonate_can_be_limited_to_given_names() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let account = "system:serviceaccount:web:deployer";
    let rules = json!([
        may_use(&[]),
        rule(&["*"], &["create"], &[]),
        rule(&[&format!("users/{account}"), "groups/team/a"], &["impersonate"], &["c"]),
    ]);
    let client = proxy.client(&tenant.caller("flux", &rules).await, &id);
    let as_account = || who_am_i(&client).header("impersonate-user", account);

    let seen = user(as_account().header("impersonate-group", "team/a")).await;
    assert_eq!((&seen["username"], &seen["groups"][0]), (&json!(account), &json!("team/a")));
    for call in [
        who_am_i(&client).header("impersonate-user", "admin"),
        who_am_i(&client).header("impersonate-user", "*"),
        who_am_i(&client).header("impersonate-user", ""),
        as_account().header("impersonate-user", "admin"),
        as_account().header("impersonate-group", "team"),
        as_account().header("impersonate-group", "team/a, system:masters"),
        as_account()
            .header("impersonate-group", "team/a")
            .header("impersonate-group", "system:masters"),
    ] {
        call.await.refused(403, "Forbidden");
    }
}

#[tokio::test]
async fn callers_move_to_impersonation_one_at_a_time_and_by_the_clusters_labels() {
    let tenant = Tenant::new().await;
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    let prod = tenant.enrol_in("prod", "prod", &kubeconfig).await;
    let dev = tenant.enrol_in("dev", "dev", &kubeconfig).await;
    let overrides = json!([
        {"users": [tenant.user("moved")], "labelSelector": "env=dev", "mode": "impersonate"},
        {"groups": ["operators"], "mode": "impersonate"},
    ]);
    let proxy = tenant.proxy().with(&json!({"identity": {"overrides": overrides}})).start().await;
    let moved = tenant.caller("moved", &everything()).await;
    let staying = tenant.caller("staying", &everything()).await;
    let seen_as = async |client: Client| user(who_am_i(&client)).await["username"].take();

    assert_eq!(
        seen_as(proxy.client(&moved, &dev)).await,
        format!("fleetgate:{}", tenant.user("moved"))
    );
    assert_eq!(seen_as(proxy.client(&moved, &prod)).await, "admin");
    assert_eq!(seen_as(proxy.client(&staying, &dev)).await, "admin");
    assert_eq!(seen_as(proxy.operator(&prod)).await, "fleetgate:operator");

    tenant.enrol_in("prod", "dev", &kubeconfig).await;
    proxy.status_when(&dev, |status| status["labels"]["env"] == "prod").await;
    assert_eq!(seen_as(proxy.client(&moved, &dev)).await, "admin");
}

#[tokio::test]
async fn a_kubeconfigs_as_cannot_be_overridden_or_combined() {
    let tenant = Tenant::new().await;
    let mut kubeconfig = tenant.fleet.a.admin().kubeconfig();
    kubeconfig["users"][0]["user"]["as"] = "viewer".into();
    let id = tenant.enrol("c", &kubeconfig).await;

    let proxy = tenant.proxy().start().await;
    assert_eq!(user(who_am_i(&proxy.operator(&id))).await["username"], "viewer");
    who_am_i(&proxy.operator(&id))
        .header("impersonate-group", "system:masters")
        .await
        .refused(403, "Forbidden");

    let proxy = tenant.proxy().with(&json!({"identity": {"mode": "impersonate"}})).start().await;
    assert_contains(
        who_am_i(&proxy.operator(&id)).await.refused(503, "InvalidCluster"),
        "cannot be combined",
    );
}

/// The lab's API server is too old for constrained impersonation, but answers the review for it.
#[tokio::test]
async fn a_credential_that_may_impersonate_with_constraints_draws_no_warning() {
    let tenant = Tenant::new().await;
    let cluster = &tenant.fleet.a;
    let own =
        cluster.anonymous().with_token(&cluster.token("default", &tenant.ns, &json!({})).await);
    let id = tenant.enrol("c", &own.kubeconfig()).await;
    let settings = json!({"identity": {"mode": "impersonate"}, "health": {"interval": "200ms"}});
    let proxy = tenant.proxy().with(&settings).start().await;
    proxy.warning(&id, "ImpersonationRefused").await;

    let rules = json!([{"apiGroups": ["authentication.k8s.io"], "resources": ["users"], "verbs": ["impersonate:user-info"]}]);
    cluster.grant("", &format!("system:serviceaccount:default:{}", tenant.ns), &rules).await;
    proxy.status_when(&id, |status| status["warnings"] == json!([])).await;
}
