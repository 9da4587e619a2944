name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    # The tests are written for Debian's Slurm and Chromium, and the lints for this Rust.
    container:
      image: rust:1.95-bookworm
      # The sandbox and Slurm make namespaces, and leave orphans to be reaped.
      options: --privileged --init --shm-size=2g
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: cargo xtask ci --install

  # macOS is untried, so this job informs and does not block.
  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    continue-on-error: true
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked -p fedferry-core -p fedferry-resource -p fedferry-admin
      # A short folder, since a socket's path may have only 104 bytes there.
      - run: cargo run --locked -- demo --out /tmp/demo
