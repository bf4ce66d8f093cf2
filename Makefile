PYTHON ?= python3
VENV ?= .venv
BASE ?= main
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-gpu test-long sanitize test-changed list-changed bench bench-changed lint

demo: $(READY)
	$(BIN)/ditfuse demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal -m "not long" $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal -m gpu $(ARGS)

test-long: $(READY)
	CASES=$(or $(CASES),300) $(BIN)/pytest -q -n auto --dist worksteal tests/differential $(ARGS)

sanitize: $(READY)
	PYTHON=$(BIN)/python .ci/gpu sanitize

test-changed: $(READY)
	$(BIN)/python -m tools.affected $(BASE) test

list-changed: $(READY)
	$(BIN)/python -m tools.affected $(BASE) list

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

bench-changed: $(READY)
	$(BIN)/python -m tools.affected $(BASE) bench

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt -e ".[diffusers]"
	touch $@
