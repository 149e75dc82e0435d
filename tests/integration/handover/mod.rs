//! `fleetgate handover`, with the real publisher. Each test plays the manager, whose own programs
//! `make test-managers` runs.

mod argocd;
mod selectors;
mod steps;
mod sveltos;

use std::process::Command;

use lab::fixtures::*;
use lab::{Kubectl, Management, Output, Proxy, Publisher, Server, eventually};
use serde_json::{Value, json};

use crate::support::*;

const CONFIG: &str = "config.projectsveltos.io/v1beta1";
const LIB: &str = "lib.projectsveltos.io/v1beta1";
const HANDED_OVER: &str = "fleetgate.dev/handed-over";

/// Each test has a management cluster of its own, since the command reads all of it.
struct Setting {
    management: Management,
    kubectl: Kubectl,
    proxy: Proxy,
}

impl Setting {
    /// `kinds` are installed beside those of clusters. The rest of the manager's are not.
    async fn new(kinds: &[(&str, &str, &str)]) -> Self {
        let management = Management::start().await;
        for (version, kind, scope) in kinds {
            management.install(&crd(&format!("{version}/{kind}"), scope)).await;
        }
        for namespace in ["team", "pointers"] {
            management.apply(&object("v1", "Namespace", "", namespace)).await;
        }
        let sources = json!({"sources": {"capi": {}, "argocd": {"namespaces": ["team"]}}});
        let proxy = proxy().managed_by(&management).with(&sources).start().await;
        Self { kubectl: Kubectl::new(&management.admin()), management, proxy }
    }

    async fn publish(&self, form: &str, into: &str) -> (Server, Publisher) {
        let target = json!({"name": "t", "form": form, "intoNamespace": into, "sources": ["*"], "namespaces": ["team"], "copyLabels": ["env"]});
        let mut publisher =
            Publisher::new(&self.proxy, Proxy::OPERATOR_TOKEN, &self.management.admin(), "default");
        (publisher.set(&json!({"targets": [target]})).start().await, publisher)
    }

    async fn pointer(&self, resource: &str, id: &str) -> Value {
        eventually("a pointer", async || {
            let list = self
                .kubectl
                .run(&format!("get {resource} -A -l fleetgate.dev/target -o json"))
                .await
                .ok();
            let list: Value = serde_json::from_str(&list).unwrap();
            let mut all = list["items"].as_array().unwrap().iter();
            all.find(|it| it["metadata"]["annotations"]["fleetgate.dev/points-at"] == id)
                .cloned()
                .ok_or(())
        })
        .await
    }

    async fn run(&self, arguments: &str) -> Output {
        run_beside(&self.kubectl, &format!("handover {arguments}")).await
    }

    /// With `objects` in place, the command must give this cause and no other, and change nothing.
    /// If `is_mended`, the commands that it prints must make the move safe, and otherwise it prints none.
    async fn assert_refused(
        &self,
        arguments: &str,
        objects: &[Value],
        cause: &str,
        is_mended: bool,
    ) {
        for object in objects {
            self.management.apply(object).await;
        }
        let labelled = format!(
            "get clusters.cluster.x-k8s.io,secrets -A -L {HANDED_OVER} -o custom-columns=L:.metadata.labels"
        );
        let before = self.kubectl.run(&labelled).await.ok();
        let output = self.run(&format!("{arguments} --timeout 1s")).await;
        let causes = Vec::from_iter(output.stdout.lines().filter(|line| !line.starts_with(' ')));
        assert!(
            causes.len() == 1 && causes[0].contains(cause),
            "expected only {cause:?} in {output:#?}"
        );
        assert_eq!((output.code, self.kubectl.run(&labelled).await.ok()), (Some(1), before));

        let remedies = Vec::from_iter(
            output.stdout.lines().filter_map(|line| line.strip_prefix("  kubectl ")),
        );
        assert_eq!(!remedies.is_empty(), is_mended, "{output:#?}");
        for remedy in &remedies {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("{} {remedy}", lab::tool("kubectl").display())]);
            shell.env("KUBECONFIG", &self.kubectl.kubeconfig).env("HOME", self.kubectl.home.path());
            lab::run(shell, "").await.ok();
        }
        if is_mended {
            self.assert_safe(arguments).await;
        }
        for object in objects {
            self.management.delete(object).await;
        }
    }

    async fn assert_safe(&self, arguments: &str) {
        let output = self.run(&format!("{arguments} --dry-run")).await;
        assert!(output.code == Some(0) && output.stdout.contains("safe to move"), "{output:#?}");
    }
}

fn with_spec(version: &str, kind: &str, namespace: &str, spec: &Value) -> Value {
    merged(object(version, kind, namespace, "x"), &json!({"spec": spec}))
}

/// A ClusterProfile that is safe to move, unless `change` makes it otherwise.
fn profile(change: &Value) -> Value {
    let spec = json!({"clusterSelector": production(), "stopMatchingBehavior": "LeavePolicies"});
    with_spec(CONFIG, "ClusterProfile", "", &merged(spec, change))
}

/// Sveltos's record that it has deployed a stored profile to a stored cluster.
fn summary(profile: &Value, cluster: &Value) -> Value {
    let [namespace, name] =
        ["namespace", "name"].map(|it| cluster["metadata"][it].as_str().unwrap());
    let kind = if cluster["kind"] == "Cluster" { "Capi" } else { "Sveltos" };
    // No Sveltos runs here to copy a profile that has been mended.
    let copy = merged(profile["spec"].clone(), &json!({"stopMatchingBehavior": "LeavePolicies"}));
    let fields = json!({
        "spec": {"clusterNamespace": namespace, "clusterName": name, "clusterType": kind, "clusterProfileSpec": copy},
        "status": {"featureSummaries": [{"status": "Provisioned"}]},
    });
    owned_by(merged(object(CONFIG, "ClusterSummary", namespace, name), &fields), profile)
}
