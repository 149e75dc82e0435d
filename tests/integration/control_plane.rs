//! A failure in the control plane is reported and affects only its own part of the fleet. A replica
//! that cannot read a source never claims to be up to date.

use std::collections::HashSet;
use std::sync::Mutex;

use lab::fixtures::{capi_cluster, eks_secret};
use lab::{Action, Interceptor, Proxy, Relay, Scripted, until};
use serde_json::{Value, json};

use crate::support::*;

fn source_up(source: &str, namespace: &str) -> String {
    format!("fleetgate_source_up{{namespace=\"{namespace}\",source=\"{source}\"}}")
}

async fn clusters_by_admin(proxy: &Proxy, more: &[&str]) -> lab::Output {
    let address = proxy.admin_address.to_string();
    fleetgate(&[&["clusters", "--admin", &address], more].concat(), "").await
}

async fn fleet_api(proxy: &Proxy, path: &str) -> lab::Answer {
    proxy.anonymous().with_token(Proxy::OPERATOR_TOKEN).get(&format!("/fleet/v1/{path}")).await
}

fn reads_own_uid() -> Value {
    json!([{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]}])
}

fn reads_secrets() -> Value {
    json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "list", "watch"]}])
}

#[tokio::test]
async fn a_namespace_that_cannot_be_read_delays_readiness_only_briefly_and_shows_everywhere() {
    let a = Tenant::new().await;
    let b = Tenant::new().await;
    let server = Scripted::plain().await;
    let management = &a.fleet.management;
    let allowed = a.enrol("c", &server.kubeconfig()).await;
    let denied = b.enrol("c", &server.kubeconfig()).await;
    let own = management.anonymous().with_token(&a.caller("fleetgate", &reads_secrets()).await);
    management.grant("", &a.user("fleetgate"), &reads_own_uid()).await;
    let spawn = |sync_timeout: &str, namespaces: &[&String]| {
        let settings = json!({"sources": {"secret": [{"namespaces": namespaces}]}, "management": {"syncTimeout": sync_timeout}});
        let builder = proxy().managed_by(management).with(&settings);
        builder.folder.write("management", own.kubeconfig().to_string());
        builder.spawn()
    };
    let patient = spawn("1h", &[&a.ns, &b.ns]);
    let with_nothing = spawn("1ms", &[&b.ns]);
    for proxy in [&patient, &with_nothing] {
        proxy.answers("/livez").await;
        proxy.metric_when("fleetgate_management_up", |up| up == 1.0).await;
    }
    let proxy = spawn("2s", &[&a.ns, &b.ns]);
    proxy.answers("/readyz").await;
    for unready in [patient, with_nothing] {
        assert_eq!(unready.admin("/readyz").await.code, 503);
    }

    proxy.operator(&allowed).get("/api").await.ok();
    proxy.operator(&a.id("secret", "absent")).get("/api").await.refused(503, "UnknownCluster");
    assert_contains(proxy.operator(&denied).get("/api").await.refused(503, "NotReady"), &b.ns);
    for path in ["clusters", "clusters?source=secret", "query/api"] {
        assert_contains(fleet_api(&proxy, path).await.refused(503, "NotReady"), &b.ns);
    }
    let narrowed = fleet_api(&proxy, &format!("clusters?namespace={}", a.ns)).await.ok().json();
    assert_eq!(narrowed["items"][0]["id"], allowed);
    let query = fleet_api(&proxy, &format!("query/api?clusterNamespace={}", a.ns)).await.ok();
    assert_contains(query.text(), r#""succeeded":1"#);
    assert_eq!(server.last().target, "/api");

    assert_eq!(proxy.metric(&source_up("secret", &a.ns)).await, 1.0);
    assert_eq!(proxy.metric(&source_up("secret", &b.ns)).await, 0.0);
    let cause = format!("the secret source in namespace {} has not been up to date", b.ns);
    assert_contains(proxy.admin("/").await.text(), &cause);
    assert_contains(clusters_by_admin(&proxy, &[]).await.failed(), &cause);
    clusters_by_admin(&proxy, &["-n", &a.ns]).await.ok();
    let remote = proxy.try_admin_at("remote.example", "GET", "/health").await.unwrap().text();
    assert!(remote.contains(&b.ns) && !remote.contains("forbidden"), "{remote}");

    management.grant(&b.ns, &a.user("fleetgate"), &reads_secrets()).await;
    proxy.metric_when(&source_up("secret", &b.ns), |up| up == 1.0).await;
    assert_eq!(
        fleet_api(&proxy, "clusters").await.ok().json()["items"].as_array().unwrap().len(),
        2
    );
}

#[tokio::test]
async fn a_resource_that_cannot_be_listed_or_discovered_is_never_taken_for_an_empty_one() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let plain = tenant.enrol("plain", &server.kubeconfig()).await;
    let stranger = tenant.caller("stranger", &json!([])).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    for is_starting in [false, true] {
        management.set(move |call| match call.path.as_str() {
            // An API server that is starting has not loaded its CRDs. It leaves their groups out of
            // `/apis`, and answers 503 only when a group is requested by name.
            "/apis" if is_starting => Action::Reply(json!({"groups": []})),
            "/apis/cluster.x-k8s.io" if is_starting => Action::Fail(503),
            path if path.starts_with("/apis/cluster.x-k8s.io/") && path.ends_with("/clusters") => {
                Action::Fail(500)
            }
            _ => Action::Pass,
        });
        let settings = json!({"management": {"syncTimeout": "1s"}});
        let proxy = tenant.proxy().through(&management).with(&settings).start().await;
        proxy.operator(&plain).get("/api").await.ok();
        let answer = proxy.operator(&tenant.id("capi", "c")).get("/api").await;
        answer.refused(503, "NotReady");
        assert_eq!(proxy.metric(&source_up("capi", &tenant.ns)).await, 0.0);
        fleet_api(&proxy, "clusters?source=secret").await.ok();
        let answer = proxy.anonymous().with_token(&stranger).get("/fleet/v1/clusters").await;
        assert!(!answer.refused(503, "NotReady").contains(&tenant.ns));
    }
}

