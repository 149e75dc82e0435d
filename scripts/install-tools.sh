#!/usr/bin/env bash
# Puts the programs that the tests, demo and benchmarks run into target/tools/bin.
#
#   scripts/install-tools.sh PROGRAM...
#
# Each comes from PATH if it is there, else from conda-forge if a conda client is installed, else
# from its project's own release, checked against the published checksum. conda-forge's Prometheus
# lacks promtool, so Debian's or Ubuntu's package stands in for it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
tools=${FLEETGATE_TOOLS:-$root/target/tools}

kubernetes_version=1.34.3
etcd_version=3.5.21
helm_version=3.19.0
prometheus_version=3.5.0
kubernetes_releases=${KUBERNETES_RELEASES:-https://dl.k8s.io/release}
etcd_releases=${ETCD_RELEASES:-https://github.com/etcd-io/etcd/releases/download}
helm_releases=${HELM_RELEASES:-https://get.helm.sh}
prometheus_releases=${PROMETHEUS_RELEASES:-https://github.com/prometheus/prometheus/releases/download}

os=$(uname -s | tr '[:upper:]' '[:lower:]')
case $(uname -m) in
  x86_64) arch=amd64 ;;
  aarch64) arch=arm64 ;;
  *) arch=$(uname -m) ;;
esac

fail() {
  echo "install-tools: $*" >&2
  exit 1
}

conda_package() {
  case $1 in
    kubectl) echo "kubernetes-client=${kubernetes_version%.*}" ;;
    kube-* | kubelet) echo "kubernetes-server=${kubernetes_version%.*}" ;;
    helm) echo kubernetes-helm ;;
    promtool) ;;
    actionlint | cargo-deny | etcd | go | k9s | nginx | openssl | syft | traefik) echo "$1" ;;
    *) fail "$1 is not a program that this script knows" ;;
  esac
}

# The tests rely on flags and protocols of recent Kubernetes, so an older one on PATH will not do.
is_recent() {
  local version
  case $1 in
    kubectl) version=$("$2" version --client 2>/dev/null) ;;
    kube-* | kubelet) version=$("$2" --version 2>/dev/null) ;;
    *) return 0 ;;
  esac
  [[ $version =~ v1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 33))
}

from_path() {
  local found
  found=$(command -v "$1") && is_recent "$1" "$found" && ln -sf "$found" "$tools/bin/$1"
}

from_conda() {
  local client package prefix folder=bin
  client=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  package=$(conda_package "$1")
  [[ -n $package ]] || return 1
  prefix=$tools/conda/${package%=*}
  if [[ ! -x $prefix/bin/$1 ]]; then
    rm -rf "$prefix"
    "$client" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "$package" >&2 || return 1
  fi
  # bin/nginx is a wrapper that cannot be run through a link.
  [[ -x $prefix/sbin/$1 ]] && folder=sbin
  ln -sf "$prefix/$folder/$1" "$tools/bin/$1"
}

# Unpacked and not installed, which needs no root and starts no Prometheus server.
from_debian() {
  [[ $1 == promtool ]] && command -v apt-get >/dev/null || return 1
  local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache")
  mkdir -p "$scratch"/{lists,cache}
  "${apt[@]}" update >&2 || return 1
  # Newer releases have a package for promtool alone.
  (cd "$scratch" && { "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus; }) >&2 &&
    dpkg-deb --extract "$scratch"/prom*.deb "$scratch/package" &&
    mv -f "$scratch/package/usr/bin/$1" "$tools/bin/$1"
}

# download URL CHECKSUMS_URL: prints the path of the verified file.
download() {
  local name=${1##*/} expected actual
  curl --fail --silent --show-error --location --output "$scratch/$name" "$1" || return 1
  expected=$(curl --fail --silent --show-error --location "$2" |
    awk -v name="$name" 'NF == 1 || $2 == name { print $1 }')
  actual=$( (sha256sum || shasum -a 256) <"$scratch/$name" 2>/dev/null | cut -d' ' -f1)
  [[ $actual == "$expected" ]] || fail "$1 does not match its published checksum"
  echo "$scratch/$name"
}

from_release() {
  local url file member=
  case $1 in
    kube*)
      url=$kubernetes_releases/v$kubernetes_version/bin/$os/$arch/$1
      file=$(download "$url" "$url.sha256") || return 1
      ;;
    etcd)
      url=$etcd_releases/v$etcd_version
      member=etcd-v$etcd_version-$os-$arch/etcd
      file=$(download "$url/${member%/*}.tar.gz" "$url/SHA256SUMS") || return 1
      ;;
    helm)
      url=$helm_releases/helm-v$helm_version-$os-$arch.tar.gz
      member=$os-$arch/helm
      file=$(download "$url" "$url.sha256sum") || return 1
      ;;
    promtool)
      url=$prometheus_releases/v$prometheus_version
      member=prometheus-$prometheus_version.$os-$arch/promtool
      file=$(download "$url/${member%/*}.tar.gz" "$url/sha256sums.txt") || return 1
      ;;
    *) return 1 ;;
  esac
  if [[ -n $member ]]; then
    tar -xzf "$file" -C "$scratch" "$member" || return 1
    file=$scratch/$member
  fi
  chmod +x "$file" && mv -f "$file" "$tools/bin/$1"
}

mkdir -p "$tools/bin"
scratch=$(mktemp -d "$tools/download.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

for program in "$@"; do
  conda_package "$program" >/dev/null
  [[ -x $tools/bin/$program ]] && continue
  echo "install-tools: installing $program" >&2
  from_path "$program" || from_conda "$program" || from_debian "$program" ||
    from_release "$program" ||
    fail "cannot install $program; put it on PATH, or install micromamba, mamba or conda"
done
