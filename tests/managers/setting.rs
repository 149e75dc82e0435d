//! A management cluster with one manager's CRDs, a managed cluster, and the proxy between them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use futures_util::{StreamExt, stream};
use lab::fixtures::{merged, object};
use lab::{
    Cluster, Folder, Kubectl, Management, Process, Proxy, ProxyBuilder, Publisher, Server,
    eventually, repository,
};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fleetgate");
/// The namespace of the clusters' own objects.
pub const TEAM: &str = "team-a";
/// Each program finds its own token here, as each pod would at one path.
pub const TOKEN_FILE: &str = "/proc/self/cwd/token";

pub struct Setting {
    pub management: Management,
    pub managed: Cluster,
    pub proxy: Proxy,
    pub kubectl: Kubectl,
    /// Where pointers lead.
    pub address: SocketAddr,
}

pub struct Program {
    pub process: Process,
    _home: Folder,
}

impl Setting {
    /// Installs the CRDs under `crds/{manager}`, and the chart's bindings for the managers.
    pub async fn new(manager: &str, namespaces: &[&str]) -> Self {
        let (management, managed) = tokio::join!(Management::without_crds(), managed_cluster());
        management.install_locks().await;
        let kubectl = Kubectl::new(&management.admin());
        if !manager.is_empty() {
            kubectl.install_crds(&given(&format!("crds/{manager}"))).await;
        }
        for namespace in namespaces.iter().chain([&TEAM]) {
            management.apply(&object("v1", "Namespace", "", namespace)).await;
        }
        std::os::unix::fs::symlink(repository().join("deploy"), kubectl.home.join("deploy"))
            .unwrap();
        let template = "template fleetgate deploy/helm/fleetgate --dry-run=server --kube-version=1.34.0 --set namespaces={*} \
            -s templates/caller-roles.yaml -s templates/manager-bindings.yaml \
            --set managers.sveltos.enabled=true,managers.argocd.enabled=true";
        kubectl.feed("create -f -", kubectl.helm(template).await.ok()).await.ok();

        let settings = json!({
            "sources": {"capi": {}, "sveltos": {}, "argocd": {"namespaces": ["*"]}, "secret": [{"namespaces": ["*"]}]},
            "locks": {"namespace": "fleetgate"},
            "hostRouting": {"domain": Proxy::DOMAIN},
        });
        let proxy = ProxyBuilder::new(BINARY).managed_by(&management).with(&settings).start().await;
        Self { address: proxy.address, management, managed, proxy, kubectl }
    }

    /// Starts a publisher with one target, whose fields `target` adds to.
    pub async fn publish(&self, target: &Value) -> (Publisher, Server) {
        let usual = json!({"name": "t", "sources": ["*"], "namespaces": ["*"], "copyLabels": ["env"], "tokenFile": TOKEN_FILE});
        let mut publisher =
            Publisher::new(&self.proxy, Proxy::OPERATOR_TOKEN, &self.management.admin(), "default");
        let server = format!("https://localhost:{}", self.address.port());
        let settings = json!({"proxy": {"server": server}, "targets": [merged(usual, target)], "prune": {"after": "0s"}, "lease": {"duration": "60s"}});
        let replica = publisher.set(&settings).start().await;
        (publisher, replica)
    }

    /// Runs fleetgate as an administrator of the management cluster. `line` is split at spaces.
    pub fn fleetgate(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args(line.split(' ')).env_clear().env("KUBECONFIG", &self.kubectl.kubeconfig);
        command
    }

    /// Runs `fleetgate handover` until it succeeds, and kills it each time that it reaches a new step.
    pub async fn hand_over_with_kills(&self, arguments: &str, clusters: usize) {
        let mut steps = BTreeSet::new();
        loop {
            let log = self.kubectl.home.join(format!("handover-{}.log", fastrand::u64(..)));
            let process =
                Process::spawn(&mut self.fleetgate(&format!("handover {arguments}")), log);
            let new = eventually("a new step", async || {
                let log = process.log();
                let new = log.lines().filter(|line| !steps.contains(*line)).map(String::from);
                Some(Vec::from_iter(new)).filter(|new| !new.is_empty()).ok_or(log)
            })
            .await;
            assert!(
                !new.iter().any(|line| line.contains("error") || line.starts_with(' ')),
                "{new:#?}"
            );
            if new.iter().any(|line| line.ends_with("the proxy")) {
                assert!(process.exit().await.success());
                return assert!(steps.len() >= 3 * clusters, "{steps:#?}");
            }
            process.kill();
            steps.extend(new);
        }
    }

