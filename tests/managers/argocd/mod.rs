//! Argo CD's application controller, ApplicationSet controller and repository server.

mod handover;
mod runaway;

use std::process::Command;

use lab::fixtures::*;
use lab::{Cluster, Folder, Process, free_address};
use serde_json::{Value, json};

use crate::setting::*;

const NAMESPACE: &str = "argocd";
const APPLICATIONS: &str = "/apis/argoproj.io/v1alpha1/applications";

struct Argo {
    setting: Setting,
    _programs: Vec<Program>,
    _redis: Process,
    repository: Folder,
}

fn argo_object(kind: &str, name: &str, spec: &Value) -> Value {
    merged(object("argoproj.io/v1alpha1", kind, NAMESPACE, name), &json!({"spec": spec}))
}

impl Argo {
    async fn start() -> Self {
        let setting = Setting::new("argocd", &[NAMESPACE]).await;
        let part = labels(&json!({"app.kubernetes.io/part-of": "argocd"}));
        let everything =
            json!({"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]});
        for object in [
            merged(config_map(NAMESPACE, "argocd-cm"), &part),
            merged(secret(NAMESPACE, "argocd-secret", &[("server.secretkey", &"lab")]), &part),
            argo_object("AppProject", "default", &everything),
        ] {
            setting.management.apply(&object).await;
        }
        let repository = Folder::new();
        let [redis, server, metrics] = [(); 3].map(|()| free_address());
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &redis.port().to_string(), "--save", ""]);
        let redis_process = Process::spawn(&mut command, repository.join("redis.log"));

        let free_port = || free_address().port();
        let mut programs = Vec::new();
        for (name, flags) in [
            (
                "argocd-repo-server",
                format!(
                    "--redis={redis} --address=127.0.0.1 --port={} --metrics-port={} --disable-tls --client-ca-path=",
                    server.port(),
                    free_port()
                ),
            ),
            (
                "argocd-application-controller",
                format!(
                    "--redis={redis} --repo-server={server} --repo-server-plaintext --metrics-port={}",
                    free_port()
                ),
            ),
            (
                "argocd-applicationset-controller",
                format!(
                    "--argocd-repo-server={server} --repo-server-plaintext --metrics-addr={metrics} --probe-addr={} --webhook-addr={}",
                    free_address(),
                    free_address()
                ),
            ),
        ] {
            let environment = [("ARGOCD_BINARY_NAME", name), ("ARGOCD_GPG_ENABLED", "false")];
            programs.push(
                setting.run("argocd", &format!("{NAMESPACE}/{name}"), &flags, &environment).await,
            );
        }
        Self { setting, _programs: programs, _redis: redis_process, repository }
    }

    /// Commits and tags this version of each ConfigMap.
    async fn commit(&self, version: usize) {
        for name in ["plain", "generated"] {
            self.repository.write(&format!("{name}/map.json"), deployed(name, version).to_string());
        }
        self.repository.write("chart/Chart.yaml", "{apiVersion: v2, name: chart, version: 1.0.0}");
        self.repository
            .write("chart/templates/map.yaml", deployed("from-chart", version).to_string());
        self.tag(&format!("v{version}")).await;
    }

    async fn tag(&self, tag: &str) {
        let script = format!(
            "git init -q && git add plain generated chart && git -c user.name=lab -c user.email=lab@example.com commit -qm v && git tag {tag}"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).current_dir(self.repository.path());
        lab::run(shell, "").await.ok();
    }

    fn source(&self, path: &str, tag: &str) -> Value {
        json!({"repoURL": format!("file://{}", self.repository.path().display()), "path": path, "targetRevision": tag})
    }

    /// Gives Argo CD a production cluster with its own credential.
    async fn add_cluster(&self, name: &str, cluster: &Cluster) -> Value {
        let admin = cluster.admin();
        let config =
            json!({"bearerToken": admin.token, "tlsClientConfig": {"caData": base64(&admin.ca)}});
        let secret = argocd_secret(NAMESPACE, name, &admin.url(), &config);
        let fields =
            merged(labels(&json!({"env": "prod"})), &json!({"data": {"name": base64(name)}}));
        self.setting.management.apply(&merged(secret, &fields)).await
    }
}
