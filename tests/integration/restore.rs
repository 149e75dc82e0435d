//! The proxy and the publisher recover by themselves from a restore of the management cluster.

use lab::fixtures::labelled_secret;
use lab::{
    Action, Cluster, Interceptor, Management, Publisher, Relay, Scripted, eventually, until,
};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn what_a_restore_undid_and_what_came_after_it_both_show_even_if_the_revision_has_caught_up()
{
    let mut management = Management::in_cluster(Cluster::start_alone().await).await;
    let kubeconfig = Scripted::plain().await.kubeconfig();
    let secret = |name| labelled_secret("default", name, &kubeconfig);
    management.apply(&secret("deleted-since")).await;
    management.apply(&secret("kept")).await;
    let token = management.caller("default", "publisher", &everything()).await;

    let link = Relay::to(management.address).await;
    let builder = proxy()
        .managed_by(&management)
        .with(&json!({"sources": {"secret": [{"namespaces": ["default"]}]}}));
    builder
        .folder
        .write("management", management.admin().via(link.address).kubeconfig().to_string());
    let proxy = builder.start().await;
    let target = json!({
        "name": "plain", "form": "secret", "intoNamespace": "kube-public",
        "sources": ["secret"], "namespaces": ["default"],
    });
    let mut publisher =
        Publisher::new(&proxy, &token, &management.admin().via(link.address), "default");
    // The publisher keeps its Lease throughout, or it would list again for that reason.
    let settings =
        json!({"targets": [target], "prune": {"after": "0s"}, "lease": {"duration": "1h"}});
    let _replica = publisher.set(&settings).start().await;
    let published = async |management: &Management, expected: &[&str]| {
        eventually("the pointers", async || {
            let list =
                management.admin().get("/api/v1/namespaces/kube-public/secrets").await.json();
            let id =
                |it: &Value| it["metadata"]["annotations"]["fleetgate.dev/points-at"].to_string();
            let ids = Vec::from_iter(list["items"].as_array().unwrap().iter().map(id));
            let names = ids.iter().map(|id| id.trim_matches('"').rsplit('/').next().unwrap());
            if names.eq(expected.iter().copied()) { Ok(()) } else { Err(ids) }
        })
        .await;
    };
    published(&management, &["deleted-since", "kept"]).await;
    let snapshot = management.snapshot().await;
    management.pass(management.revision().await + 50).await;
    management.apply(&secret("lost")).await;
    published(&management, &["deleted-since", "kept", "lost"]).await;

    link.cut();
    let lost_revision = management.revision().await;
    management.restore(&snapshot).await;
    management.delete(&secret("deleted-since")).await;
    management.apply(&secret("new")).await;
    management.pass(lost_revision).await;
    link.mend();

    proxy.healthy("secret/default/new").await;
    for name in ["deleted-since", "lost"] {
        proxy.status_when(&format!("secret/default/{name}"), Value::is_null).await;
    }
    published(&management, &["kept", "new"]).await;
}

/// No connection breaks here, as when a balancer moves to a restored cluster between two watches.
#[tokio::test]
async fn a_watch_that_says_nothing_is_resumed_only_if_the_server_has_reached_its_version() {
    let tenant = Tenant::new().await;
    let management = Interceptor::before(&tenant.fleet.management).await;
    let from_the_future = json!({"metadata": {"resourceVersion": "1000000000"}, "items": []});
    management.set(move |call| match call.path.ends_with("/secrets") && !call.is_watch {
        true => Action::Reply(from_the_future.clone()),
        false => Action::Pass,
    });
    let id = tenant.enrol("c", &Scripted::plain().await.kubeconfig()).await;
    let settings = json!({"management": {"watchTimeout": "1s"}});
    let proxy = tenant.proxy().through(&management).with(&settings).start().await;
    let lists = management.count("limit=250");
    let watches = || management.count("resourceVersion=1000000000");
    until("three watches for each list", async || watches() >= 3 * lists).await;
    assert_eq!(management.count("limit=250"), lists);

    management.set(|_| Action::Pass);
    proxy.healthy(&id).await;
}
