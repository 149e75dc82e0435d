//! `fleetgate handover sveltos`.

use super::*;

#[tokio::test]
async fn five_clusters_move_on_and_back_with_every_uid_kept_though_the_command_is_killed_at_each_step()
 {
    let (sveltos, clusters) = (Sveltos::start().await, clusters(5).await);
    let setting @ Setting { management, .. } = &sveltos.setting;
    for (number, cluster) in clusters.iter().enumerate() {
        let (name, kubeconfig) = (&format!("c{number}"), &cluster.admin().kubeconfig());
        if number < 3 {
            sveltos.capi_cluster(name, kubeconfig).await;
        } else {
            management.apply(&sveltos_secret(TEAM, name, &[("kubeconfig", kubeconfig)])).await;
            management
                .apply(&merged(
                    sveltos_cluster(TEAM, name, &json!({})),
                    &labels(&json!({"env": "prod"})),
                ))
                .await;
        }
    }
    let as_people_have_it =
        json!({"stopMatchingBehavior": null, "clusterSelector": {"matchExpressions": null}});
    sveltos.deploy_with(1, &as_people_have_it).await;
    let uids = all_have(&clusters, &DEPLOYED, 1).await;
    sveltos.manages(&[TEAM; 5]).await;
    let _publisher =
        setting.publish(&json!({"form": "sveltos", "intoNamespace": "pointers"})).await;
    setting.list_when(POINTERS, |all| all.len() == 5).await;
    setting.mend("sveltos").await;

    for (arguments, namespace, version) in
        [("sveltos", "pointers", 2), ("sveltos --back --parallel 2", TEAM, 3)]
    {
        setting.hand_over_with_kills(arguments, 5).await;
        let summaries = setting.list_when(SUMMARIES, |_| true).await;
        assert!(summaries.iter().map(|it| &it["metadata"]["namespace"]).eq([namespace; 5].iter()));
        let before = setting.forwarded_writes().await;
        sveltos.deploy(version).await;
        assert_eq!(all_have(&clusters, &DEPLOYED, version).await, uids);
        sveltos.manages(&[namespace; 5]).await;
        assert_eq!(setting.forwarded_writes().await > before, namespace == "pointers");
    }
}
