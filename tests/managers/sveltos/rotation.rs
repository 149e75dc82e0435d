//! Rotations of a credential, through the proxy and directly.

use std::process::Command;

use lab::{Cluster, until};

use super::*;

const ROTATIONS: usize = 20;

impl Sveltos {
    /// Sveltos's own count of reconciles with this outcome, for the clusters of a namespace.
    async fn outcomes(&self, namespace: &str, outcome: &str) -> usize {
        let mut curl = Command::new("curl");
        curl.args(["--silent", &format!("http://{}/metrics", self.metrics)]);
        let parts = [
            "projectsveltos_reconcile_outcome_total{".into(),
            format!("cluster_namespace=\"{namespace}\""),
            format!("status=\"{outcome}\""),
        ];
        let scrape = lab::run(curl, "").await.ok();
        let series = scrape.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }

    /// The failed reconciles in which addon-controller lost a race with itself to update a
    /// ClusterSummary. That happens in the management cluster, however it reaches the managed one.
    fn own_conflicts(&self, namespace: &str) -> usize {
        let parts = [
            r#""deployer error" err="Operation cannot be fulfilled on clustersummaries"#,
            &format!("ClusterSummary=\"{namespace}/"),
        ];
        self.addon_controller
            .process
            .log()
            .lines()
            .filter(|line| parts.iter().all(|part| line.contains(part)))
            .count()
    }
}

#[tokio::test]
async fn no_reconcile_fails_through_twenty_rotations_of_an_eks_secret() {
    let (sveltos, direct) = tokio::join!(Sveltos::start(), Cluster::start());
    let Setting { management, managed, .. } = &sveltos.setting;
    let clusters = [("through", managed), ("direct", &direct)];
    let mut accounts = Vec::new();
    for (name, cluster) in clusters {
        let account = cluster.admin_account().await;
        let original = sveltos.capi_cluster(name, &account.0.kubeconfig()).await;
        if name == "through" {
            management
                .patch(&original, &labels(&json!({"fleetgate.dev/handed-over": "true"})))
                .await;
        }
        accounts.push(account);
    }
    let target = json!({"form": "sveltos", "intoNamespace": "pointers", "labelSelector": "fleetgate.dev/handed-over"});
    let _publisher = sveltos.setting.publish(&target).await;

    for version in 0..=ROTATIONS {
        sveltos.deploy(version).await;
        for (_, cluster) in clusters {
            has(cluster, &DEPLOYED, version).await;
        }
        sveltos.manages(&["pointers", TEAM]).await;
        if version == ROTATIONS {
            break;
        }
        let mut old = Vec::new();
        for ((name, cluster), account) in clusters.into_iter().zip(&mut accounts) {
            let new = cluster.admin_account().await;
            management.apply(&eks_secret(TEAM, name, &new.0.kubeconfig())).await;
            cluster.delete(&account.1).await;
            old.push(std::mem::replace(account, new).0);
        }
        for client in old {
            until("the old token to be refused", async || client.get("/api").await.code == 401)
                .await;
        }
    }

    let mut counts = Vec::new();
    for (way, namespace) in [("through fleetgate", "pointers"), ("directly", TEAM)] {
        let succeeded = sveltos.outcomes(namespace, "success").await;
        let conflicts = sveltos.own_conflicts(namespace);
        let failed = sveltos.outcomes(namespace, "failure").await - conflicts;
        println!(
            "{way}: {succeeded} reconciles succeeded, {failed} failed, and {conflicts} met Sveltos's own conflict"
        );
        counts.push((succeeded, failed));
    }
    assert!(counts[0].0 > 2 * ROTATIONS);
    assert_eq!(counts[0].1, 0);
}
