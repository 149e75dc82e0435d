#!/usr/bin/env bash
# Runs a command in mount, network, PID and cgroup namespaces of its own, next to a containerd that
# holds one image, localhost/busybox:1. The host is left as it was, and nothing outlives the command.
# That command can add an image from files with `--import NAME CONFIG FOLDER`, or from an OCI archive
# with `--import-archive NAME ARCHIVE`.
set -euo pipefail

import_image() {
  local image
  image=$(mktemp -d)
  tar -C "$3" -cf "$image/layer.tar" .
  cat >"$image/config.json" <<JSON
{
  "os": "linux",
  "architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')",
  "config": $2,
  "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$image/layer.tar" | cut -d' ' -f1)"]}
}
JSON
  echo '[{"Config": "config.json", "RepoTags": ["'"$1"'"], "Layers": ["layer.tar"]}]' >"$image/manifest.json"
  tar -C "$image" -c manifest.json config.json layer.tar | load -
}

load() {
  ctr --connect-timeout 60s --namespace k8s.io images import --snapshotter native "$@" >/dev/null
}

if [[ ${1-} == --import* ]]; then
  # Anywhere else, the image would land in the host's containerd.
  [[ -e /run/containerd.toml ]] || {
    echo "node-sandbox: --import works only inside the sandbox" >&2
    exit 1
  }
  case $1 in
    --import-archive) load --base-name "$2" "$3" ;;
    *) import_image "${@:2}" ;;
  esac
  exit
fi

if [[ ${1-} != --inside ]]; then
  ((EUID == 0)) || {
    echo "node-sandbox: a kubelet needs root" >&2
    exit 1
  }
  exec unshare --mount --net --pid --cgroup --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift

for folder in /run /var/lib /var/log; do
  mount -t tmpfs tmpfs "$folder"
done
for folder in /proc/sys /sys/fs/cgroup; do
  mount --rbind "$folder" "$folder"
  mount -o remount,bind,ro "$folder"
done
export TMPDIR=/run/tmp
mkdir "$TMPDIR"

# A hosts file of its own, in which a test can change what a name resolves to.
echo '127.0.0.1 localhost' >/run/hosts
mount --bind /run/hosts /etc/hosts

# The kubelet insists on these settings, so it is shown files that say what it wants.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  file=$(mktemp)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done

# It also refuses a loopback node address, so the private loopback gets a documentation address.
ip link set lo up
ip address add 192.0.2.1/32 dev lo

cat >/run/containerd.toml <<'TOML'
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "/run/cni"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
TOML
containerd --config /run/containerd.toml >/var/log/containerd.log 2>&1 &

root=$(mktemp -d)
mkdir "$root"/{bin,tmp}
chmod 755 "$root"
cp "$(command -v busybox)" "$root/bin/"
for applet in $(busybox --list | grep -vx busybox); do
  ln -s busybox "$root/bin/$applet"
done
import_image localhost/busybox:1 '{"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"]}' "$root"

"$@"