    /// Runs the hand-over's checks, which must fail, and then each command that they print.
    pub async fn mend(&self, arguments: &str) {
        let output = lab::run(self.fleetgate(&format!("handover {arguments} --dry-run")), "").await;
        let remedies = Vec::from_iter(
            output.stdout.lines().filter_map(|line| line.strip_prefix("  kubectl ")),
        );
        assert!(output.code == Some(1) && !remedies.is_empty(), "{output:#?}");
        for remedy in remedies {
            self.kubectl.run(&remedy.replace('\'', "")).await.ok();
        }
        eventually("the move to be safe", async || {
            let output =
                lab::run(self.fleetgate(&format!("handover {arguments} --dry-run")), "").await;
            (output.code == Some(0)).then_some(()).ok_or(output)
        })
        .await;
    }

    /// Runs `bin/{name}`. It is an administrator of the management cluster, and its token for the
    /// proxy is that of `account`, which is `namespace/name`.
    pub async fn run(
        &self,
        name: &str,
        account: &str,
        arguments: &str,
        environment: &[(&str, &str)],
    ) -> Program {
        let home = Folder::new();
        let (namespace, account) = account.split_once('/').unwrap();
        home.write("token", self.management.token(namespace, account, &json!({})).await);
        let mut kubeconfig = self.management.admin().kubeconfig();
        kubeconfig["contexts"][0]["context"]["namespace"] = namespace.into();
        Program::start(name, home, &kubeconfig, arguments, environment)
    }

    /// Waits until `wanted` accepts the management cluster's objects of a kind, and returns them.
    pub async fn list_when(&self, path: &str, wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        eventually(path, async || {
            let list = self.management.admin().get(path).await.ok().json();
            let items = list["items"].as_array().unwrap().clone();
            if wanted(&items) {
                Ok(items)
            } else {
                Err(Vec::from_iter(items.iter().map(|it| it["status"].to_string())))
            }
        })
        .await
    }

    /// How many writes the proxy has forwarded.
    pub async fn forwarded_writes(&self) -> usize {
        let scrape = self.proxy.admin("/metrics").await.text();
        let is_write = |line: &&str| {
            ["create", "update", "patch", "delete"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
        };
        let series = scrape
            .lines()
            .filter(|line| line.starts_with("fleetgate_requests_total"))
            .filter(is_write);
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }
}

impl Program {
    pub fn start(
        name: &str,
        home: Folder,
        kubeconfig: &Value,
        arguments: &str,
        environment: &[(&str, &str)],
    ) -> Self {
        let mut command = Command::new(given(&format!("bin/{name}")));
        command.args(arguments.split_whitespace()).current_dir(home.path()).env_clear();
        let tools = [given("bin"), lab::tool("helm").with_file_name("")];
        command
            .env("PATH", format!("{}:{}:{}", tools[0].display(), tools[1].display(), env!("PATH")));
        command.env("HOME", home.path()).env("TMPDIR", home.path());
        command.env("KUBECONFIG", home.write("kubeconfig", kubeconfig.to_string()));
        command.envs(environment.iter().copied());
        Self {
            process: Process::spawn(&mut command, home.join(format!("{name}.log"))),
            _home: home,
        }
    }

    pub async fn says(&self, text: &str) {
        eventually(text, async || self.process.log().contains(text).then_some(()).ok_or(())).await;
    }
}

/// No garbage collector runs here, so an object that is deleted in the foreground would otherwise stay.
async fn managed_cluster() -> Cluster {
    Cluster::start_with(&["--enable-garbage-collector=false"]).await
}

/// Starts managed clusters two at a time, since each takes a core for some seconds.
pub async fn clusters(count: usize) -> Vec<Cluster> {
    stream::iter(0..count).map(|_| managed_cluster()).buffered(2).collect().await
}

/// Waits until every cluster has this version of each ConfigMap, and returns their UIDs.
pub async fn all_have(clusters: &[Cluster], names: &[&str], version: usize) -> Vec<Vec<Value>> {
    stream::iter(clusters).then(|cluster| has(cluster, names, version)).collect().await
}

/// A ConfigMap for a manager to deploy.
pub fn deployed(name: &str, version: impl Display) -> Value {
    merged(
        object("v1", "ConfigMap", "default", name),
        &json!({"data": {"version": version.to_string()}}),
    )
}

/// Waits until a cluster has this version of each ConfigMap, and returns their UIDs.
pub async fn has(cluster: &Cluster, names: &[&str], version: usize) -> Vec<Value> {
    let mut uids = Vec::new();
    for name in names {
        let wanted = deployed(name, version);
        let what = format!("version {version} of {name}");
        let uid = eventually(&what, async || {
            let stored = cluster.stored(&wanted).await;
            if stored["data"] == wanted["data"] {
                Ok(stored["metadata"]["uid"].clone())
            } else {
                Err(stored["data"].clone())
            }
        });
        uids.push(uid.await);
    }
    uids
}

pub fn labels(labels: &Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

fn given(path: &str) -> PathBuf {
    let folder =
        std::env::var_os("FLEETGATE_MANAGERS").expect("run `make test-managers MANAGERS=FOLDER`");
    let path = PathBuf::from(folder).join(path);
    assert!(
        path.exists(),
        "{} is missing; tests/README.md lists what the folder needs",
        path.display()
    );
    path
}
