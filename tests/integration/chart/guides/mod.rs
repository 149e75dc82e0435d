//! Follows the README and the guides from top to bottom, as their reader would.
//!
//! No pod runs here. So the proxy and the publisher are started on their pods' files whenever the
//! release changes, and a command that needs a pod or a registry is only parsed.

pub mod page;

use std::fs::Permissions;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use lab::fixtures::{capi_cluster, cluster_profile_crd, object, secret};
use lab::{Client, Cluster, OidcIssuer, Process, Publisher, Server, free_address};

use super::*;
use crate::support::{BINARY, labelled};
use page::{Block, Step};

const GUIDES: [&str; 16] = [
    "install",
    "controller",
    "grants",
    "people",
    "clusters",
    "agents",
    "publish",
    "flux",
    "argocd",
    "multicluster-runtime",
    "clusterprofile",
    "sveltos",
    "cluster-api",
    "incident",
    "troubleshooting",
    "operate",
];
/// Commands that build, or push to a registry. `make test-install` and `make test-node` run their like.
const BUILDERS: [&str; 4] = ["cargo", "CGO_ENABLED=0", "docker", "skopeo"];

struct Reader<'a> {
    release: Release<'a>,
    /// Where the guides' two port-forwards lead.
    ports: [SocketAddr; 2],
    values: Value,
    /// The variables that the current block has exported.
    exports: String,
    local: Option<Process>,
    proxy: Option<Proxy>,
    publisher: Option<(Server, Publisher)>,
}

#[tokio::test]
async fn every_command_and_file_of_the_guides_works() {
    let issuer = OidcIssuer::start().await;
    let flags = issuer.flags();
    let flags = flags.each_ref().map(String::as_str);
    let (management, prod, edge) =
        tokio::join!(Management::start_with(&flags), Cluster::start(), Cluster::start());
    let mut reader = Reader::new(&management, &prod, &edge).await;
    let home = &reader.release.tools.home;
    let plugin = home.write("bin/kubectl-oidc_login", issuer.plugin("ann", "developers"));
    std::fs::set_permissions(plugin, Permissions::from_mode(0o755)).unwrap();
    let folder = repository().join("docs/guides");
    assert_eq!(folder.read_dir().unwrap().count(), GUIDES.len());
    let guides = GUIDES.map(|name| folder.join(format!("{name}.md")));
    for path in [repository().join("README.md")].iter().chain(&guides) {
        for block in page::blocks(&std::fs::read_to_string(path).unwrap()) {
            reader.follow(&block).await;
        }
    }
    reader.install_as_argocd_would().await;
}

impl<'a> Reader<'a> {
    async fn new(management: &'a Management, prod: &Cluster, edge: &Cluster) -> Self {
        management.install(&cluster_profile_crd()).await;
        for namespace in ["team-a", "argocd"] {
            management.apply(&object("v1", "Namespace", "", namespace)).await;
        }
        for (name, cluster, env) in [("prod-1", prod, "prod"), ("edge-1", edge, "edge")] {
            let kubeconfig = cluster.admin().kubeconfig();
            management
                .apply(&secret("team-a", &format!("{name}-kubeconfig"), &[("value", &kubeconfig)]))
                .await;
            management.apply(&labelled(capi_cluster("team-a", name), &json!({"env": env}))).await;
        }
        let mut release = Release::named(management, "fleetgate".into());
        let tools = &mut release.tools;
        // The lab's own account for fleetgate has the name that the chart will use, and wider rights.
        tools.run("delete serviceaccount fleetgate -n fleetgate").await.ok();
        tools.run("delete clusterrolebindings fleetgate-sources fleetgate-reviews").await.ok();
        for (context, cluster) in
            [("prod-1", prod), ("staging", prod), ("edge-1", edge), ("edge-2", prod)]
        {
            let file = cluster
                .admin()
                .kubeconfig()
                .to_string()
                .replace("\"lab\"", &format!("\"{context}-admin\""));
            tools.kubeconfig += &format!(":{}", tools.home.write(context, file));
        }
        std::os::unix::fs::symlink(repository().join("examples"), tools.home.join("examples"))
            .unwrap();
        std::fs::create_dir(tools.home.join("bin")).unwrap();
        for program in
            ["kubectl", "helm", "openssl"].map(lab::tool).into_iter().chain([BINARY.into()])
        {
            std::os::unix::fs::symlink(
                &program,
                tools.home.join("bin").join(program.file_name().unwrap()),
            )
            .unwrap();
        }
        // The lab's clusters are on loopback, which both the proxy and `check` must be told to allow.
        let loopback = json!({"upstream": {"allowLoopback": true}});
        let config = json!({
            "apiVersion": "fleetgate.dev/v1",
            "kind": "ProxyConfig",
            "tls": {"certFile": "tls.crt", "keyFile": "tls.key"},
            "sources": {"capi": {}, "secret": [{"namespaces": ["*"]}]},
        });
        tools.home.write("loopback.yaml", merged(config, &loopback).to_string());
        let ports = [free_address(), free_address()];
        Self {
            release,
            ports,
            values: json!({"config": loopback}),
            exports: String::new(),
            local: None,
            proxy: None,
            publisher: None,
        }
    }

