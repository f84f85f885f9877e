name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # scripts/test-tools installs Debian's packages. Some tests make namespaces.
    container:
      image: rust:1.95-bookworm
      options: --init --privileged
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Install the tools that .ci/run expects
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          apt-get update
          apt-get install -y --no-install-recommends python3-venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
