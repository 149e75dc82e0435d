//! Sveltos's addon-controller and sveltoscluster-manager.

mod classifier;
mod handover;
mod rotation;
mod runaway;

use std::net::SocketAddr;

use lab::fixtures::*;
use lab::free_address;
use serde_json::{Value, json};

use crate::files::Files;
use crate::setting::*;

const NAMESPACE: &str = "projectsveltos";
const SUMMARIES: &str = "/apis/config.projectsveltos.io/v1beta1/clustersummaries";
const POINTERS: &str = "/apis/lib.projectsveltos.io/v1beta1/namespaces/pointers/sveltosclusters";
const DEPLOYED: [&str; 2] = ["add-on", "from-chart"];

struct Sveltos {
    setting: Setting,
    charts: Files,
    metrics: SocketAddr,
    addon_controller: Program,
    _cluster_manager: Program,
}

fn listeners(metrics: SocketAddr) -> String {
    format!(
        "--insecure-diagnostics --diagnostics-address={metrics} --health-addr={}",
        free_address()
    )
}

fn profile() -> Value {
    object("config.projectsveltos.io/v1beta1", "ClusterProfile", "", "add-ons")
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

    /// Asks for this version of an add-on and of a chart in every production cluster, in a profile that
    /// is ready for a hand-over.
    async fn deploy(&self, version: usize) {
        self.deploy_with(version, &json!({})).await;
    }

    async fn deploy_with(&self, version: usize, change: &Value) {
        let management = &self.setting.management;
        let policy = json!({"data": {"map.yaml": deployed("add-on", version).to_string()}});
        management.apply(&merged(config_map("default", "policy"), &policy)).await;
        let spec = json!({
            "clusterSelector": production(),
            "stopMatchingBehavior": "LeavePolicies",
            "policyRefs": [{"kind": "ConfigMap", "namespace": "default", "name": "policy"}],
            "helmCharts": [{
                "repositoryURL": self.charts.url, "repositoryName": "lab", "chartName": "lab/chart", "chartVersion": "1.0.0",
                "releaseName": "chart", "releaseNamespace": "default", "values": format!("version: '{version}'"),
            }],
        });
        management.apply(&merged(profile(), &json!({"spec": merged(spec, change)}))).await;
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
    management
        .patch(&profile(), &json!({"spec": {"stopMatchingBehavior": "WithdrawPolicies"}}))
        .await;
    let uids = has(managed, &DEPLOYED, 1).await;
    sveltos.manages(&["pointers"]).await;

    // The cluster stays reachable, so that an uninstall would succeed.
    management.patch(&original, &labels(&json!({"retired": "true"}))).await;
    sveltos.setting.list_when(POINTERS, <[Value]>::is_empty).await;
    sveltos.manages(&[]).await;
    assert_eq!(has(managed, &DEPLOYED, 1).await, uids);
}
