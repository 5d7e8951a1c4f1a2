# TORCH picks a build of torch, as in: make test TORCH=torch==2.13.0. By default pip picks the one for this machine.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test test-slow lint bench gpu

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/autotune run --model demo --out runs/demo

# The tests that depend on the clock run one at a time.
test: .venv/installed
	$(BIN)/pytest -m 'alone and not slow'
	$(BIN)/pytest -m 'not alone and not slow' -n 2 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	DS_BUILD_OPS=0 $(BIN)/pip install -e '.[bench]'
	missed=0; for name in speed prediction one_card search parity long_run goodput cluster pages scale; do \
	  $(BIN)/python -m benchmarks.$$name || missed=1; \
	done; exit $$missed

# All that a GPU can check: the tests over NCCL, then the benchmarks.
gpu: .venv/installed
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.one_card
	$(BIN)/python -m benchmarks.search demo

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install -e '.[dev]'
	touch $@
