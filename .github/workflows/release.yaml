name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/tools
    - name: Check that the tag is the crate's version
      run: test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
    - run: make licences test

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # A binary needs the C library of its builder or a later one, so the builder is an old system.
    container: ubuntu:22.04
    defaults:
      run:
        shell: bash
    timeout-minutes: 120
    steps:
    - name: Install what a runner has and the container lacks
      run: |
        apt-get update -qq
        apt-get install -qq --yes --no-install-recommends build-essential bzip2 ca-certificates curl git procps util-linux
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none
        echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/tools
    - run: make build-pgo
    - run: IMAGE_REPOSITORY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/fleetgate" make release BINARY=target/pgo/fleetgate
    # The artifacts are downloaded into one folder at once, so no two may have a file of one name.
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.runner }}
        path: target/dist/fleetgate-*-linux-*
    - uses: actions/upload-artifact@v4
      if: matrix.runner == 'ubuntu-24.04'
      with:
        name: charts
        path: target/dist/*.tgz

  publish:
    needs: [test, build]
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
