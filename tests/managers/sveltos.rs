//! Sveltos's addon-controller and sveltoscluster-manager.

use std::net::SocketAddr;
use std::process::Command;

use lab::fixtures::*;
use lab::{Cluster, free_address, until};
use serde_json::{Value, json};

use crate::files::Files;
use crate::setting::*;

const NAMESPACE: &str = "projectsveltos";
const SUMMARIES: &str = "/apis/config.projectsveltos.io/v1beta1/clustersummaries";
const POINTERS: &str = "/apis/lib.projectsveltos.io/v1beta1/namespaces/pointers/sveltosclusters";
const DEPLOYED: [&str; 2] = ["add-on", "from-chart"];
const ROTATIONS: usize = 20;

struct Sveltos {
    setting: Setting,
    charts: Files,
    metrics: SocketAddr,
    addon_controller: Program,
    _cluster_manager: Program,
}

impl Sveltos {
    async fn start() -> Self {
        let setting = Setting::new("sveltos", &[NAMESPACE, "pointers"]).await;
        let charts = Files::serve().await;
        let home = &setting.kubectl.home;
        home.write("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
        home.write(
            "chart/templates/map.yaml",
            deployed("from-chart", "{{ .Values.version }}").to_string(),
        );
        let repository = charts.folder.path().display();
        setting.kubectl.helm(&format!("package chart -d {repository}")).await.ok();
        setting.kubectl.helm(&format!("repo index {repository}")).await.ok();

        let listeners = |metrics| {
            format!(
                "--insecure-diagnostics --diagnostics-address={metrics} --health-addr={}",
                free_address()
            )
        };
        let metrics = free_address();
        let quiet = format!(
            "{} --disable-telemetry --helm-chart-update-check-interval=0",
            listeners(metrics)
        );
        let environment = [("NAMESPACE", NAMESPACE)];
        let [addon_controller, _cluster_manager] = [
            setting
                .run("addon-controller", "projectsveltos/addon-controller", &quiet, &environment)
                .await,
            setting
                .run(
                    "sveltoscluster-manager",
                    "projectsveltos/sc-manager",
                    &listeners(free_address()),
                    &environment,
                )
                .await,
        ];
        Self { setting, charts, metrics, addon_controller, _cluster_manager }
    }

    /// Asks for this version of an add-on and of a chart in every production cluster. The selector
    /// and `LeavePolicies` are those of the manual's first step.
    async fn deploy(&self, version: usize) {
        let management = &self.setting.management;
        let policy = json!({"data": {"map.yaml": deployed("add-on", version).to_string()}});
        management.apply(&merged(config_map("default", "policy"), &policy)).await;
        let spec = json!({
            "clusterSelector": {
                "matchLabels": {"env": "prod"},
                "matchExpressions": [{"key": "fleetgate.dev/handed-over", "operator": "DoesNotExist"}],
            },
            "stopMatchingBehavior": "LeavePolicies",
            "policyRefs": [{"kind": "ConfigMap", "namespace": "default", "name": "policy"}],
            "helmCharts": [{
                "repositoryURL": self.charts.url, "repositoryName": "lab", "chartName": "lab/chart", "chartVersion": "1.0.0",
                "releaseName": "chart", "releaseNamespace": "default", "values": format!("version: '{version}'"),
            }],
        });
        let profile = object("config.projectsveltos.io/v1beta1", "ClusterProfile", "", "add-ons");
        management.apply(&merged(profile, &json!({"spec": spec}))).await;
    }

    /// Makes a production Cluster that Cluster API would call ready.
    async fn capi_cluster(&self, name: &str, kubeconfig: &Value) -> Value {
        let Setting { management, kubectl, .. } = &self.setting;
        management.apply(&eks_secret(TEAM, name, kubeconfig)).await;
        let cluster = management
            .apply(&merged(capi_cluster(TEAM, name), &labels(&json!({"env": "prod"}))))
            .await;
        let ready = json!({"status": {"initialization": {"controlPlaneInitialized": true}}});
        kubectl
            .run(&format!(
                "-n {TEAM} patch cluster {name} --subresource=status --type=merge -p {ready}"
            ))
            .await
            .ok();
        cluster
    }

    /// Waits until Sveltos has finished deploying to clusters of exactly these namespaces.
    async fn manages(&self, namespaces: &[&str]) {
        let is_done = |summary: &Value| {
            let features = summary["status"]["featureSummaries"].as_array();
            features.is_some_and(|all| {
                all.len() == 2 && all.iter().all(|it| it["status"] == "Provisioned")
            })
        };
        let wanted = |all: &[Value]| {
            all.iter().all(is_done)
                && all.iter().map(|it| &it["metadata"]["namespace"]).eq(namespaces)
        };
        self.setting.list_when(SUMMARIES, wanted).await;
    }

    async fn hand_over(&self, original: &Value, value: Value) {
        self.setting
            .management
            .patch(original, &labels(&json!({"fleetgate.dev/handed-over": value})))
            .await;
    }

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

    /// Follows the manual's steps on to the proxy and off again.
    async fn move_on_and_off(&self, original: &Value) {
        let setting = &self.setting;
        self.deploy(1).await;
        let uids = has(&setting.managed, &DEPLOYED, 1).await;
        self.manages(&[TEAM]).await;

        let _publisher =
            setting.publish(&json!({"form": "sveltos", "intoNamespace": "pointers"})).await;
        setting
            .list_when(POINTERS, |all| all.first().is_some_and(|it| it["status"]["ready"] == true))
            .await;
        self.manages(&[TEAM]).await;
        self.hand_over(original, json!("pending")).await;
        self.manages(&[]).await;
        self.hand_over(original, json!("true")).await;
        self.manages(&["pointers"]).await;
        let before = setting.forwarded_writes().await;
        self.deploy(2).await;
        assert_eq!(has(&setting.managed, &DEPLOYED, 2).await, uids);
        assert!(setting.forwarded_writes().await > before);
        self.manages(&["pointers"]).await;

        self.hand_over(original, json!("pending")).await;
        self.manages(&[]).await;
        self.hand_over(original, Value::Null).await;
        self.manages(&[TEAM]).await;
        let before = setting.forwarded_writes().await;
        self.deploy(3).await;
        assert_eq!(has(&setting.managed, &DEPLOYED, 3).await, uids);
        assert_eq!(setting.forwarded_writes().await, before);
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
            sveltos.hand_over(&original, json!("true")).await;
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

#[tokio::test]
async fn a_cluster_api_cluster_moves_on_and_off_with_every_uid_kept() {
    let sveltos = Sveltos::start().await;
    let original =
        sveltos.capi_cluster("prod", &sveltos.setting.managed.admin().kubeconfig()).await;
    sveltos.move_on_and_off(&original).await;
}

#[tokio::test]
async fn a_sveltos_cluster_moves_on_and_off_with_every_uid_kept() {
    let sveltos = Sveltos::start().await;
    let Setting { management, managed, .. } = &sveltos.setting;
    management
        .apply(&sveltos_secret(TEAM, "edge", &[("kubeconfig", &managed.admin().kubeconfig())]))
        .await;
    let original =
        merged(sveltos_cluster(TEAM, "edge", &json!({})), &labels(&json!({"env": "prod"})));
    sveltos.move_on_and_off(&management.apply(&original).await).await;
}

#[tokio::test]
async fn pruning_a_pointer_uninstalls_nothing_even_where_a_lost_label_would() {
    let sveltos = Sveltos::start().await;
    let Setting { management, managed, .. } = &sveltos.setting;
    let original = management
        .apply(&merged(
            labelled_secret(TEAM, "c", &managed.admin().kubeconfig()),
            &labels(&json!({"env": "prod"})),
        ))
        .await;
    let target =
        json!({"form": "sveltos", "intoNamespace": "pointers", "labelSelector": "!retired"});
    let _publisher = sveltos.setting.publish(&target).await;
    sveltos.deploy(1).await;
    let profile = object("config.projectsveltos.io/v1beta1", "ClusterProfile", "", "add-ons");
    management
        .patch(&profile, &json!({"spec": {"stopMatchingBehavior": "WithdrawPolicies"}}))
        .await;
    let uids = has(managed, &DEPLOYED, 1).await;
    sveltos.manages(&["pointers"]).await;

    // The cluster stays reachable, so that an uninstall would succeed.
    management.patch(&original, &labels(&json!({"retired": "true"}))).await;
    sveltos.setting.list_when(POINTERS, <[Value]>::is_empty).await;
    sveltos.manages(&[]).await;
    assert_eq!(has(managed, &DEPLOYED, 1).await, uids);
}
