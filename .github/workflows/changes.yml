name: Changes

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: changes-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

env:
  BASE: ${{ github.event.pull_request.base.sha || github.event.before }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      needs-gpu: ${{ steps.choice.outputs.needs-gpu }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: make lint
      - run: make test-changed BASE="$BASE"
      - id: choice
        run: |
          needed=$(.venv/bin/python -m tools.affected "$BASE" needs-gpu)
          echo "needs-gpu=$needed" >> "$GITHUB_OUTPUT"

  gpu:
    needs: cpu
    # This skips forks, but a fork can edit this file. Only the repository's settings keep its code
    # off the self-hosted machine: require approval for all outside contributors.
    if: needs.cpu.outputs.needs-gpu == 'true' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    env:
      REQUIRE_GPU: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - run: nvidia-smi
      - run: make test-changed BASE="$BASE"
      - run: make bench-changed BASE="$BASE"
      - uses: actions/upload-artifact@v6
        with:
          name: benchmarks
          path: build/benchmarks
          if-no-files-found: ignore
