name: Long suites

on:
  schedule:
    - cron: "17 2 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  long:
    strategy:
      fail-fast: false
      matrix:
        task: [alone, conformance, containers, pairs, chaos 170, fuzz, soak, dist]
    runs-on: ubuntu-24.04
    # The tests are written for Debian's Slurm and Chromium, and the lints for this Rust.
    container:
      image: rust:1.95-bookworm
      # The sandbox and Slurm make namespaces, and leave orphans to be reaped.
      options: --privileged --init --shm-size=2g
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: apt-get install -qq --yes --no-install-recommends bubblewrap qemu-user libc6-arm64-cross libgcc-s1-arm64-cross
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: cargo xtask ${{ matrix.task }}
