name: Tools
description: Installs Rust, and the conda client through which the scripts install the rest

runs:
  using: composite
  steps:
  - shell: bash
    run: rustup toolchain install 1.95 --profile default && rustup default 1.95
  - uses: mamba-org/setup-micromamba@v2
