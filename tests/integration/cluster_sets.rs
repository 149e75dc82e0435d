//! Grants for a set of clusters, which a selector on their labels defines.

use lab::{Client, Scripted};
use serde_json::{Value, json};

use crate::support::{Tenant, WATCH, assert_contains, finer_grants, fleetgate, may_use, rule};

const REVIEWS: &str = "fleetgate_review_cache_misses_total{review=\"access\"}";

fn whole_set() -> Value {
    json!([may_use(&["set:prod"]), rule(&["pods"], &["list", "watch"], &["set:prod"])])
}

async fn listed(client: &Client, query: &str) -> usize {
    let list = client.get(&format!("/fleet/v1/clusters?{query}")).await.ok().json();
    list["items"].as_array().unwrap().len()
}

#[tokio::test]
async fn a_cluster_that_leaves_the_set_is_refused_at_once_and_its_streams_end() {
    let tenant = Tenant::new().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let id = tenant.enrol_in("prod", "c", &server.kubeconfig()).await;
    // With these, only the label can end the access.
    let long_memory = json!({"authorization": {"cacheAllowedFor": "1h", "recheckInterval": "1h"}});
    let proxy = tenant.proxy().with(&finer_grants()).with(&long_memory).start().await;
    let by_set = proxy.client(&tenant.caller("by-set", &whole_set()).await, &id);
    let rules = json!([may_use(&["c"]), rule(&["pods"], &["watch"], &["c"])]);
    let by_name = proxy.client(&tenant.caller("by-name", &rules).await, &id);
    let mut outliving = by_name.get(WATCH).open().await.ok();
    let feed = feeds.recv().await.unwrap();
    let mut watch = by_set.get(WATCH).open().await.ok();
    assert_eq!(proxy.healthy(&id).await["sets"], json!(["prod"]));

    tenant.enrol_in("retired", "c", &server.kubeconfig()).await;
    proxy.status_when(&id, |status| status["labels"]["env"] == "retired").await;
    by_set.get("/api/v1/pods").await.refused(403, "Forbidden");
    assert_eq!(watch.event().await, None);
    feed.send("{}\n").await;
    assert_eq!(outliving.event().await, Some(json!({})));

    tenant.enrol_in("prod", "c", &server.kubeconfig()).await;
    proxy.status_when(&id, |status| status["labels"]["env"] == "prod").await;
    by_set.get(WATCH).open().await.ok();
}

#[tokio::test]
async fn a_fleet_watch_follows_the_set() {
    let tenant = Tenant::new().await;
    let kubeconfig = Scripted::plain().await.kubeconfig();
    let id = tenant.enrol_in("dev", "c", &kubeconfig).await;
    let rarely = json!({"authorization": {"recheckInterval": "1h"}});
    let proxy = tenant.proxy().with(&finer_grants()).with(&rarely).start().await;
    proxy.healthy(&id).await;
    let client = proxy.anonymous().with_token(&tenant.caller("app", &whole_set()).await);
    let path = "/fleet/v1/clusters?watch=true&allowWatchBookmarks=true";
    let mut watch = client.get(path).open().await.ok();
    assert_eq!(watch.event().await.unwrap()["type"], "BOOKMARK");

    for (env, expected) in [("prod", "ADDED"), ("dev", "DELETED")] {
        tenant.enrol_in(env, "c", &kubeconfig).await;
        let mut event = watch.event().await.unwrap();
        while event["type"] == "MODIFIED" {
            event = watch.event().await.unwrap();
        }
        assert_eq!(event["type"], expected);
        assert_eq!(event["object"]["labels"]["env"], "prod");
    }
}

#[tokio::test]
async fn a_refusal_is_the_same_for_a_member_of_the_set_another_cluster_and_an_absent_one() {
    let tenant = Tenant::new().await;
    let kubeconfig = Scripted::plain().await.kubeconfig();
    tenant.enrol_in("prod", "inner", &kubeconfig).await;
    tenant.enrol_in("dev", "outer", &kubeconfig).await;
    let proxy = tenant.proxy().with(&finer_grants()).start().await;
    let token = tenant.caller("nobody", &json!([])).await;

    let refusal = async |name: &str| {
        let answer = proxy.client(&token, &tenant.id("secret", name)).get("/api/v1/pods").await;
        answer.refused(403, "Forbidden");
        format!("{answer:?}").replace(name, "NAME")
    };
    assert_eq!(refusal("inner").await, refusal("ghost").await);
    assert_eq!(refusal("outer").await, refusal("ghost").await);
}

