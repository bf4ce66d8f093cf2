name: Newest torch and diffusers

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  everything:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, gpu]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      REQUIRE_GPU: ${{ matrix.runner == 'gpu' && '1' || '' }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make .venv/.ready
      - run: .venv/bin/pip install --upgrade torch diffusers transformers accelerate peft torchao
      - run: .venv/bin/ditfuse doctor
      - run: make test
