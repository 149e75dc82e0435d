//! The proxies that are compared. Each terminates TLS, strips the path prefix, replaces the token
//! and verifies the origin. Only fleetgate also authenticates, authorizes and counts requests.

use std::process::Command;

use lab::fixtures::labelled_secret;
use lab::{Authority, Client, Folder, Process, Proxy, eventually, free_address, tool};

use crate::origin::{SMALL, TOKEN};
use crate::rig::{ON_THE_PROXYS_CORE, Rig};

/// fleetgate must come first, because the tables and the chart treat the rest as its peers.
pub const NAMES: [&str; 4] = ["fleetgate", "HAProxy", "nginx", "Traefik"];
const CLUSTER: &str = "secret/default/prod-1";

pub struct Contender {
    pub client: Client,
    running: Running,
}

enum Running {
    Fleetgate(Box<Proxy>),
    Peer { process: Process, _folder: Folder },
}

impl Contender {
    pub async fn start(name: &str, rig: &Rig) -> Self {
        let contender = match name {
            "fleetgate" => {
                let secret =
                    labelled_secret("default", "prod-1", &rig.origin.client().kubeconfig());
                rig.management.apply(&secret).await;
                let proxy = rig.fleetgate("default").start().await;
                Self {
                    client: proxy.client(&rig.token, CLUSTER),
                    running: Running::Fleetgate(proxy.into()),
                }
            }
            peer => Self::peer(peer, rig),
        };
        eventually(name, async || {
            contender.process().assert_running();
            let answer = contender.client.apart().get(SMALL).try_answer().await;
            answer.map_err(|error| error.to_string())?.success().map_err(|answer| answer.text())
        })
        .await;
        contender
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

    fn peer(name: &str, rig: &Rig) -> Self {
        let folder = Folder::new();
        let ca = Authority::new();
        let address = free_address();
        let serving = ca.server();
        let prefix = format!("/clusters/{CLUSTER}");
        folder.write("serving.pem", serving.certificate + &serving.key);
        folder.write("origin-ca.pem", &rig.origin.ca);
        let fill = |template: &str| {
            let text = template
                .replace("@FOLDER@", folder.path().to_str().unwrap())
                .replace("@LISTEN@", &address.to_string())
                .replace("@ORIGIN@", &rig.origin.address.to_string())
                .replace("@PREFIX@", &prefix)
                .replace("@PREFIX_LENGTH@", &prefix.len().to_string())
                .replace("@TOKEN@", &TOKEN);
            folder.write("config.yaml", text)
        };
        let mut command = Command::new(ON_THE_PROXYS_CORE[0]);
        command.args(&ON_THE_PROXYS_CORE[1..]);
        match name {
            "HAProxy" => command.args(["haproxy", "-f", &fill(include_str!("haproxy.cfg"))]),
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
            client: Client::new(address, &ca.pem).with_token(&rig.token).cluster(CLUSTER),
            running: Running::Peer { process, _folder: folder },
        }
    }
}
