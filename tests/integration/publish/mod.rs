//! `fleetgate publish`. kubectl stands in for the controllers, which `make test-managers` runs.

mod configuration;
mod labels;
mod ownership;
mod pointers;
mod pruning;
mod rebuilding;
mod replicas;

use lab::fixtures::{capi_cluster, eks_secret, merged};
use lab::{Management, Proxy, Publisher, Server, eventually};
use serde_json::{Value, json};

use crate::support::*;

/// A tenant with a proxy, and a publisher whose pointers go to a namespace of their own.
pub struct Setting {
    tenant: Tenant,
    management: &'static Management,
    proxy: Proxy,
    pub publisher: Publisher,
    into: String,
    /// The binding that gives the publisher `use`.
    grant: Value,
}

impl Setting {
    /// The publisher has one target of this form, which is also its name.
    pub async fn new(form: &str) -> Self {
        let tenant = Tenant::new().await;
        let management = &tenant.fleet.management;
        let soon = json!({"authorization": {"cacheAllowedFor": "200ms", "cacheDeniedFor": "200ms", "recheckInterval": "200ms"}});
        let proxy = tenant.proxy().with(&host_routing()).with(&soon).start().await;
        let rules = json!([{"apiGroups": ["*"], "resources": ["clusters"], "verbs": ["use"]}]);
        let grant = management.grant(&tenant.ns, &tenant.user("publisher"), &rules).await;
        let token = management.token(&tenant.ns, "publisher", &json!({})).await;
        let into = management.namespace("pointers").await;
        let publisher = Publisher::new(&proxy, &token, &management.admin(), &into);
        let mut setting = Self { tenant, management, proxy, publisher, into, grant };
        setting.retarget(form, &json!({}));
        // With no delay, any wrong evidence would delete at once.
        setting.publisher.set(&json!({"prune": {"after": "0s"}}));
        setting
    }

    fn target(&self, form: &str, patch: &Value) -> Value {
        let target = json!({
            "name": form, "form": form, "intoNamespace": self.into,
            "sources": ["*"], "namespaces": [self.tenant.ns], "copyLabels": ["env", "region"],
        });
        merged(target, patch)
    }

    fn retarget(&mut self, form: &str, patch: &Value) {
        let targets = json!({"targets": [self.target(form, patch)]});
        self.publisher.set(&targets);
    }

    /// Lets later replicas do only this, and only in the pointers' namespace.
    async fn confine_publisher(&self, rules: &Value) {
        let token = self.management.caller(&self.into, "confined", rules).await;
        let kubeconfig = self.management.anonymous().with_token(&token).kubeconfig();
        self.publisher.folder.write("management", kubeconfig.to_string());
    }

    /// Makes or relabels a Cluster API cluster, and waits until the proxy shows those labels.
    async fn cluster(&self, name: &str, labels: Value) -> String {
        let ns = &self.tenant.ns;
        self.tenant.apply(&eks_secret(ns, name, &self.tenant.fleet.a.admin().kubeconfig())).await;
        self.tenant.apply(&labelled(capi_cluster(ns, name), &labels)).await;
        let id = self.tenant.id("capi", name);
        self.proxy.status_when(&id, |status| status["labels"] == labels).await;
        id
    }

    async fn remove_cluster(&self, name: &str) {
        self.tenant.delete(&capi_cluster(&self.tenant.ns, name)).await;
        self.proxy.status_when(&self.tenant.id("capi", name), Value::is_null).await;
    }

    /// The objects of a form's last kind that were published for it.
    async fn pointers(&self, form: &str) -> Vec<Value> {
        let (version, kind) = match form {
            "sveltos" => ("lib.projectsveltos.io/v1beta1", "SveltosCluster"),
            "clusterprofile" => ("multicluster.x-k8s.io/v1alpha1", "ClusterProfile"),
            "flux" => ("v1", "ConfigMap"),
            _ => ("v1", "Secret"),
        };
        let root = if version == "v1" { "api" } else { "apis" };
        let plural = kind.to_lowercase() + "s";
        let path = format!(
            "/{root}/{version}/namespaces/{}/{plural}?labelSelector=fleetgate.dev/target%3D{form}",
            self.into
        );
        let list = self.management.admin().get(&path).await.ok().json();
        let typed =
            |item: &Value| merged(item.clone(), &json!({"apiVersion": version, "kind": kind}));
        list["items"].as_array().unwrap().iter().map(typed).collect()
    }

    /// Waits until `wanted` accepts the pointer at a cluster, which is null if there is none.
    async fn pointer_when(&self, form: &str, id: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("the {form} pointer at {id}"), async || {
            let mut all = self.pointers(form).await.into_iter();
            let found =
                all.find(|it| it["metadata"]["annotations"]["fleetgate.dev/points-at"] == id);
            let found = found.unwrap_or_default();
            if wanted(&found) { Ok(found) } else { Err(found) }
        })
        .await
    }

    async fn pointer(&self, form: &str, id: &str) -> Value {
        self.pointer_when(form, id, Value::is_object).await
    }

    /// Waits until the pointer has exactly these labels, apart from those that every pointer has.
    async fn has_labels(&self, form: &str, id: &str, labels: Value) -> Value {
        self.pointer_when(form, id, |pointer| pointer.is_object() && copied(pointer) == labels)
            .await
    }
}

fn copied(pointer: &Value) -> Value {
    let own = json!({"fleetgate.dev/target": null, "argocd.argoproj.io/secret-type": null});
    merged(pointer["metadata"]["labels"].clone(), &own)
}

/// Waits until this many pointers are in a state.
async fn in_state(replica: &Server, state: &str, count: u32) {
    let series = format!("fleetgate_publish_pointers{{state=\"{state}\"");
    replica.metric_when(&series, |found| found == f64::from(count)).await;
}

async fn writes(replica: &Server) -> f64 {
    replica.metric("fleetgate_publish_writes_total").await
}
