name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # .ci/run is written for Debian, and its kubelet needs namespaces of its own.
      image: rust:1.95-bookworm
      options: --init --privileged
    steps:
      - uses: actions/checkout@v4
        # The upgrade test builds the release from history.
        with: {persist-credentials: false, fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
        with: {micromamba-binary-path: /usr/local/bin/micromamba, init-shell: none}
      - name: Trust the checkout, which belongs to the runner's user
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: scripts/fetch-crds.sh /tmp/crds
      - run: .ci/run
        env: {FLAGSHIP_TEST_CRDS: /tmp/crds}

  install:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        # cargo cannot install from a shallow clone.
        with: {persist-credentials: false, fetch-depth: 0}
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: scripts/check-install.sh

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: docker build --build-arg PROFILE=dev --tag flagship .
      - run: docker run --rm --read-only --volume "$PWD/config:/etc/flagship:ro" flagship config check --config /etc/flagship/hub.yaml

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: EmbarkStudios/cargo-deny-action@v2
        with: {command: check advisories, rust-version: "1.95"}
