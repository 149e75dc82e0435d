//! What a deletion budget counts, and what going over it does.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use lab::fixtures::config_map;
use lab::{Interceptor, Kubectl};

use super::*;

#[tokio::test]
async fn fifty_clusters_and_three_replicas_race_and_only_the_budget_gets_through() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let ids = setting.enrol(&server, 50).await;
    let budget = deletion_budget(&setting.own, "prod", &json!({"maxClusters": 3}));
    setting.tenant.apply(&budget).await;
    let first = setting.proxy().start().await;
    let (second, third) = tokio::join!(first.replica(), first.replica());
    let replicas = [first, second, third];
    for round in 0..3 {
        let token = setting.tenant.caller(&format!("runaway-{round}"), &everything()).await;
        let callers = replicas.each_ref().map(|replica| replica.anonymous().with_token(&token));
        let pairs = Vec::from_iter(
            ids.iter().flat_map(|id| callers.iter().map(move |it| (id, it.cluster(id)))),
        );
        // With the reviews cached, the deletions reach the budget together.
        let delete = async |query: &str| {
            let each = pairs.iter().map(|(id, client)| {
                let path = format!("{MAP}?in={id}{query}");
                client.call("DELETE", &path).try_answer()
            });
            // The lock may cut a deletion that is within the budget and slow.
            Vec::from_iter(join_all(each).await.into_iter().flatten())
        };
        until("the reviews", async || delete("&dryRun=All").await.iter().all(|it| it.code == 200))
            .await;
        server.forget();
        let answers = delete("").await;

        let reached =
            BTreeSet::from_iter(server.requests().into_iter().map(|request| request.target));
        assert!(reached.len() <= 3, "{reached:#?}");
        let user = setting.tenant.user(&format!("runaway-{round}"));
        let stored = setting.tenant.fleet.management.stored(&budget).await;
        let counted = stored["status"]["deletions"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["user"] == user);
        let counted = BTreeSet::from_iter(
            counted.map(|it| format!("{MAP}?in={}", it["cluster"].as_str().unwrap())),
        );
        assert!(counted.len() == 3 && reached.is_subset(&counted), "{reached:#?} {counted:#?}");
        assert!(answers.iter().filter(|answer| answer.is_refusal(403, "Locked")).count() >= 47 * 3);
        assert_eq!(setting.stored("locks").await.len(), round + 1);
    }
}

