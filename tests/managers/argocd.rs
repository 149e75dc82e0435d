//! Argo CD's application controller, ApplicationSet controller and repository server.

use std::process::Command;

use lab::fixtures::*;
use lab::{Folder, Process, free_address};
use serde_json::{Value, json};

use crate::setting::*;

const NAMESPACE: &str = "argocd";
const APPLICATIONS: &str = "/apis/argoproj.io/v1alpha1/applications";
const DEPLOYED: [&str; 2] = ["plain", "generated"];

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
        for name in DEPLOYED {
            self.repository.write(&format!("{name}/map.json"), deployed(name, version).to_string());
        }
        let script = format!(
            "git init -q && git add plain generated && git -c user.name=lab -c user.email=lab@example.com commit -qm v && git tag v{version}"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).current_dir(self.repository.path());
        lab::run(shell, "").await.ok();
    }

    /// Asks for a version in an Application for the cluster of this name, and in an ApplicationSet
    /// that is set up as the manual's first step says.
    async fn deploy(&self, version: usize, cluster_name: &str) {
        let spec = |path, destination: Value| {
            let source = json!({"repoURL": format!("file://{}", self.repository.path().display()), "path": path, "targetRevision": format!("v{version}")});
            json!({"project": "default", "source": source, "destination": destination, "syncPolicy": {"automated": {"prune": true}}})
        };
        let selector = json!({
            "matchLabels": {"env": "prod"},
            "matchExpressions": [{"key": "fleetgate.dev/handed-over", "operator": "DoesNotExist"}],
        });
        let set = json!({
            "generators": [{"clusters": {"selector": selector}}],
            "syncPolicy": {"preserveResourcesOnDeletion": true},
            "template": {"metadata": {"name": "on-{{nameNormalized}}"}, "spec": spec("generated", json!({"server": "{{server}}", "namespace": "default"}))},
        });
        let plain = spec("plain", json!({"name": cluster_name, "namespace": "default"}));
        self.setting.management.apply(&argo_object("Application", "plain", &plain)).await;
        self.setting.management.apply(&argo_object("ApplicationSet", "generated", &set)).await;
    }

    /// Waits until there are exactly these Applications, and all are in sync with their specs.
    async fn has_synced(&self, names: &[&str]) {
        let is_synced = |it: &Value| {
            let sync = &it["status"]["sync"];
            sync["status"] == "Synced"
                && sync["comparedTo"]["destination"] == it["spec"]["destination"]
                && sync["comparedTo"]["source"] == it["spec"]["source"]
                && it["operation"].is_null()
        };
        let wanted = |all: &[Value]| {
            all.iter().all(is_synced) && all.iter().map(|it| &it["metadata"]["name"]).eq(names)
        };
        self.setting.list_when(APPLICATIONS, wanted).await;
    }
}

#[tokio::test]
async fn it_syncs_and_moves_on_and_off_with_every_uid_kept() {
    let argo = Argo::start().await;
    let setting @ Setting { management, managed, .. } = &argo.setting;
    let admin = managed.admin();
    let config =
        json!({"bearerToken": admin.token, "tlsClientConfig": {"caData": base64(&admin.ca)}});
    let original = merged(
        argocd_secret(NAMESPACE, "prod", &admin.url(), &config),
        &json!({"data": {"name": base64("prod")}}),
    );
    let original = management.apply(&merged(original, &labels(&json!({"env": "prod"})))).await;
    let hand_over = async |value: Value| {
        management.patch(&original, &labels(&json!({"fleetgate.dev/handed-over": value}))).await
    };
    for version in 1..=3 {
        argo.commit(version).await;
    }
    argo.deploy(1, "prod").await;
    let uids = has(managed, &DEPLOYED, 1).await;

    let _publisher = setting.publish(&json!({"form": "argocd", "intoNamespace": NAMESPACE})).await;
    let pointers = setting
        .list_when("/api/v1/secrets?labelSelector=fleetgate.dev/target", |all| all.len() == 1)
        .await;
    let pointer = &decoded(&pointers[0], "name");
    argo.has_synced(&["on-prod", "plain"]).await;
    hand_over(json!("pending")).await;
    argo.has_synced(&["plain"]).await;
    hand_over(json!("true")).await;
    argo.deploy(1, pointer).await;
    argo.has_synced(&[&format!("on-{pointer}"), "plain"]).await;
    let before = setting.forwarded_writes().await;
    argo.deploy(2, pointer).await;
    assert_eq!(has(managed, &DEPLOYED, 2).await, uids);
    assert!(setting.forwarded_writes().await >= before + DEPLOYED.len());

    hand_over(json!("pending")).await;
    argo.has_synced(&["plain"]).await;
    hand_over(Value::Null).await;
    argo.deploy(2, "prod").await;
    argo.has_synced(&["on-prod", "plain"]).await;
    let before = setting.forwarded_writes().await;
    argo.deploy(3, "prod").await;
    assert_eq!(has(managed, &DEPLOYED, 3).await, uids);
    assert_eq!(setting.forwarded_writes().await, before);
}
