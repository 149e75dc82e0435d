//! Events on a cluster's object.

use lab::fixtures::*;
use lab::{Kubectl, Relay, eventually};
use serde_json::{Value, json};

use crate::support::{Tenant, assert_contains};

async fn events_when(tenant: &Tenant, reason: &str) -> Vec<Value> {
    let path = format!("/api/v1/namespaces/{}/events", tenant.ns);
    eventually(reason, async || {
        let list = tenant.fleet.management.admin().get(&path).await.json();
        let events = list["items"].as_array().unwrap().clone();
        if events.iter().any(|event| event["reason"] == reason) { Ok(events) } else { Err(events) }
    })
    .await
}

#[tokio::test]
async fn kubectl_describe_shows_the_cause_once_however_many_replicas_see_it() {
    let tenant = Tenant::new().await;
    let a = &tenant.fleet.a;
    let id = tenant.id("capi", "c");
    let link = Relay::to(a.address).await;
    tenant.enrol("well", &a.admin().kubeconfig()).await;
    tenant.apply(&capi_cluster(&tenant.ns, "c")).await;
    let kubeconfig = a.admin().via(link.address).kubeconfig();
    tenant.apply(&secret(&tenant.ns, "c-kubeconfig", &[("value", &kubeconfig)])).await;
    let first = tenant.proxy().with(&json!({"health": {"interval": "200ms"}})).start().await;
    let replicas = [first.replica().await, first.replica().await, first.replica().await, first];
    for replica in &replicas {
        replica.healthy(&id).await;
    }

    link.cut();
    events_when(&tenant, "ClusterUnhealthy").await;
    let kubectl = Kubectl::new(&tenant.fleet.management.admin());
    let described =
        kubectl.run(&format!("-n {} describe clusters.cluster.x-k8s.io c", tenant.ns)).await.ok();
    assert_contains(&described, "ClusterUnhealthy");
    assert_contains(&described, &format!("key \"value\" of Secret {}/c-kubeconfig", tenant.ns));

    link.mend();
    let events = events_when(&tenant, "ClusterHealthy").await;
    assert!(events.iter().all(|event| event["involvedObject"]["name"] == "c"), "{events:#?}");
    // Replicas share one Event for a fault within a five-minute window. Allow two, since the
    // replicas may see the fault on either side of a window's end.
    let faults = events.iter().filter(|event| event["type"] == "Warning").count();
    assert!(faults <= 2, "{events:#?}");
}

#[tokio::test]
async fn an_invalid_secret_and_a_fallback_key_are_told_unless_events_are_off() {
    let quiet = Tenant::new().await;
    let tenant = Tenant::new().await;
    quiet.enrol("bad", &"").await;
    let _quiet = quiet.proxy().with(&json!({"events": {"enabled": false}})).start().await;

    tenant.enrol("bad", &"").await;
    let kubeconfig = tenant.fleet.a.admin().kubeconfig();
    tenant.apply(&sveltos_secret(&tenant.ns, "s", &[("kubeconfig", &kubeconfig)])).await;
    tenant
        .apply(&sveltos_cluster(&tenant.ns, "s", &json!({"kubeconfigKeyName": "re-kubeconfig"})))
        .await;
    let _proxy = tenant.proxy().start().await;
    for (reason, kind, cause) in [
        ("ClusterInvalid", "Secret", "it is empty"),
        ("FallbackKey", "SveltosCluster", "re-kubeconfig"),
    ] {
        let events = events_when(&tenant, reason).await;
        let event = events.iter().find(|event| event["reason"] == reason).unwrap();
        assert_eq!(event["involvedObject"]["kind"], kind);
        assert_contains(&event["message"], cause);
    }
    let path = format!("/api/v1/namespaces/{}/events", quiet.ns);
    assert_eq!(quiet.fleet.management.admin().get(&path).await.json()["items"], json!([]));
}

#[tokio::test]
async fn a_fault_that_comes_back_is_told_again_at_once() {
    let tenant = Tenant::new().await;
    let server = lab::Scripted::plain().await;
    let stored = eks_secret(&tenant.ns, "c", &server.kubeconfig());
    tenant.apply(&capi_cluster(&tenant.ns, "c")).await;
    let _proxy = tenant.proxy().start().await;
    events_when(&tenant, "ClusterInvalid").await;
    tenant.apply(&stored).await;
    events_when(&tenant, "ClusterHealthy").await;
    tenant.delete(&stored).await;
    lab::until("the fault to be told again", async || {
        let events = events_when(&tenant, "ClusterInvalid").await;
        events.iter().filter(|event| event["reason"] == "ClusterInvalid").count() >= 2
    })
    .await;
}

#[tokio::test]
async fn a_namespace_that_is_being_deleted_is_not_blamed_on_rbac() {
    let doomed = Tenant::new().await;
    let other = Tenant::new().await;
    doomed.enrol("bad", &"").await;
    // No controller runs in the lab, so the namespace stays, terminating.
    doomed.delete(&object("v1", "Namespace", "", &doomed.ns)).await;
    let management = lab::Interceptor::before(&doomed.fleet.management).await;
    let sources = json!({"sources": {"secret": [{"namespaces": [doomed.ns, other.ns]}]}});
    let proxy = crate::support::proxy().through(&management).with(&sources).start().await;
    lab::until("an Event", async || management.count("/events") > 0).await;

    // Events are written one at a time, so once the second namespace has its Event, the proxy has
    // handled the refusal of the first.
    other.enrol("bad", &"").await;
    events_when(&other, "ClusterInvalid").await;
    assert!(!proxy.process.log().contains("cannot write Events"), "{}", proxy.process.log());
}