#[tokio::test]
async fn going_over_locks_that_callers_deletions_until_a_person_lifts_it_and_survives_a_restart() {
    let setting = Setting::new().await;
    let (tenant, cluster) = (&setting.tenant, &setting.tenant.fleet.a);
    let ns = cluster.namespace("budget").await;
    let mut ids = Vec::new();
    for (env, name) in [("prod", "a"), ("prod", "b"), ("prod", "c"), ("dev", "d")] {
        ids.push(tenant.enrol_in(env, name, &cluster.admin().kubeconfig()).await);
    }
    let token = tenant.caller("runaway", &everything()).await;
    let mut proxy = setting.proxy().start().await;
    setting.budget(&proxy, json!({"maxClusters": 2, "clusterSelector": "env=prod"})).await;
    let kubectls = Vec::from_iter(ids.iter().map(|id| Kubectl::new(&proxy.client(&token, id))));
    let delete = async |at: usize| {
        cluster.apply(&config_map(&ns, "x")).await;
        kubectls[at].run(&format!("-n {ns} delete configmap x")).await
    };
    for at in [0, 3, 1, 0] {
        delete(at).await.ok();
    }
    proxy.restart().await;
    let cause =
        format!("a caller went over the deletion budget {}/prod of 2 clusters in 10m", setting.own);
    assert_contains(delete(2).await.stderr, &cause);
    assert!(!cluster.stored(&config_map(&ns, "x")).await.is_null());

    let [lock] = &setting.stored("locks").await[..] else { panic!("expected one lock") };
    let user = tenant.user("runaway");
    assert_eq!(
        lock["spec"],
        json!({"reason": cause, "level": "deletions", "users": [user], "clusterSelector": "env=prod"})
    );
    let [event] = &setting.stored("events").await[..] else { panic!("expected one Event") };
    assert_eq!(
        (&event["reason"], &event["involvedObject"]["name"]),
        (&json!("BudgetExceeded"), &json!("prod"))
    );
    assert_contains(&event["message"], &format!("user {user} went over"));
    until_shown(&proxy, r#"fleetgate_lock{budget="prod",level="deletions""#, true).await;
    assert_eq!(proxy.metric("fleetgate_deletion_budget_clusters").await, 2.0);
    assert_contains(delete(0).await.stderr, &cause);
    kubectls[2].run(&format!("-n {ns} label configmap x still=writes")).await.ok();
    proxy.operator(&ids[2]).call("DELETE", &format!("{}/x", config_maps(&ns))).await.ok();
    delete(3).await.ok();

    // The count outlives the lock, so lifting it too soon costs no further cluster.
    setting.lift(&proxy, lock).await;
    delete(0).await.ok();
    assert_contains(delete(2).await.stderr, &cause);
}

#[tokio::test]
async fn routine_deletions_and_dry_runs_do_not_count_and_the_list_can_be_changed() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let proxy = setting.proxy().start().await;
    let client = proxy.operator(id);
    let (core, dry) = ("/api/v1/namespaces/web", r#"{"dryRun":["All"]}"#);
    let routine = [
        format!("DELETE {core}/pods/a"),
        format!("POST {core}/pods/a/eviction"),
        format!("DELETE {core}/events"),
        format!("DELETE {core}/secrets/sh.helm.release.v1.web.v3"),
        "DELETE /apis/batch/v1/namespaces/web/jobs/a".into(),
        "DELETE /apis/events.k8s.io/v1/namespaces/web/events/a".into(),
        "DELETE /apis/coordination.k8s.io/v1/namespaces/web/leases/a".into(),
        format!("DELETE {MAP}?dryRun=All"),
        format!("PATCH {MAP}"),
    ];
    let budget = setting.budget(&proxy, json!({"maxClusters": 0})).await;
    for line in &routine {
        assert!(!is_locked(&client, line).await, "{line}");
    }
    client.call("DELETE", MAP).header("content-type", "application/json").body(dry).await.ok();

    let assert_counts = async |call: lab::Call| {
        call.await.refused(403, "Locked");
        until_shown(&proxy, "fleetgate_lock{", true).await;
        setting.lift(&proxy, &setting.stored("locks").await[0]).await;
    };
    for path in [MAP, &format!("{core}/secrets"), &format!("{core}/secrets/other"), core] {
        assert_counts(client.call("DELETE", path)).await;
    }
    // With a body, the API server ignores the query.
    let in_earnest = client.call("DELETE", &format!("{MAP}?dryRun=All"));
    assert_counts(in_earnest.header("content-type", "application/json").body("{}")).await;

    setting.tenant.delete(&budget).await;
    until_shown(&proxy, "/prod", false).await;
    setting.budget(&proxy, json!({"maxClusters": 0, "exceptResources": ["configmaps"]})).await;
    assert!(!is_locked(&client, &format!("DELETE {MAP}")).await);
    assert_counts(client.call("POST", &format!("{core}/pods/a/eviction"))).await;
}

#[tokio::test]
async fn only_the_first_deletion_in_a_cluster_calls_the_management_cluster() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let interceptor = Interceptor::before(&setting.tenant.fleet.management).await;
    let proxy = setting.proxy().through(&interceptor).start().await;
    setting.budget(&proxy, json!({"maxClusters": 1})).await;
    let client = proxy.operator(id);
    for _ in 0..3 {
        let deletions = join_all((0..10).map(|_| client.call("DELETE", MAP).into_future())).await;
        assert!(deletions.iter().all(|answer| answer.code == 200));
    }
    assert_eq!(interceptor.count("/deletionbudgets/prod/status"), 1);
    assert!(interceptor.count("/deletionbudgets/prod") <= 3);
}

#[tokio::test]
async fn a_budget_that_reports_counts_and_refuses_nothing() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let ids = setting.enrol(&server, 4).await;
    let proxy = setting.proxy().start().await;
    setting.budget(&proxy, json!({"maxClusters": 1, "action": "Report"})).await;
    for id in &ids {
        proxy.operator(id).call("DELETE", MAP).await.ok();
    }
    proxy.metric_when("fleetgate_deletion_budget_clusters", |clusters| clusters == 4.0).await;
    until("one Event", async || setting.stored("events").await.len() == 1).await;
    assert_eq!(setting.stored("locks").await.len(), 0);
}

#[tokio::test]
async fn a_deletion_that_a_tenants_budget_refuses_does_not_count_against_the_fleets() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let ids = setting.enrol(&server, 1).await;
    setting
        .tenant
        .apply(&deletion_budget(&setting.tenant.ns, "none", &json!({"maxClusters": 0})))
        .await;
    let proxy = setting.proxy().start().await;
    let fleets = setting.budget(&proxy, json!({"maxClusters": 1})).await;
    assert!(is_locked(&proxy.operator(&ids[0]), &format!("DELETE {MAP}")).await);
    assert_eq!(setting.tenant.fleet.management.stored(&fleets).await["status"], Value::Null);
}