#[tokio::test]
async fn a_call_that_hangs_is_given_up_and_made_again() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    tenant.apply(&capi_cluster(&tenant.ns, "c")).await;
    tenant.apply(&eks_secret(&tenant.ns, "c", &server.kubeconfig())).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let seen = Mutex::new(HashSet::new());
    management.set(move |call| {
        match seen.lock().unwrap().insert((call.path.clone(), call.is_watch)) {
            true => Action::Hang,
            false => Action::Pass,
        }
    });
    let settings = json!({"management": {"timeout": "1s", "syncTimeout": "1h"}});
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    let id = tenant.id("capi", "c");
    proxy.healthy(&id).await;
    tenant.delete(&capi_cluster(&tenant.ns, "c")).await;
    proxy.status_when(&id, Value::is_null).await;
}

#[tokio::test]
async fn a_secret_that_cannot_be_read_holds_up_only_its_own_cluster() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let good = tenant.enrol("good", &server.kubeconfig()).await;
    let bad = tenant.enrol("bad", &server.kubeconfig()).await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let spoil = || {
        management
            .set(|call| if call.path.ends_with("/bad") { Action::Fail(500) } else { Action::Pass })
    };
    spoil();
    let spawn = |sync_timeout| {
        let settings = json!({"management": {"syncTimeout": sync_timeout}});
        tenant.proxy().through(&management).with(&settings).spawn()
    };
    let patient = spawn("1h");
    let proxy = spawn("2s");
    patient.answers("/livez").await;
    patient.in_state(&bad, "invalid").await;
    proxy.answers("/readyz").await;
    assert_eq!(patient.admin("/readyz").await.code, 503);
    proxy.operator(&good).get("/api").await.ok();
    assert_contains(proxy.operator(&bad).get("/api").await.refused(503, "NotReady"), "500 spoilt");
    assert_contains(&proxy.in_state(&bad, "invalid").await["message"], "cannot be read");
    assert_contains(fleet_api(&proxy, "query/api").await.text(), r#""reason":"NotReady""#);

    management.set(|_| Action::Pass);
    proxy.healthy(&bad).await;
    spoil();
    tenant.enrol("bad", &server.kubeconfig_with("rotated")).await;
    assert_contains(proxy.warning(&bad, "SourceDown").await, "an earlier version is in use");
}

#[tokio::test]
async fn a_replica_that_loses_its_watch_says_so_and_serves_only_as_long_as_it_is_told_to() {
    let tenant = Tenant::new().await;
    let (server, _feeds) = Scripted::streaming().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let management = &tenant.fleet.management;
    let own = management.anonymous().with_token(&tenant.caller("fleetgate", &json!([])).await);
    management.grant("", &tenant.user("fleetgate"), &reads_own_uid()).await;
    let binding = management.grant(&tenant.ns, &tenant.user("fleetgate"), &reads_secrets()).await;
    let start = async |limit: Value| {
        let builder = proxy().managed_by(management).with(&json!({
            "sources": {"secret": [{"namespaces": [tenant.ns]}]},
            "management": {"watchTimeout": "1s", "serveUnwatchedFor": limit},
        }));
        builder.folder.write("management", own.kubeconfig().to_string());
        builder.start().await
    };
    let unlimited = start(Value::Null).await;
    let limited = start("1s".into()).await;
    let mut watch = limited.operator(&id).get(WATCH).open().await.ok();

    tenant.delete(&binding).await;
    assert_contains(unlimited.warning(&id, "SourceDown").await, "forbidden");
    assert_eq!(unlimited.metric(&source_up("secret", &tenant.ns)).await, 0.0);
    fleet_api(&unlimited, "clusters").await.refused(503, "NotReady");
    assert_eq!(watch.event().await, None);
    assert_contains(
        limited.operator(&id).get("/api").await.refused(503, "NotReady"),
        "serveUnwatchedFor",
    );
    unlimited.operator(&id).get("/api").open().await.ok();

    tenant.unenrol("c").await;
    tenant.apply(&binding).await;
    for proxy in [unlimited, limited] {
        proxy.status_when(&id, Value::is_null).await;
        proxy.metric_when(&source_up("secret", &tenant.ns), |up| up == 1.0).await;
    }
}