#[tokio::test]
async fn a_sets_grant_costs_a_few_reviews_however_many_clusters_there_are() {
    let tenant = Tenant::new().await;
    // A thousand members and 200 other clusters, in 100 namespaces.
    let entry = |number: usize| {
        let env = if number < 1000 { "prod" } else { "dev" };
        let namespace = format!("team-{}", number % 100);
        json!({"name": format!("c{number}"), "namespace": namespace, "path": "shared", "labels": {"env": env}})
    };
    let settings = json!({
        "sources": {"file": Vec::from_iter((0..1200).map(entry))},
        "authorization": {"cacheAllowedFor": "1h", "cacheDeniedFor": "1h"},
    });
    let proxy = tenant.proxy().with(&finer_grants()).with(&settings).start().await;
    let token = tenant.caller("controller", &json!([])).await;
    let rules = whole_set().to_string().replace("secret.fleetgate", "file.fleetgate");
    let rules = serde_json::from_str(&rules).unwrap();
    tenant.fleet.management.grant("", &tenant.user("controller"), &rules).await;

    let client = proxy.anonymous().with_token(&token);
    assert_eq!(listed(&client, "labelSelector=env%3Dprod").await, 1000);
    for number in 0..100 {
        let member = client.cluster(&format!("file/team-{number}/c{number}"));
        member.get("/api/v1/namespaces/web/pods").await.refused(503, "InvalidCluster");
    }
    let reviews = proxy.metric(REVIEWS).await;
    assert!(reviews < 20.0, "{reviews} reviews");
    assert_eq!(listed(&client, "").await, 1000);
}

#[tokio::test]
async fn a_cluster_role_binding_for_a_set_costs_no_review_for_each_namespace() {
    let tenant = Tenant::new().await;
    let kubeconfig = Scripted::plain().await.kubeconfig();
    let mut namespaces = Vec::new();
    for _ in 0..25 {
        let other = Tenant::new().await;
        other.enrol_in("prod", "member", &kubeconfig).await;
        other.enrol_in("dev", "other", &kubeconfig).await;
        namespaces.push(other.ns);
    }
    let sources = json!({"sources": {"secret": [{"namespaces": namespaces}]}});
    let long_memory = json!({"authorization": {"cacheAllowedFor": "1h", "cacheDeniedFor": "1h"}});
    let proxy =
        tenant.proxy().with(&finer_grants()).with(&sources).with(&long_memory).start().await;
    let token = tenant.caller("controller", &json!([])).await;
    tenant.fleet.management.grant("", &tenant.user("controller"), &whole_set()).await;

    assert_eq!(listed(&proxy.anonymous().with_token(&token), "labelSelector=env%3Dprod").await, 25);
    assert_eq!(proxy.metric(REVIEWS).await, 2.0);
}

#[tokio::test]
async fn a_set_that_is_written_wrongly_is_refused_with_the_cause() {
    let folder = lab::Folder::new();
    for (sets, cause) in [
        ("{Prod: env=prod}", "lower-case"),
        ("{prod/web: env=prod}", "lower-case"),
        ("{prod: ''}", "no selector"),
        ("{prod: 'env:prod'}", "env:prod"),
    ] {
        let start = "apiVersion: fleetgate.dev/v1\nkind: ProxyConfig\ntls: {certFile: a, keyFile: b}\nsources: {capi: {}}";
        let file =
            folder.write("config", format!("{start}\nauthorization: {{clusterSets: {sets}}}\n"));
        assert_contains(fleetgate(&["check", "--config", &file], "").await.failed(), cause);
    }
}

#[tokio::test]
async fn a_stream_follows_its_grant_from_a_set_to_the_clusters_own_name() {
    let tenant = Tenant::new().await;
    let (server, mut feeds) = Scripted::streaming().await;
    let id = tenant.enrol_in("prod", "c", &server.kubeconfig()).await;
    let soon = json!({"authorization": {"cacheAllowedFor": "100ms", "cacheDeniedFor": 0, "recheckInterval": "100ms"}});
    let proxy = tenant.proxy().with(&finer_grants()).with(&soon).start().await;
    let (management, user) = (&tenant.fleet.management, &tenant.user("app"));
    let client = proxy.client(&tenant.caller("app", &json!([may_use(&["c"])])).await, &id);
    let by_set = management
        .grant(&tenant.ns, user, &json!([rule(&["pods"], &["watch"], &["set:prod"])]))
        .await;
    let mut watch = client.get(WATCH).open().await.ok();

    management.grant(&tenant.ns, user, &json!([rule(&["pods"], &["watch"], &["c"])])).await;
    tenant.delete(&by_set).await;
    let reviews = async |more| {
        let before = proxy.metric(REVIEWS).await;
        proxy.metric_when(REVIEWS, |count| count > before + more).await;
    };
    reviews(20.0).await;
    tenant.enrol_in("dev", "c", &server.kubeconfig()).await;
    proxy.status_when(&id, |status| status["sets"].is_null()).await;
    reviews(20.0).await;
    feeds.recv().await.unwrap().send("{}\n").await;
    assert_eq!(watch.event().await, Some(json!({})));
}
