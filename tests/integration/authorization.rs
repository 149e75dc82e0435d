//! A grant gives what it says, and no more.

use lab::{Kubectl, Scripted, repository};
use serde_json::json;

use crate::support::{Tenant, assert_contains, code, everything, may_use, rule};

#[tokio::test]
async fn no_grant_gives_the_same_403_for_a_real_and_an_absent_cluster() {
    let tenant = Tenant::new().await;
    let real = tenant.enrol("real", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let token = tenant.caller("nobody", &json!([])).await;

    let mut seen = Vec::new();
    for (id, name) in [(real, "real"), (tenant.id("secret", "fake"), "fake")] {
        let answer = proxy.client(&token, &id).get("/api/v1/pods").await;
        let rule = format!(
            "{{apiGroups: [secret.fleetgate.dev], resources: [clusters], resourceNames: [{name}], verbs: [use]}}"
        );
        assert_contains(answer.refused(403, "Forbidden"), &rule);
        seen.push(format!("{answer:?}").replace(name, "NAME"));
    }
    assert_eq!(seen[0], seen[1]);
}

#[tokio::test]
async fn a_role_for_one_cluster_resource_or_verb_gives_no_more() {
    let tenant = Tenant::new().await;
    let neighbour = Tenant::new().await;
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    let one = tenant.enrol("one", &kubeconfig).await;
    let two = tenant.enrol("two", &kubeconfig).await;
    let proxy = tenant.proxy().start().await;
    let rules = json!([
        may_use(&["one", "two"]),
        rule(&["configmaps", "deployments.apps"], &["list"], &["one"]),
        rule(&["deployments.apps/scale", "pods/exec"], &["get"], &["one"]),
    ]);
    let token = tenant.caller("narrow", &rules).await;

    // A 404 is the cluster's own, so the request was let through.
    for (id, line, expected) in [
        (&one, "GET /api/v1/configmaps", 200),
        (&one, "GET /apis/apps/v1/namespaces/default/deployments", 200),
        (&one, "GET /apis/apps/v1/namespaces/default/deployments/d/scale", 404),
        (&one, "GET /apis/apps/v1/namespaces/default/deployments/d", 403),
        (&one, "GET /api/v1/configmaps?watch=1", 403),
        (&one, "GET /api/v1/secrets", 403),
        (&one, "DELETE /api/v1/namespaces/default/configmaps", 403),
        (&one, "GET /api/v1/namespaces/default/pods/p/exec", 403),
        (&one, "GET /metrics", 403),
        (&two, "GET /apis/apps/v1", 200),
        (&two, "GET /version", 200),
        (&two, "GET /api/v1/configmaps", 403),
        (&tenant.id("secret", "three"), "GET /version", 403),
        (&tenant.id("capi", "one"), "GET /version", 403),
        (&neighbour.id("secret", "one"), "GET /version", 403),
    ] {
        assert_eq!(code(&proxy.client(&token, id), line).await, expected, "{id} {line}");
    }
}

#[tokio::test]
async fn a_wildcard_read_only_role_without_use_gives_nothing() {
    let tenant = Tenant::new().await;
    let id = tenant.enrol("c", &tenant.fleet.a.admin().kubeconfig()).await;
    let proxy = tenant.proxy().start().await;
    let token = tenant.caller("collector", &json!([])).await;
    let read_all =
        json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}]);
    tenant.fleet.management.grant("", &tenant.user("collector"), &read_all).await;
    for line in ["GET /version", "GET /api/v1/secrets", "GET /api/v1/namespaces/default"] {
        assert_eq!(code(&proxy.client(&token, &id), line).await, 403, "{line}");
    }
}

#[tokio::test]
async fn file_clusters_need_a_grant_at_cluster_scope() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let file = json!({"sources": {"file": [{"name": "f", "namespace": tenant.ns, "path": "f"}]}});
    let builder = tenant.proxy().with(&file).with(&json!({"authorization": {"cacheDeniedFor": 0}}));
    builder.folder.write("f", server.kubeconfig().to_string());
    let proxy = builder.start().await;
    let client =
        proxy.client(&tenant.caller("owner", &everything()).await, &tenant.id("file", "f"));

    assert_contains(client.get("/api").await.refused(403, "Forbidden"), "a ClusterRole");
    let rules = json!([{"apiGroups": ["file.fleetgate.dev"], "resources": ["clusters"], "resourceNames": ["f"], "verbs": ["use"]}]);
    tenant.fleet.management.grant("", &tenant.user("owner"), &rules).await;
    client.get("/api").await.ok();
}

#[tokio::test]
async fn a_fleet_wide_role_costs_two_reviews_unless_broad_reviews_are_off() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let mut ids = Vec::new();
    for number in 0..10 {
        ids.push(tenant.enrol(&format!("c{number}"), &server.kubeconfig()).await);
    }
    let token = tenant.caller("controller", &json!([])).await;
    tenant.fleet.management.grant("", &tenant.user("controller"), &everything()).await;

    for (broad, reviews) in [(true, 2.0), (false, 30.0)] {
        let settings = json!({"authorization": {"broadReviews": broad, "cacheAllowedFor": "1h"}});
        let proxy = tenant.proxy().with(&settings).start().await;
        for id in &ids {
            proxy.client(&token, id).get("/api/v1/pods").await.ok();
            proxy.client(&token, id).get("/api/v1/nodes").await.ok();
        }
        assert_eq!(
            proxy.metric("fleetgate_review_cache_misses_total{review=\"access\"}").await,
            reviews
        );
    }
}

#[tokio::test]
async fn the_example_role_gives_what_its_comment_says() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let ns = &tenant.ns;
    let management = &tenant.fleet.management;
    tenant.apply(&lab::fixtures::capi_cluster(ns, "prod-1")).await;
    tenant.apply(&lab::fixtures::eks_secret(ns, "prod-1", &server.kubeconfig())).await;
    let example = std::fs::read_to_string(repository().join("config/caller-rbac.yaml")).unwrap();
    Kubectl::new(&management.admin()).feed("create -f -", example.replace("team-a", ns)).await.ok();
    let proxy = tenant.proxy().start().await;
    let token = tenant.caller("controller", &json!([])).await;

    let client = proxy.client(&token, &tenant.id("capi", "prod-1"));
    assert_eq!(code(&client, "GET /api/v1/pods").await, 200);
    assert_eq!(code(&client, "PATCH /apis/apps/v1/namespaces/a/deployments/d/scale").await, 200);
    assert_eq!(code(&client, "PATCH /apis/apps/v1/namespaces/a/deployments/d").await, 403);
}

#[tokio::test]
async fn a_grant_for_one_file_cluster_is_none_for_its_namesake_in_another_namespace() {
    let tenant = Tenant::new().await;
    let files = ["dev", "prod"].map(|it| json!({"name": "main", "namespace": it, "path": "f"}));
    let builder = tenant.proxy().with(&json!({"sources": {"file": files}}));
    builder.folder.write("f", Scripted::plain().await.kubeconfig().to_string());
    let proxy = builder.start().await;
    let token = tenant.caller("developer", &json!([])).await;
    let names = ["main", "main:dev"];
    let rules = json!([{"apiGroups": ["file.fleetgate.dev"], "resources": ["clusters"], "resourceNames": names, "verbs": ["use"]}]);
    tenant.fleet.management.grant("", &tenant.user("developer"), &rules).await;

    proxy.client(&token, "file/dev/main").get("/api").await.ok();
    let refusal = proxy.client(&token, "file/prod/main").get("/api").await;
    assert_contains(refusal.refused(403, "Forbidden"), "resourceNames: [main:prod]");
}
