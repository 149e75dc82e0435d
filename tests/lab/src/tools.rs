//! Finds and runs real programs such as kubectl and etcd, and installs each on first use.

use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;

use crate::client::Client;
use crate::process::{Folder, Output, run};
use crate::wait::until;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn tool(name: &str) -> PathBuf {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let tools =
        std::env::var_os("FLEETGATE_TOOLS").map_or(repository().join("target/tools"), Into::into);
    let path = tools.join("bin").join(name);
    let _turn = INSTALLING.lock();
    if !path.exists() {
        let install =
            Command::new(repository().join("scripts/install-tools.sh")).arg(name).status();
        assert!(install.unwrap().success(), "{name} could not be installed");
    }
    path
}

/// Runs kubectl and Helm with a scratch home folder and kubeconfig.
pub struct Kubectl {
    pub home: Folder,
    pub kubeconfig: String,
}

impl Kubectl {
    pub fn new(client: &Client) -> Self {
        let home = Folder::new();
        Self { kubeconfig: home.write("kubeconfig", client.kubeconfig().to_string()), home }
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(tool(program));
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        command.env("HOME", self.home.path()).env("KUBECONFIG", &self.kubeconfig);
        command.current_dir(self.home.path());
        command
    }

    /// Runs kubectl with `arguments`, which is split at spaces.
    pub async fn run(&self, arguments: &str) -> Output {
        self.feed(arguments, "").await
    }

    pub async fn feed(&self, arguments: &str, input: impl AsRef<[u8]>) -> Output {
        let mut command = self.command("kubectl");
        command.args(arguments.split(' '));
        run(command, input).await
    }

    /// Applies a file or a folder of CRDs, and waits until they are served.
    pub async fn install_crds(&self, folder: &Path) {
        self.run(&format!("apply --server-side -f {}", folder.display())).await.ok();
        // `kubectl wait` fails on a CRD that has no conditions yet.
        until("the CRDs", async || {
            self.run("wait --for=condition=Established crd --all").await.code == Some(0)
        })
        .await;
    }

    pub async fn helm(&self, arguments: &str) -> Output {
        let mut command = self.command("helm");
        command.args(arguments.split(' '));
        run(command, "").await
    }
}
