# The stages of scripts/test that need neither Debian nor root, on each system that pullgate is built for.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: scripts/test lint
      - run: scripts/test unit
      - run: scripts/test loopback

  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo install --locked --debug --path .
      - name: Start it
        run: |
          pullgate serve --offline --listen 127.0.0.1:5001 &
          curl --fail --retry 10 --retry-connrefused http://127.0.0.1:5001/v2/
          pullgate ls
          kill $!
