//! What a lock stops, and where that shows.

use std::time::Duration;

use jiff::Timestamp;
use lab::fixtures::{config_map, labelled_secret};
use lab::{Kubectl, Publisher, eventually};

use super::*;

const POD: &str = "/api/v1/namespaces/web/pods/a";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/web/leases/leader";

#[tokio::test]
async fn each_level_and_each_list_of_resources_stops_exactly_its_requests() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let proxy = setting.proxy().start().await;
    let client = proxy.operator(id);
    let requests = [
        ("delete", format!("DELETE {MAP}")),
        ("delete-all", "DELETE /apis/apps/v1/namespaces/web/deployments".into()),
        ("evict", format!("POST {POD}/eviction")),
        ("patch", format!("PATCH {MAP}")),
        ("dry-run", format!("PATCH {MAP}?dryRun=All")),
        ("scale", "PUT /apis/apps/v1/namespaces/web/deployments/a/scale".into()),
        ("exec", format!("GET {POD}/exec?command=sh")),
        ("get", format!("GET {MAP}")),
        ("log", format!("GET {POD}/log")),
        ("discover", "GET /apis".into()),
        ("get-lease", format!("GET {LEASE}")),
        ("renew-lease", format!("PUT {LEASE}")),
        ("delete-lease", format!("DELETE {LEASE}")),
        ("whoami", "POST /apis/authentication.k8s.io/v1/selfsubjectreviews".into()),
    ];
    for (spec, expected) in [
        (json!({"level": "deletions"}), "delete delete-all evict delete-lease"),
        (json!({}), "delete delete-all evict patch dry-run scale exec delete-lease"),
        (
            json!({"level": "all"}),
            "delete delete-all evict patch dry-run scale exec get log discover delete-lease",
        ),
        (json!({"resources": ["pods", "deployments.apps/scale"]}), "evict scale exec"),
        (json!({"level": "all", "resources": ["configmaps"]}), "delete patch dry-run get"),
        (json!({"level": "all", "resources": ["nonresource"]}), "discover"),
        (json!({"resources": ["leases.coordination.k8s.io"]}), "renew-lease delete-lease"),
        (json!({"level": "deletions", "resources": ["*"]}), "delete delete-all evict delete-lease"),
    ] {
        let lock = setting.lock(&proxy, "any", spec.clone()).await;
        server.forget();
        let mut stopped = Vec::new();
        for (name, line) in &requests {
            if is_locked(&client, line).await {
                stopped.push(*name);
            }
        }
        assert_eq!(stopped.join(" "), expected, "{spec}");
        assert_eq!(server.requests().len(), requests.len() - stopped.len());
        setting.lift(&proxy, &lock).await;
    }
}

#[tokio::test]
async fn a_lock_covers_the_callers_and_clusters_that_it_names_and_follows_labels() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let tenant = &setting.tenant;
    let prod = setting.enrol(&server, 1).await.remove(0);
    let dev = tenant.enrol_in("dev", "dev", &server.kubeconfig()).await;
    let token = tenant.caller("deployer", &everything()).await;
    let proxy = setting.proxy().start().await;
    let clients = [&prod, &dev].map(|id| [proxy.client(&token, id), proxy.operator(id)]).concat();
    let write = format!("PATCH {MAP}");
    let (deployer, accounts) = (tenant.user("deployer"), "system:serviceaccounts");
    for (spec, expected) in [
        (json!({"users": [deployer]}), [true, false, true, false]),
        (json!({"users": ["operator"], "groups": [accounts]}), [true; 4]),
        (json!({"exceptGroups": ["operators"]}), [true, false, true, false]),
        (json!({"groups": [accounts], "exceptUsers": [deployer]}), [false; 4]),
        (json!({"clusterSelector": "env=prod"}), [true, true, false, false]),
        (json!({"clusters": [dev]}), [false, false, true, true]),
        (json!({"clusterSelector": "env in (prod, test)", "clusters": [dev]}), [true; 4]),
    ] {
        let lock = setting.lock(&proxy, "any", spec.clone()).await;
        for (client, expected) in clients.iter().zip(expected) {
            assert_eq!(is_locked(client, &write).await, expected, "{spec} {}", client.url());
        }
        setting.lift(&proxy, &lock).await;
    }

    setting
        .lock(&proxy, "by-label", json!({"clusterSelector": "env=prod", "users": ["operator"]}))
        .await;
    tenant.enrol_in("prod", "dev", &server.kubeconfig()).await;
    until("the new label to count", async || is_locked(&clients[3], &write).await).await;
    let disguised = clients[3].call("PATCH", MAP).header("impersonate-user", "another");
    disguised.await.refused(403, "Locked");
}

