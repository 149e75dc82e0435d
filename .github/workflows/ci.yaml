name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/tools
    # The tests with a kubelet need root.
    - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
