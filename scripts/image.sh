#!/usr/bin/env bash
# Writes an OCI archive of the image, tagged with the binary's version. It needs no container engine
# and no root, but takes its libraries from this machine, which must run Debian or Ubuntu.
#
#   scripts/image.sh BINARY ARCHIVE
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
version=$("$1" version | cut -d' ' -f2)
image=$scratch/layout:$version

"$(dirname "$0")/image-files.sh" "$1" "$scratch/files"
umoci init --layout "$scratch/layout"
umoci new --image "$image"
umoci insert --rootless --image "$image" "$scratch/files" /
umoci config --image "$image" \
  --config.entrypoint /usr/bin/fleetgate \
  --config.user 65532:65532 \
  --config.exposedports 8443/tcp --config.exposedports 8080/tcp \
  --config.label org.opencontainers.image.title=fleetgate \
  --config.label "org.opencontainers.image.version=$version" \
  --config.label org.opencontainers.image.licenses=Apache-2.0
umoci gc --layout "$scratch/layout"

mkdir -p "$(dirname "$2")"
tar -C "$scratch/layout" -cf "$2" oci-layout index.json blobs
echo "$2 holds fleetgate:$version"
