name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        # A binary needs the C library of its builder or a later one, so these are the oldest runners.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/tools
    - name: Check that the tag is the crate's version
      run: test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
    - run: make licences test
    - run: make build-pgo
    - run: IMAGE_REPOSITORY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/fleetgate" make release BINARY=target/pgo/fleetgate
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.runner }}
        path: target/dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
    - uses: actions/download-artifact@v5
      with:
        merge-multiple: true
    # Each builder's own list has only its files, and the charts of one replace those of the other.
    - name: Write one list of checksums
      run: sha256sum fleetgate-* >SHA256SUMS
    - name: Push the image and the charts
      run: |
        registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
        podman login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        podman manifest create fleetgate
        for archive in ./*.oci.tar; do
          podman manifest add fleetgate "oci-archive:$archive"
        done
        podman manifest push --all fleetgate "docker://$registry/fleetgate:${GITHUB_REF_NAME#v}"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        for chart in ./*.tgz; do
          helm push "$chart" "oci://$registry/charts"
        done
    - run: gh release create "$GITHUB_REF_NAME" --generate-notes fleetgate-* SHA256SUMS
