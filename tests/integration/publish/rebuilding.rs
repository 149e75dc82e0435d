//! A rebuilt cluster gets a new SveltosCluster, and so its add-ons.

use super::*;

const UID: &str = "fleetgate.dev/cluster-uid";

#[tokio::test]
async fn a_rebuilt_clusters_sveltos_cluster_is_made_again_within_the_budget_and_keeps_what_was_added()
 {
    let mut setting = Setting::new("sveltos").await;
    let (fleet, ns) = (setting.tenant.fleet, &setting.tenant.ns.clone());
    let replica = setting.publisher.set(&json!({"prune": {"maxPerHour": 0}})).start().await;
    let id =
        setting.cluster("c", json!({"env": "prod", "fleetgate.dev/handed-over": "true"})).await;
    let made_for = |uid: String| move |it: &Value| it["metadata"]["annotations"][UID] == uid;
    let old = setting.pointer_when("sveltos", &id, made_for(fleet.a.uid().await)).await;
    let labels = json!({"team": "a", "projectsveltos.io/k8s-version": "v1.33.0"});
    let added = json!({"metadata": {"labels": labels}, "spec": {"paused": true}, "status": {"ready": true}});
    setting.management.patch(&old, &added).await;

    setting.tenant.apply(&eks_secret(ns, "c", &fleet.b.admin().kubeconfig())).await;
    in_state(&replica, "held", 1).await;
    assert_eq!(setting.pointer("sveltos", &id).await["metadata"]["uid"], old["metadata"]["uid"]);
    replica.stop().await;

    let replica = setting.publisher.set(&json!({"prune": {"maxPerHour": 1}})).start().await;
    setting.pointer_when("sveltos", &id, Value::is_null).await;
    replica.stop().await;

    let replica = setting.publisher.start().await;
    in_state(&replica, "rebuilding", 1).await;
    let new = setting.pointer_when("sveltos", &id, made_for(fleet.b.uid().await)).await;
    assert_eq!(copied(&new), json!({"env": "prod", "team": "a"}));
    assert_eq!((&new["spec"]["paused"], &new["status"]), (&json!(true), &Value::Null));
    let name = new["spec"]["kubeconfigName"].as_str().unwrap();
    let secret = lab::fixtures::object("v1", "Secret", &setting.into, name);
    lab::until("the copy to go", async || {
        setting.management.stored(&secret).await["data"].as_object().unwrap().len() == 1
    })
    .await;
}
