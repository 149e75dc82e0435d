#!/usr/bin/env bash
# Lays out the image's files in FOLDER: the binary, the libraries that it loads, and the system's
# roots, which are for kubeconfigs that name no CA. The Dockerfile and `make image` both use it.
#
#   scripts/image-files.sh BINARY FOLDER
set -euo pipefail
umask 022

root=$2
install -D "$1" "$root/usr/bin/fleetgate"
strip --strip-debug "$root/usr/bin/fleetgate"
install -m 644 "$(dirname "$0")/../LICENSE" "$root/"
for file in $(ldd "$1" | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt /etc/os-release; do
  cp --parents "$file" "$root"
done
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"

# Image scanners find the libraries' versions here.
mkdir -p "$root/var/lib/dpkg"
dpkg-query --status ca-certificates libc6 libgcc-s1 >"$root/var/lib/dpkg/status"
