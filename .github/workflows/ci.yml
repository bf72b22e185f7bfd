name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      # Debian has Chromium as a plain package, and MXNet needs Python 3.11.
      image: python:3.11-bookworm
      # The tests kill worker processes, which need an init to reap them.
      options: --init --shm-size 1g
    env:
      # The default build of torch brings gigabytes of CUDA libraries.
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/run