#[tokio::test]
async fn watches_that_open_and_show_nothing_do_not_count_as_working() {
    let tenant = Tenant::new().await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let settings = json!({"management": {"timeout": "1s", "watchTimeout": "1s"}});
    for is_silent in [false, true] {
        management.set(|_| Action::Pass);
        let proxy = tenant.proxy().through(&management).with(&settings).start().await;
        let (watches, counter) = tokio::sync::watch::channel(0);
        management.set(move |call| {
            if !(call.is_watch && call.path.ends_with("/secrets")) {
                return Action::Pass;
            }
            watches.send_modify(|count| *count += 1);
            if is_silent { Action::GoSilent } else { Action::EndAtOnce }
        });
        let state_after = async |count: u32| {
            until("more watches", async || *counter.borrow() >= count).await;
            let health = proxy.admin("/health").await.json();
            let mut sources = health["sources"].as_array().unwrap().iter();
            sources.find(|source| source["source"] == "secret").unwrap().clone()
        };
        let first = state_after(4).await;
        let later = state_after(5).await;
        assert_eq!((&later["up"], &later["since"]), (&json!(false), &first["since"]));

        management.set(|_| Action::Pass);
        proxy.metric_when(&source_up("secret", &tenant.ns), |up| up == 1.0).await;
    }
}

#[tokio::test]
async fn a_replica_whose_own_credential_is_rejected_does_not_take_its_list_for_whole() {
    let tenant = Tenant::new().await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let settings = json!({"management": {"watchTimeout": "1s"}});
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    management.set(|_| Action::Fail(401));
    proxy.metric_when("fleetgate_management_up", |up| up == 0.0).await;
    proxy.metric_when(&source_up("secret", &tenant.ns), |up| up == 0.0).await;
    fleet_api(&proxy, "clusters").await.refused(503, "NotReady");
}

#[tokio::test]
async fn the_error_of_a_list_across_namespaces_is_kept_from_tenants() {
    let management = Interceptor::before(&fleet().await.management).await;
    let settings = json!({
        "sources": {"secret": [{"namespaces": ["*"], "labelSelector": "nobody=has-this"}]},
        "management": {"watchTimeout": "1s"},
    });
    let proxy = proxy().through(&management).with(&settings).start().await;
    management.set(|call| if call.is_watch { Action::Fail(500) } else { Action::Pass });
    proxy.metric_when(&source_up("secret", ""), |up| up == 0.0).await;
    let message = proxy.operator("secret/team-a/c").get("/api").await.refused(503, "NotReady");
    assert!(!message.contains("spoilt"), "{message}");
    assert_contains(proxy.admin("/health").await.text(), "spoilt");
}

#[tokio::test]
async fn a_management_cluster_that_goes_silent_shows_everywhere() {
    let tenant = Tenant::new().await;
    let server = Scripted::plain().await;
    let id = tenant.enrol("c", &server.kubeconfig()).await;
    let management = &tenant.fleet.management;
    let link = Relay::to(management.address).await;
    let builder =
        tenant.proxy().with(&json!({"management": {"timeout": "2s", "watchTimeout": "1s"}}));
    builder
        .folder
        .write("management", management.admin().via(link.address).kubeconfig().to_string());
    let proxy = builder.start().await;

    link.freeze();
    proxy.metric_when("fleetgate_management_up", |up| up == 0.0).await;
    proxy.metric_when(&source_up("secret", &tenant.ns), |up| up == 0.0).await;
    let cause = "the management cluster has not answered since";
    assert_contains(proxy.admin("/").await.text(), cause);
    assert_contains(clusters_by_admin(&proxy, &[]).await.failed(), cause);
    // Nobody can add a cluster while the management cluster is down, so the list is still complete.
    let kubectl = lab::Kubectl::new(&proxy.operator(&id));
    let listed = run_beside(&kubectl, "clusters").await.failed();
    assert!(listed.contains(cause) && listed.contains(&id), "{listed}");
    proxy.operator(&id).get("/api").await.ok();

    link.mend();
    until("recovery", async || clusters_by_admin(&proxy, &[]).await.code == Some(0)).await;
}
