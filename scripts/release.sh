#!/usr/bin/env bash
# Collects a release's files in FOLDER: the binary, the image, the charts, an SBOM and checksums.
#
#   scripts/release.sh BINARY IMAGE_ARCHIVE FOLDER
#
# IMAGE_REPOSITORY says where the image will be pushed, and becomes the charts' default.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/target/tools/bin:$PATH

version=$("$1" version | cut -d' ' -f2)
name=fleetgate-$version-linux-$(dpkg --print-architecture)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$3"

install -D -t "$scratch/binary" "$1"
cp LICENSE "$scratch/binary"
tar -C "$scratch/binary" -czf "$3/$name.tar.gz" fleetgate LICENSE
cp "$2" "$3/$name.oci.tar"

for chart in deploy/helm/*; do
  cp -R "$chart" "$scratch"
  chart=$scratch/${chart##*/}
  sed -i "s|^  repository: fleetgate$|  repository: ${IMAGE_REPOSITORY:-fleetgate}|" "$chart/values.yaml"
  helm package "$chart" --version "$version" --app-version "$version" --destination "$3"
done

# The SBOM has the image's system libraries, and every crate of the lock file.
scripts/image-files.sh "$1" "$scratch/files"
cp Cargo.lock "$scratch/files"
SYFT_CHECK_FOR_APP_UPDATE=false syft scan "dir:$scratch/files" --quiet \
  --source-name fleetgate --source-version "$version" --output "spdx-json=$3/$name.spdx.json"

cd "$3"
sha256sum fleetgate-* >SHA256SUMS