    async fn follow(&mut self, block: &Block) {
        match &*block.language {
            "yaml" => self.save(&block.text),
            "sh" | "console" => {
                self.exports.clear();
                for step in block.steps() {
                    self.run(step).await;
                }
            }
            "json" => drop(serde_json::from_str::<Value>(&block.text).unwrap()),
            // `make test-go` finds each snippet of code in a tested file.
            "go" | "rust" | "python" | "mermaid" | "text" => {}
            other => panic!("nothing checks a block of {other:?}"),
        }
    }

    /// A YAML block begins with the name of its file, which a later command then uses.
    fn save(&mut self, yaml: &str) {
        let content: Value = serde_saphyr::from_str(yaml).unwrap();
        let home = &self.release.tools.home;
        match yaml.lines().next().unwrap().strip_prefix("# ").expect(yaml) {
            "values.yaml" => {
                self.values = merged(self.values.take(), &content);
                home.write("values.yaml", self.values.to_string());
            }
            name if name.ends_with(".yaml") => drop(home.write(name, yaml)),
            excerpt => {
                assert!(excerpt.starts_with("An excerpt") && content["spec"].is_object(), "{yaml}")
            }
        }
    }

    async fn run(&mut self, step: Step) {
        let typed = step.command.split(" #").next().unwrap().trim();
        let words = Vec::from_iter(typed.split_whitespace());
        let script = match words[..] {
            ["export", ..] => return self.exports += &format!("{typed}\n"),
            ["fleetgate", "serve", ..] => {
                let log = self.release.tools.home.join("local.log");
                let process = Process::spawn(&mut self.shell(&format!("exec {typed}")), log);
                return self.local = Some(process);
            }
            // A watch goes on until it is interrupted.
            ["fleetgate", .., "--watch"] => {
                format!("exec 3< <(exec {typed}); trap 'kill $!' EXIT; grep -m1 team-a/prod-1 <&3")
            }
            ["make", target] => format!("make -n -C {} {target}", repository().display()),
            [program, ..] if BUILDERS.contains(&program) => format!("set -n\n{typed}"),
            // kubectl refuses an unknown flag even when it is asked for help.
            _ if words.contains(&"port-forward") || words.contains(&"logs") => {
                format!("{} --help", typed.split(['&', '|']).next().unwrap())
            }
            // No Sveltos runs here to find the pointer ready.
            ["fleetgate", "handover", _, id] if !id.starts_with('-') => {
                format!("{typed} --dry-run")
            }
            ["kubectl", .., "fleetgate", "check", "-"] => format!("{typed} --config loopback.yaml"),
            _ => typed
                .replace(" --wait", "")
                .replace("localhost:8443", &format!("localhost:{}", self.ports[0].port()))
                .replace("localhost:8080", &self.ports[1].to_string()),
        };
        let changes_release = matches!(
            words[..],
            ["helm", "install" | "upgrade" | "rollback" | "uninstall", "fleetgate", ..]
        );
        if changes_release {
            self.stop_publisher().await;
        }
        eventually(typed, async || {
            let outcome = lab::run(self.shell(&script), "").await;
            if step.is_met_by(&outcome) { Ok(()) } else { Err(outcome) }
        })
        .await;
        if changes_release {
            (self.proxy, self.local) = (None, None);
            if words[1] != "uninstall" {
                self.start_pods().await;
            }
        }
    }

    fn shell(&self, script: &str) -> Command {
        let tools = &self.release.tools;
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", &format!("{}{script}", self.exports)]);
        let path =
            format!("{}:{}", tools.home.join("bin").display(), std::env::var("PATH").unwrap());
        bash.env_clear().env("PATH", path).env("KUBECONFIG", &tools.kubeconfig);
        bash.env("HOME", tools.home.path()).current_dir(tools.home.path());
        bash
    }

    /// A publisher that is asked to stop gives up its Lease, so the next one need not wait.
    async fn stop_publisher(&mut self) {
        if let Some((replica, _)) = self.publisher.take() {
            replica.stop().await;
        }
    }

    async fn start_pods(&mut self) {
        let mut settings = json!({});
        if self.values["agents"]["enabled"] == true {
            settings["agents"] = json!({"listen": free_address(), "peers": []});
        }
        let proxy = self.release.configured().await.with(&settings).spawn_at(self.ports);
        proxy.answers("/readyz").await;
        if self.values["publish"]["enabled"] == true {
            let publisher = self.release.publisher(&proxy).await;
            self.publisher = Some((publisher.start().await, publisher));
        }
        self.proxy = Some(proxy);
    }

    /// The install guide has rendered the chart for Argo CD, and the last guide has uninstalled it.
    async fn install_as_argocd_would(&mut self) {
        let tools = &self.release.tools;
        let render = "template fleetgate deploy/helm/fleetgate -n fleetgate -f values.yaml -f argocd-values.yaml \
                      --set-file caBundle.pem=serving-ca.crt";
        assert_eq!(tools.helm(render).await.ok(), tools.helm(render).await.ok());
        tools.run("apply -f rendered.yaml").await.ok();
        self.values = json!({});
        self.start_pods().await;

        let token = self.release.management.token("team-a", "controller", &json!({})).await;
        let client = Client::new(self.ports[0], &self.release.bundle("fleetgate").await);
        let client = client.with_token(&token).cluster("capi/team-a/prod-1");
        eventually("an answer", async || client.get("/api/v1/namespaces").await.success()).await;
    }
}
