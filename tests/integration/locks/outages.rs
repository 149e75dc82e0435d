//! Locks and budgets while the management cluster fails.

use lab::{Action, Interceptor, Management};

use super::*;

#[tokio::test]
async fn a_new_replica_is_not_ready_and_serves_nothing_until_it_knows_the_locks() {
    let (setting, server) = (Setting::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    setting.tenant.apply(&lock(&setting.own, "x", &json!({}))).await;
    let interceptor = Interceptor::before(&setting.tenant.fleet.management).await;
    let own = setting.own.clone();
    interceptor
        .set(move |call| if call.path.contains(&own) { Action::Fail(403) } else { Action::Pass });
    let impatient = json!({"management": {"syncTimeout": "100ms", "discoveryInterval": "200ms"}});
    let proxy = setting.proxy().through(&interceptor).with(&impatient).spawn();
    proxy.answers("/livez").await;

    proxy.operator(id).call("PATCH", MAP).await.refused(503, "NotReady");
    assert_contains(proxy.admin("/readyz").await.text(), "the locks have not been read");
    interceptor.set(|_| Action::Pass);
    proxy.answers("/readyz").await;
    proxy.operator(id).call("PATCH", MAP).await.refused(403, "Locked");
    assert_eq!(server.requests().len(), 0);
}

#[tokio::test]
async fn a_namespace_whose_locks_cannot_be_read_holds_up_only_its_own_clusters() {
    let (setting, other, server) =
        (Setting::new().await, Tenant::new().await, Scripted::plain().await);
    let id = &setting.enrol(&server, 1).await[0];
    let unread = other.enrol("c0", &server.kubeconfig()).await;
    let interceptor = Interceptor::before(&setting.tenant.fleet.management).await;
    let hidden = format!("/namespaces/{}/locks", other.ns);
    interceptor.set(
        move |call| if call.path.ends_with(&hidden) { Action::Fail(403) } else { Action::Pass },
    );
    let sources = json!({"secret": [{"namespaces": [setting.tenant.ns, other.ns]}]});
    let settings = json!({"sources": sources, "management": {"syncTimeout": "2s"}});
    let proxy = setting.proxy().through(&interceptor).with(&settings).start().await;
    for id in [id, &unread] {
        proxy.healthy(id).await;
    }
    until("the other namespace", async || proxy.operator(id).get(MAP).await.code == 200).await;
    assert_contains(
        proxy.operator(&unread).get(MAP).await.refused(503, "NotReady"),
        "the locks of cluster",
    );
    assert_eq!(proxy.metric("fleetgate_locks_up").await, 0.0);
    interceptor.set(|_| Action::Pass);
    until("its locks to be read", async || proxy.operator(&unread).get(MAP).await.code == 200)
        .await;
}

#[tokio::test]
async fn locks_and_counts_hold_through_an_outage_and_an_uncounted_deletion_is_to_be_retried() {
    let (mut management, server) = (Management::without_crds().await, Scripted::plain().await);
    let names = ["counted", "uncounted", "frozen"];
    let builder = names.iter().fold(proxy(), |proxy, name| proxy.file(name, &server.kubeconfig()));
    let settings =
        json!({"locks": {"namespace": "fleetgate"}, "management": {"discoveryInterval": "200ms"}});
    // With no definitions there can be no lock, so it serves. It finds them when they come.
    let proxy = builder.managed_by(&management).with(&settings).start().await;
    let [counted, uncounted, frozen] =
        names.map(|name| proxy.operator(&format!("file/default/{name}")));
    counted.call("DELETE", MAP).await.ok();
    assert_eq!(proxy.metric("fleetgate_locks_up").await, 0.0);
    management.install_locks().await;
    let freeze = lock("fleetgate", "x", &json!({"clusters": ["file/default/frozen"]}));
    management.apply(&freeze).await;
    management.apply(&deletion_budget("fleetgate", "b", &json!({"maxClusters": 2}))).await;
    for label in ["fleetgate/x", "fleetgate/b", "fleetgate_locks_up 1"] {
        until_shown(&proxy, label, true).await;
    }
    counted.call("DELETE", MAP).await.ok();

    management.process.kill();
    proxy.metric_when("fleetgate_locks_up", |up| up == 0.0).await;
    server.forget();
    frozen.call("PATCH", MAP).await.refused(403, "Locked");
    counted.call("DELETE", MAP).await.ok();
    let refusal = uncounted.call("DELETE", MAP).await;
    assert_contains(refusal.refused(429, "BudgetUnavailable"), "this deletion was not sent");
    assert_eq!(refusal.header("retry-after"), Some("1"));
    assert_eq!(server.requests().len(), 1);

    management.restart().await;
    until("the deletion to be counted", async || {
        frozen.call("PATCH", MAP).await.refused(403, "Locked");
        uncounted.call("DELETE", MAP).await.code == 200
    })
    .await;
    management.delete(&freeze).await;
    until("the lock to be lifted", async || frozen.call("PATCH", MAP).await.code == 200).await;
}
