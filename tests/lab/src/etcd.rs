//! A real etcd.

use std::path::Path;
use std::process::Command;

use crate::process::{Folder, Process, free_address, run};
use crate::tools::tool;
use crate::wait::eventually;

pub struct Etcd {
    pub url: String,
    process: Process,
    command: Command,
    folder: Folder,
}

impl Etcd {
    pub async fn start() -> Self {
        let mut help = Command::new(tool("etcd"));
        help.arg("--help");
        let help = run(help, "").await;
        // Without progress notifications, a watch with no resourceVersion dies after three seconds.
        let progress =
            match (help.stdout + &help.stderr).contains(" --watch-progress-notify-interval") {
                true => "--watch-progress-notify-interval=1s",
                false => "--experimental-watch-progress-notify-interval=1s",
            };
        let folder = Folder::new();
        let [url, peer] = [(); 2].map(|()| format!("http://{}", free_address()));
        let mut command = Command::new(tool("etcd"));
        command.args(["--unsafe-no-fsync", progress, "--listen-peer-urls", &peer]);
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
        command.arg("--data-dir").arg(folder.join("data"));
        let process = Process::spawn(&mut command, folder.join("etcd.log"));
        let etcd = Self { url, process, command, folder };
        etcd.listens().await;
        etcd
    }

    /// It is stopped meanwhile, since only a clean stop writes everything out.
    pub async fn snapshot(&mut self) -> Folder {
        let snapshot = Folder::new();
        self.process.terminate();
        self.process.exit().await;
        copy(&self.folder.join("data/."), snapshot.path()).await;
        self.launch().await;
        snapshot
    }

    pub async fn restore(&mut self, snapshot: &Folder) {
        self.process.kill();
        let data = self.folder.join("data");
        std::fs::remove_dir_all(&data).unwrap();
        copy(snapshot.path(), &data).await;
        self.launch().await;
    }

    async fn launch(&mut self) {
        self.process = Process::spawn(&mut self.command, self.folder.join("etcd.log"));
        self.listens().await;
    }

    async fn listens(&self) {
        eventually("etcd to start", async || {
            self.process.assert_running();
            tokio::net::TcpStream::connect(self.url.trim_start_matches("http://")).await
        })
        .await;
    }
}

async fn copy(from: &Path, to: &Path) {
    let mut command = Command::new("cp");
    command.arg("-a").args([from, to]);
    run(command, "").await.ok();
}
