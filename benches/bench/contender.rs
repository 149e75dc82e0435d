//! The proxies that are compared. Each terminates TLS, strips the path prefix, replaces the token
//! and verifies the origin. Only fleetgate also authenticates, authorizes and counts requests.

use std::process::Command;

use lab::fixtures::labelled_secret;
use lab::{Authority, Client, Folder, Process, Proxy, eventually, free_address, tool};

use crate::fleet::create;
use crate::origin::{SMALL, TOKEN};
use crate::rig::{ON_THE_PROXYS_CORE, Rig, charts_budget};

/// fleetgate must come first, because the tables and the chart treat the rest as its peers.
pub const NAMES: [&str; 4] = ["fleetgate", "HAProxy", "nginx", "Traefik"];

/// What a workload needs of the proxies.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Only fleetgate and HAProxy can be given more than one.
    pub clusters: usize,
    pub haproxy_buffer: usize,
    pub has_charts_budget: bool,
}

pub struct Contender {
    /// A client for the first cluster.
    pub client: Client,
    pub ids: Vec<String>,
    running: Running,
}

enum Running {
    Fleetgate(Box<Proxy>),
    Peer { process: Process, _folder: Folder },
}

impl Setup {
    /// HAProxy has its default buffers, which suit small replies.
    pub const USUAL: Self =
        Self { clusters: 1, haproxy_buffer: 16 << 10, has_charts_budget: false };
}

impl Contender {
    pub async fn start(name: &str, rig: &Rig, setup: Setup) -> Self {
        let ns = rig.management.namespace("peers").await;
        // The names are equally long, since HAProxy cuts the prefix off by its length.
        let names = Vec::from_iter((0..setup.clusters).map(|number| format!("c{number:05}")));
        let ids = Vec::from_iter(names.iter().map(|name| format!("secret/{ns}/{name}")));
        let contender = match name {
            "fleetgate" => {
                let kubeconfig = rig.origin.client().kubeconfig();
                create(rig, names.iter().map(|name| labelled_secret(&ns, name, &kubeconfig))).await;
                let limits =
                    if setup.has_charts_budget { charts_budget() } else { serde_json::json!({}) };
                let proxy = rig.fleetgate(&ns).with(&limits).start().await;
                let client = proxy.client(&rig.token, &ids[0]);
                Self { client, ids, running: Running::Fleetgate(proxy.into()) }
            }
            peer => Self::peer(peer, rig, ids, setup),
        };
        eventually(name, async || {
            contender.process().assert_running();
            let answer = contender.client.apart().get(SMALL).try_answer().await;
            answer.map_err(|error| error.to_string())?.success().map_err(|answer| answer.text())
        })
        .await;
        contender
    }

    /// Lets fleetgate exit by itself, which is when an instrumented build writes its counts.
    pub async fn stop(self) {
        if let Running::Fleetgate(proxy) = self.running {
            proxy.stop().await;
        }
    }

    pub fn is_peer(&self) -> bool {
        matches!(self.running, Running::Peer { .. })
    }

    pub fn process(&self) -> &Process {
        match &self.running {
            Running::Fleetgate(proxy) => &proxy.process,
            Running::Peer { process, .. } => process,
        }
    }

    fn peer(name: &str, rig: &Rig, ids: Vec<String>, setup: Setup) -> Self {
        let folder = Folder::new();
        let ca = Authority::new();
        let address = free_address();
        let serving = ca.server();
        let prefix = format!("/clusters/{}", ids[0]);
        folder.write("serving.pem", serving.certificate + &serving.key);
        folder.write("origin-ca.pem", &rig.origin.ca);
        let fill = |template: &str| {
            let text = template
                .replace("@FOLDER@", folder.path().to_str().unwrap())
                .replace("@LISTEN@", &address.to_string())
                .replace("@ORIGIN@", &rig.origin.address.to_string())
                .replace("@PREFIX@", &prefix)
                .replace("@PREFIX_LENGTH@", &prefix.len().to_string())
                .replace("@BUFFER@", &setup.haproxy_buffer.to_string())
                .replace("@TOKEN@", &TOKEN);
            folder.write("config.yaml", text)
        };
        let mut command = Command::new(ON_THE_PROXYS_CORE[0]);
        command.args(&ON_THE_PROXYS_CORE[1..]);
        match name {
            "HAProxy" => command.args(["haproxy", "-f", &fill(&haproxy_template(&ids))]),
            "nginx" => command.arg(tool("nginx")).args([
                "-e",
                "stderr",
                "-c",
                &fill(include_str!("nginx.conf")),
            ]),
            _ => command.arg(tool("traefik")).env("GOMAXPROCS", "1").args([
                format!("--providers.file.filename={}", fill(include_str!("traefik.yaml"))),
                format!("--entrypoints.callers.address={address}"),
                "--entrypoints.callers.http2.maxconcurrentstreams=1000".into(),
                "--global.checknewversion=false".into(),
                "--global.sendanonymoususage=false".into(),
            ]),
        };
        let process = Process::spawn(&mut command, folder.join("log"));
        Self {
            client: Client::new(address, &ca.pem).with_token(&rig.token).cluster(&ids[0]),
            ids,
            running: Running::Peer { process, _folder: folder },
        }
    }
}

fn haproxy_template(ids: &[String]) -> String {
    let template = include_str!("haproxy.cfg");
    let (shared, backend) = template.split_at(template.find("backend @NAME@").unwrap());
    let backend = |id: &String| backend.replace("@NAME@", id.rsplit('/').next().unwrap());
    [shared.into()].into_iter().chain(ids.iter().map(backend)).collect()
}
