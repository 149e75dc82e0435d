#!/usr/bin/env bash
# Installs Debian packages, unless the program that each provides is on PATH already.
set -euo pipefail

missing=()
for package in "$@"; do
  case $package in
    nghttp2-client) command -v h2load ;;
    nghttp2-proxy) command -v nghttpx ;;
    iproute2) command -v ip ;;
    busybox-static) busybox=$(command -v busybox) && ! ldd "$busybox" ;;
    *) command -v "$package" ;;
  esac >/dev/null 2>&1 || missing+=("$package")
done
((${#missing[@]})) || exit 0

if ! command -v apt-get >/dev/null; then
  echo "install-packages: please install ${missing[*]}" >&2
  exit 1
fi
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
