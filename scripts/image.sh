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
# tar writes the layer, since `umoci insert` leaves out the end of the archive before umoci 0.5.
tar -C "$scratch/files" --sort=name --owner=0 --group=0 --numeric-owner -cf "$scratch/layer.tar" .
umoci raw add-layer --image "$image" "$scratch/layer.tar"
umoci config --image "$image" \
  --config.entrypoint /usr/bin/fleetgate \
  --config.user 65532:65532 \
  --config.exposedports 8443/tcp --config.exposedports 8080/tcp \
  --config.label org.opencontainers.image.title=fleetgate \
  --config.label "org.opencontainers.image.version=$version" \
  --config.label org.opencontainers.image.licenses=Apache-2.0
umoci gc --layout "$scratch/layout"

# A scanner reads the layer as GNU tar does. It is the largest blob.
layer=$(find "$scratch/layout/blobs" -type f -printf '%s %p\n' | sort -n | tail -1 | cut -d' ' -f2-)
tar -xzOf "$layer" ./usr/bin/fleetgate | cmp - "$scratch/files/usr/bin/fleetgate"

mkdir -p "$(dirname "$2")"
tar -C "$scratch/layout" -cf "$2" oci-layout index.json blobs
echo "$2 holds fleetgate:$version"
