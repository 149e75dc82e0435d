//! Locks and deletion budgets. Each test has a namespace that stands for the proxy's own.

mod budgets;
mod commands;
mod coverage;
mod outages;
mod schemas;

use lab::fixtures::{deletion_budget, lock};
use lab::{Proxy, ProxyBuilder, Scripted, until};
use serde_json::{Value, json};

use crate::support::*;

const MAP: &str = "/api/v1/namespaces/web/configmaps/settings";

struct Setting {
    tenant: Tenant,
    own: String,
}

impl Setting {
    async fn new() -> Self {
        let tenant = Tenant::new().await;
        Self { own: tenant.fleet.management.namespace("own").await, tenant }
    }

    /// Its callers are `operator`, who is in the group `operators`, and ServiceAccounts.
    fn proxy(&self) -> ProxyBuilder {
        let sources = json!({"secret": [{"namespaces": [self.tenant.ns]}]});
        let settings = json!({"locks": {"namespace": self.own}, "sources": sources, "authentication": {"tokenReview": {}}});
        proxy().managed_by(&self.tenant.fleet.management).with(&settings)
    }

    /// Enrols `c0`, `c1` and so on with the label `env=prod`. Each is the same stand-in.
    async fn enrol(&self, server: &Scripted, count: usize) -> Vec<String> {
        let mut ids = Vec::new();
        for number in 0..count {
            ids.push(
                self.tenant.enrol_in("prod", &format!("c{number}"), &server.kubeconfig()).await,
            );
        }
        ids
    }

    /// Writes a lock on the fleet, and waits until the proxy has it.
    async fn lock(&self, proxy: &Proxy, name: &str, spec: Value) -> Value {
        let lock = lock(&self.own, name, &spec);
        self.tenant.apply(&lock).await;
        until_shown(proxy, &format!("lock=\"{}/{name}\"", self.own), true).await;
        lock
    }

    async fn lift(&self, proxy: &Proxy, lock: &Value) {
        self.tenant.delete(lock).await;
        let [namespace, name] =
            ["namespace", "name"].map(|it| lock["metadata"][it].as_str().unwrap());
        until_shown(proxy, &format!("lock=\"{namespace}/{name}\""), false).await;
    }

    /// Writes the fleet's budget `prod`, and waits until the proxy has it.
    async fn budget(&self, proxy: &Proxy, spec: Value) -> Value {
        let budget = deletion_budget(&self.own, "prod", &spec);
        self.tenant.apply(&budget).await;
        until_shown(proxy, &format!("budget=\"{}/prod\"", self.own), true).await;
        budget
    }

    async fn stored(&self, plural: &str) -> Vec<Value> {
        let group = if plural == "events" { "api/v1" } else { "apis/fleetgate.dev/v1" };
        let path = format!("/{group}/namespaces/{}/{plural}", self.own);
        let list = self.tenant.fleet.management.admin().get(&path).await.ok().json();
        list["items"].as_array().unwrap().clone()
    }
}

async fn until_shown(proxy: &Proxy, label: &str, is_shown: bool) {
    until(label, async || proxy.admin("/metrics").await.text().contains(label) == is_shown).await;
}

/// Sends a request such as `GET /api`, and says whether a lock stopped it. Otherwise it must succeed.
async fn is_locked(client: &lab::Client, line: &str) -> bool {
    let (method, path) = line.split_once(' ').unwrap();
    let answer = client.call(method, path).await;
    let is_locked = answer.is_refusal(403, "Locked");
    assert!(is_locked || answer.code < 300, "{line}: {answer:?}");
    is_locked
}
