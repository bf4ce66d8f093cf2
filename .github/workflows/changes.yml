name: Changes

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: changes-${{ github.head_ref || github.sha }}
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
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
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
    # A fork's code never reaches the self-hosted machine.
    if: needs.cpu.outputs.needs-gpu == 'true' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: nvidia-smi
      - run: make test-changed BASE="$BASE"
      - run: make bench-changed BASE="$BASE"
      - uses: actions/upload-artifact@v4
        with:
          name: benchmarks
          path: build/benchmarks
          if-no-files-found: ignore
