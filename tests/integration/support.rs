//! What the tests share: three API servers, started once. Each test has its own proxy, and keeps to
//! namespaces of its own.

use std::fmt::Display;
use std::process::Command;

use lab::fixtures::{labelled_secret, merged};
use lab::{Client, Cluster, FarLink, Kubectl, Management, Output, Proxy, ProxyBuilder, Scripted};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const BINARY: &str = env!("CARGO_BIN_EXE_fleetgate");
/// The id that [`proxy_for`] gives its cluster.
pub const ONLY: &str = "file/default/only";
/// A watch that a caller can resume from any of its events.
pub const WATCH: &str = "/api/v1/pods?watch=true&resourceVersion=1";

pub struct Fleet {
    pub management: Management,
    pub a: Cluster,
    pub b: Cluster,
}

/// A namespace of the shared management cluster.
pub struct Tenant {
    pub fleet: &'static Fleet,
    pub ns: String,
}

pub async fn fleet() -> &'static Fleet {
    static FLEET: OnceCell<Fleet> = OnceCell::const_new();
    let start = async || {
        let (management, a, b) =
            tokio::join!(Management::start(), Cluster::start(), Cluster::start());
        Fleet { management, a, b }
    };
    FLEET.get_or_init(start).await
}

impl Fleet {
    /// A kubectl whose current context is the management cluster, and that has contexts `a` and `b`.
    pub fn contexts(&self) -> Kubectl {
        let mut kubectl = Kubectl::new(&self.management.admin());
        for (name, cluster) in [("a", &self.a), ("b", &self.b)] {
            let renamed =
                cluster.admin().kubeconfig().to_string().replace("\"lab\"", &format!("\"{name}\""));
            kubectl.kubeconfig += &format!(":{}", kubectl.home.write(name, renamed));
        }
        kubectl
    }
}

impl Tenant {
    pub async fn new() -> Self {
        let fleet = fleet().await;
        Self { fleet, ns: fleet.management.namespace("tenant").await }
    }

    /// A proxy with every source on, for this namespace alone.
    pub fn proxy(&self) -> ProxyBuilder {
        let scope = json!({"namespaces": [self.ns]});
        let sources = json!({"capi": scope, "sveltos": scope, "kubermatic": scope, "argocd": scope, "secret": [scope]});
        proxy().managed_by(&self.fleet.management).with(&json!({"sources": sources}))
    }

    pub fn id(&self, source: &str, name: &str) -> String {
        format!("{source}/{}/{name}", self.ns)
    }

    pub fn user(&self, account: &str) -> String {
        format!("system:serviceaccount:{}:{account}", self.ns)
    }

    pub async fn apply(&self, object: &Value) {
        self.fleet.management.apply(object).await;
    }

    pub async fn delete(&self, object: &Value) {
        self.fleet.management.delete(object).await;
    }

    /// Writes the Secret of the cluster `secret/{namespace}/{name}`, and returns that id.
    pub async fn enrol(&self, name: &str, kubeconfig: &dyn ToString) -> String {
        self.apply(&labelled_secret(&self.ns, name, kubeconfig)).await;
        self.id("secret", name)
    }

    /// Like [`Self::enrol`], with the label `env`.
    pub async fn enrol_in(&self, env: &str, name: &str, kubeconfig: &Value) -> String {
        let secret = labelled_secret(&self.ns, name, kubeconfig);
        self.apply(&labelled(secret, &json!({"env": env}))).await;
        self.id("secret", name)
    }

    pub async fn unenrol(&self, name: &str) {
        self.delete(&labelled_secret(&self.ns, name, &"")).await;
    }

    pub async fn caller(&self, account: &str, rules: &Value) -> String {
        self.fleet.management.caller(&self.ns, account, rules).await
    }

    /// How often the proxy has read Secrets of this namespace.
    pub fn secret_reads(&self) -> usize {
        let is_read = |event: &Value| {
            event["verb"] == "get"
                && event["objectRef"]["namespace"] == self.ns
                && event["user"]["username"] == Management::USER
        };
        self.fleet.management.audited(is_read).len()
    }
}

pub fn proxy() -> ProxyBuilder {
    ProxyBuilder::new(BINARY)
}

/// A proxy whose only cluster is `server`, with `patch` applied to its configuration.
pub async fn proxy_for(server: &Scripted, patch: Value) -> (Proxy, Client) {
    let proxy = proxy().file("only", &server.kubeconfig()).with(&patch).start().await;
    let client = proxy.operator(ONLY);
    (proxy, client)
}

/// A proxy that has measured its one cluster, which is 50 ms away.
pub async fn far_proxy_for(cluster: &Client) -> (Proxy, Client, FarLink) {
    let link = FarLink::to(cluster.address, 1000.0).await;
    let proxy = proxy().file("only", &cluster.via(link.address).kubeconfig()).start().await;
    proxy.healthy(ONLY).await;
    let client = proxy.operator(ONLY);
    (proxy, client, link)
}

/// An RBAC rule for the `secret` source.
pub fn rule(resources: &[&str], verbs: &[&str], clusters: &[&str]) -> Value {
    json!({"apiGroups": ["secret.fleetgate.dev"], "resources": resources, "verbs": verbs, "resourceNames": clusters})
}

pub fn may_use(clusters: &[&str]) -> Value {
    rule(&["clusters"], &["use"], clusters)
}

/// Settings under which a grant can name the set `prod`.
pub fn finer_grants() -> Value {
    json!({"authorization": {"clusterSets": {"prod": "env=prod"}}})
}

/// Sends a request such as `GET /api`, and returns the reply's code. A 403 must be the proxy's own.
pub async fn code(client: &Client, line: &str) -> u16 {
    let (method, path) = line.split_once(' ').unwrap();
    let answer = client.call(method, path).await;
    if answer.code == 403 {
        answer.refused(403, "Forbidden");
    }
    answer.code
}

pub fn everything() -> Value {
    json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])
}

pub fn config_maps(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps")
}

pub async fn fleetgate(arguments: &[&str], input: impl AsRef<[u8]>) -> Output {
    let mut command = Command::new(BINARY);
    command.args(arguments).env_clear();
    lab::run(command, input).await
}

/// Returns a `fleetgate` command that runs with this kubectl's home and kubeconfig. `arguments` is
/// split at spaces.
pub fn beside(kubectl: &Kubectl, arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.env("HOME", kubectl.home.path()).env("KUBECONFIG", &kubectl.kubeconfig);
    command.args(arguments.split(' ')).current_dir(kubectl.home.path());
    command
}

pub async fn run_beside(kubectl: &Kubectl, arguments: &str) -> Output {
    lab::run(beside(kubectl, arguments), "").await
}

pub fn host_routing() -> Value {
    json!({"hostRouting": {"domain": Proxy::DOMAIN}})
}

pub fn labelled(object: Value, labels: &Value) -> Value {
    merged(object, &json!({"metadata": {"labels": labels}}))
}

#[track_caller]
pub fn assert_contains(text: impl Display, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "expected {part:?} in: {text}");
}
