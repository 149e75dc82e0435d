//! nginx and nghttpx, each ending TLS in front of one server.

use std::net::SocketAddr;
use std::process::Command;

use lab::{Authority, Folder, Process, free_address, tool};

pub struct Balancer {
    pub address: SocketAddr,
    pub process: Process,
    _folder: Folder,
}

impl Balancer {
    pub fn nginx(server: SocketAddr, ca: &Authority, settings: &str) -> Self {
        Self::start(ca, |folder, port| {
            let config = include_str!("nginx.conf")
                .replace("@FOLDER@", folder.path().to_str().unwrap())
                .replace("@PORT@", &port.to_string())
                .replace("@CLUSTER@", &server.to_string())
                .replace("@SETTINGS@", settings);
            let mut command = Command::new(tool("nginx"));
            command.args(["-e", "stderr", "-c", &folder.write("nginx.conf", config)]);
            command
        })
    }

    /// `protocol` is what it speaks to the server.
    pub fn nghttpx(server: SocketAddr, ca: &Authority, protocol: &str, flags: &[&str]) -> Self {
        Self::start(ca, |folder, port| {
            let mut command = Command::new("nghttpx");
            command.args(["--conf=/dev/null", "--single-process", "--no-ocsp", "--insecure"]);
            command.args(["--frontend-frame-debug", "--backend-connections-per-host=100"]);
            command.arg(format!("--frontend=127.0.0.1,{port}"));
            command.arg(format!("--backend=127.0.0.1,{};;tls;proto={protocol}", server.port()));
            command.args(flags).args([folder.join("tls.key"), folder.join("tls.crt")]);
            command
        })
    }

    fn start(ca: &Authority, command: impl FnOnce(&Folder, u16) -> Command) -> Self {
        let folder = Folder::new();
        let serving = ca.server();
        folder.write("tls.crt", serving.certificate);
        folder.write("tls.key", serving.key);
        let address = free_address();
        let process = Process::spawn(&mut command(&folder, address.port()), folder.join("log"));
        Self { address, process, _folder: folder }
    }
}
