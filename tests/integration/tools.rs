//! Tests the last resort of `scripts/install-tools.sh`, which downloads each project's release,
//! against a local mirror.

use std::os::unix::fs::symlink;
use std::process::Command;

use lab::{Folder, repository, run};

use crate::support::assert_contains;

/// Lays out each project's release as the project does, with a stub for the program.
const MIRROR: &str = r#"
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    kubernetes=kubernetes/v1.34.3/bin/linux/$arch etcd=etcd-v3.5.21-linux-$arch helm=helm-v3.19.0-linux-$arch.tar.gz
    mkdir -p $kubernetes etcd/v3.5.21/$etcd helm/linux-$arch
    for program in $kubernetes/kubectl $kubernetes/kubelet etcd/v3.5.21/$etcd/etcd helm/linux-$arch/helm; do
        printf '#!/bin/sh\necho %s\n' ${program##*/} > $program
    done
    sha256sum < $kubernetes/kubectl | cut -c-64 | tee $kubernetes/kubelet.sha256 > $kubernetes/kubectl.sha256
    (cd etcd/v3.5.21 && tar czf $etcd.tar.gz $etcd && sha256sum /dev/null $etcd.tar.gz > SHA256SUMS)
    (cd helm && tar czf $helm linux-$arch && sha256sum $helm > $helm.sha256sum)
"#;
/// The only programs on the installer's PATH. No conda client is among them, so the installer must
/// download the releases.
const UTILITIES: &str =
    "awk bash chmod curl cut dirname gzip mkdir mktemp mv rm sha256sum tar tr uname";

#[tokio::test]
async fn releases_are_installed_only_if_they_match_their_checksums() {
    let mirror = Folder::new();
    let utilities = Folder::new();
    let tools = Folder::new();
    let mut publish = Command::new("sh");
    publish.args(["-ec", MIRROR]).current_dir(mirror.path());
    run(publish, "").await.ok();
    for name in UTILITIES.split(' ') {
        let mut places = std::env::split_paths(env!("PATH")).map(|folder| folder.join(name));
        symlink(places.find(|path| path.exists()).unwrap(), utilities.join(name)).unwrap();
    }
    let install = |program| {
        let mut command = Command::new(repository().join("scripts/install-tools.sh"));
        command.arg(program).env("PATH", utilities.path()).env("FLEETGATE_TOOLS", tools.path());
        for project in ["kubernetes", "etcd", "helm"] {
            let url = format!("file://{}", mirror.join(project).display());
            command.env(format!("{}_RELEASES", project.to_uppercase()), url);
        }
        run(command, "")
    };

    for program in ["kubectl", "etcd", "helm"] {
        install(program).await.ok();
        assert_eq!(
            run(Command::new(tools.join("bin").join(program)), "").await.ok().trim(),
            program
        );
    }
    assert_contains(install("kubelet").await.failed(), "does not match its published checksum");
    assert!(!tools.join("bin/kubelet").exists());
}