#[tokio::test]
async fn a_tenant_locks_its_own_clusters_and_no_others() {
    for is_watching_all in [false, true] {
        let (setting, other, server) =
            (Setting::new().await, Tenant::new().await, Scripted::plain().await);
        let own = setting.enrol(&server, 1).await.remove(0);
        let foreign = other.enrol("c0", &server.kubeconfig()).await;
        // The second entry selects nothing, and makes the proxy watch every namespace.
        let mut entries = vec![json!({"namespaces": [setting.tenant.ns, other.ns]})];
        entries.extend(
            is_watching_all.then(|| json!({"namespaces": ["*"], "labelSelector": "no=such"})),
        );
        let proxy = setting.proxy().with(&json!({"sources": {"secret": entries}})).start().await;
        setting
            .tenant
            .apply(&lock(&setting.tenant.ns, "x", &json!({"clusters": [own, foreign]})))
            .await;
        let write = format!("PATCH {MAP}");
        until("the lock", async || is_locked(&proxy.operator(&own), &write).await).await;
        assert!(!is_locked(&proxy.operator(&foreign), &write).await);
        assert_eq!(proxy.healthy(&foreign).await["locks"], Value::Null);
    }
}

#[tokio::test]
async fn only_a_caller_with_a_grant_learns_of_a_lock_and_the_operator_sees_it_everywhere() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let reader = setting.tenant.caller("reader", &json!([may_use(&[])])).await;
    let proxy = setting.proxy().with(&json!({"audit": {"path": "audit.log"}})).start().await;
    let (name, reason) = (format!("{}/inc-42", setting.own), "<b>INC-42</b>\u{1b}[2J");
    setting
        .lock(&proxy, "inc-42", json!({"reason": reason, "until": "2999-01-01T00:00:00Z"}))
        .await;

    let message = proxy.client(&reader, id).call("DELETE", MAP).await.refused(403, "Forbidden");
    assert!(!message.contains("INC-42"), "{message}");
    let shown = r"<b>INC-42</b>\u{1b}[2J";
    assert_eq!(
        proxy.operator(id).call("DELETE", MAP).await.refused(403, "Locked"),
        format!(
            "fleetgate: the lock {name} stops writes in cluster {id} until 2999-01-01T00:00:00Z: {shown}"
        )
    );
    assert_eq!(
        proxy.healthy(id).await["locks"],
        json!([{"name": name, "level": "writes", "reason": shown, "until": "2999-01-01T00:00:00Z", "forEveryone": true}])
    );
    assert_contains(
        proxy.admin("/").await.text(),
        "stops writes by everyone until 2999-01-01T00:00:00Z: &lt;b&gt;INC-42",
    );
    let for_scrapers = proxy.try_admin_at("elsewhere", "GET", "/health").await.unwrap().text();
    assert!(for_scrapers.contains(&name) && !for_scrapers.contains("INC-42"), "{for_scrapers}");
    assert_eq!(proxy.metric(r#"fleetgate_lock{budget="",level="writes""#).await, 1.0);
    let audited = format!(r#""reason":"Locked","lock":"{name}""#);
    let log = || std::fs::read_to_string(proxy.folder().join("audit.log")).unwrap();
    until("the audit line", async || log().contains(&audited)).await;
    let described = run_beside(&Kubectl::new(&proxy.operator(id)), &format!("clusters {id}")).await;
    assert_contains(described.ok(), &format!("lock        {name} stops writes by everyone"));
}

#[tokio::test]
async fn a_lock_ends_the_streams_that_it_covers_on_every_replica_and_leaves_the_rest() {
    let setting = Setting::new().await;
    let cluster = &setting.tenant.fleet.a;
    let id = setting.tenant.enrol("real", &cluster.admin().kubeconfig()).await;
    let ns = cluster.namespace("locks").await;
    let first = setting.proxy().start().await;
    let version = cluster.revision().await;
    let path =
        |plural| format!("/api/v1/namespaces/{ns}/{plural}?watch=true&resourceVersion={version}");
    let mut watches = Vec::new();
    let second = first.replica().await;
    for proxy in [&first, &second] {
        let watch = async |plural| proxy.operator(&id).get(&path(plural)).open().await.ok();
        watches.push((watch("secrets").await, watch("configmaps").await));
    }
    setting.lock(&first, "freeze", json!({})).await;
    setting.lock(&first, "leak", json!({"level": "all", "resources": ["secrets"]})).await;
    for ((secrets, _), proxy) in watches.iter_mut().zip([&first, &second]) {
        while secrets.event().await.is_some() {}
        let again = proxy.operator(&id).get(&path("secrets")).await;
        assert_contains(again.refused(403, "Locked"), "/leak stops all requests");
    }
    cluster.apply(&config_map(&ns, "after")).await;
    for (_, maps) in &mut watches {
        assert_eq!(maps.event().await.unwrap()["object"]["metadata"]["name"], "after");
    }
}

#[tokio::test]
async fn a_write_that_is_held_open_does_not_outlast_a_lock() {
    let setting = Setting::new().await;
    let server = Scripted::start(async |_| std::future::pending().await).await;
    let id = &setting.enrol(&server, 1).await[0];
    let proxy = setting.proxy().start().await;
    let (_rest_of_the_body, body) = lab::streamed();
    let write = tokio::spawn(proxy.operator(id).call("PUT", MAP).streaming(body).into_future());
    until("the write to arrive", async || !server.requests().is_empty()).await;
    setting.lock(&proxy, "freeze", json!({})).await;
    assert_contains(write.await.unwrap().refused(502, "OutcomeUnknown"), "/freeze stops writes");
}

#[tokio::test]
async fn fleet_queries_and_both_kinds_of_can_i_obey_a_lock() {
    let setting = Setting::new().await;
    let Tenant { fleet, .. } = &setting.tenant;
    let locked = setting.tenant.enrol_in("prod", "a", &fleet.a.admin().kubeconfig()).await;
    let open = setting.tenant.enrol_in("dev", "b", &fleet.b.admin().kubeconfig()).await;
    let proxy = setting.proxy().start().await;
    let spec = json!({"level": "all", "clusterSelector": "env=prod", "resources": ["services"]});
    setting.lock(&proxy, "x", spec).await;

    let kubectl = Kubectl::new(&proxy.operator(&locked));
    let got = run_beside(&kubectl, "get services").await;
    assert!(got.stdout.contains(&open) && !got.stdout.contains(&locked), "{got:?}");
    assert_contains(got.stderr, "/x stops all requests");
    assert_contains(
        kubectl.run("auth can-i list services").await.stdout,
        "no - fleetgate: the lock",
    );
    assert_contains(kubectl.run("auth can-i * *").await.stdout, "no");
    assert_eq!(kubectl.run("auth can-i list pods").await.ok(), "yes\n");
    let ask = async |what| run_beside(&kubectl, &format!("can-i {what}")).await.stdout;
    assert_contains(ask(format!("delete svc --cluster {locked}")).await, "no\nthe lock");
    assert_eq!(ask(format!("delete svc --cluster {open}")).await, "yes\n");
}

#[tokio::test]
async fn a_lock_ends_at_its_time_with_no_help_from_the_management_cluster() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let proxy = setting.proxy().start().await;
    let (client, write) = (proxy.operator(id), format!("PATCH {MAP}"));
    let brief = setting.lock(&proxy, "brief", json!({})).await;
    let end = Timestamp::now() + Duration::from_secs(2);
    setting.tenant.fleet.management.patch(&brief, &json!({"spec": {"until": end}})).await;
    until("the lock to end", async || !is_locked(&client, &write).await).await;
    assert!(Timestamp::now() >= end);
    assert_eq!(setting.stored("locks").await.len(), 1);
}

#[tokio::test]
async fn a_lock_on_everything_changes_no_pointer() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let Tenant { fleet, ns } = &setting.tenant;
    setting.enrol(&server, 2).await;
    let proxy = setting.proxy().start().await;
    let target = json!({"name": "t", "form": "argocd", "intoNamespace": setting.own, "sources": ["*"], "namespaces": [ns]});
    let mut publisher =
        Publisher::new(&proxy, Proxy::OPERATOR_TOKEN, &fleet.management.admin(), &setting.own);
    let _running =
        publisher.set(&json!({"targets": [target], "prune": {"after": "0s"}})).start().await;
    let pointers = async |count| {
        eventually("the pointers", async || {
            let list = fleet
                .management
                .admin()
                .get(&format!("/api/v1/namespaces/{}/secrets", setting.own));
            let items = list.await.ok().json()["items"].as_array().unwrap().clone();
            if items.len() == count { Ok(items) } else { Err(items) }
        })
        .await
    };
    let before = pointers(2).await;
    setting.lock(&proxy, "all", json!({"level": "all"})).await;
    // The publisher hears of this cluster after it has heard of the lock.
    fleet.management.apply(&labelled_secret(ns, "later", &server.kubeconfig())).await;
    let after = pointers(3).await;
    assert!(before.iter().all(|pointer| after.contains(pointer)), "{after:#?}");
}
