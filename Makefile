# TORCH picks a build of torch, as in: make test TORCH=torch==2.13.0. By default pip picks the one for this machine.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
NULL_GPU := .venv-cuda/bin/python -m tests.null_gpu

.PHONY: install demo test test-slow test-cuda test-exports lint docs bench gpu

install: .venv/installed

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/autotune run --model demo --out runs/demo

# The tests that depend on the clock run one at a time.
test: .venv/installed
	$(BIN)/pytest -m 'alone and not slow'
	$(BIN)/pytest -m 'not alone and not slow' -n 2 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow -n 2 --dist worksteal

# torch's CUDA build, on a stub of the driver. It needs g++, and no GPU. See docs/gpu.md.
# Under pytest's capture of logs, torch.compile would write out all of its traces.
test-cuda: .venv-cuda/installed
	$(NULL_GPU) -m pytest tests/cuda -p no:logging -n 2 --dist worksteal

# The exports, in the real Megatron-LM, Megatron Bridge and torchtitan.
test-exports: .venv/installed build/targets/installed
	$(BIN)/pytest tests/export_targets.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python -m tests.reference_page

bench: .venv/installed .venv-cuda/installed
	DS_BUILD_OPS=0 $(BIN)/pip install -e '.[bench]'
	missed=0; for name in speed recipes documents cards planning replay fine_tune post_training every_model cuda.one_card \
	  tuner.search tuner.tuning tuner.cluster cost.prediction cost.scale cost.kernels cost.steps pipelines \
	  faults.long_run faults.goodput faults.copies faults.uneven faults.many_workers; do \
	  $(BIN)/python -m benchmarks.$$name || missed=1; \
	done; \
	for name in cuda.host cuda.full_size cuda.small_cards; do $(NULL_GPU) -m benchmarks.$$name || missed=1; done; exit $$missed

# All that a GPU can check. It runs on the machine's own torch and transformers, and needs no network once wheels/ is
# there. PARTS picks some parts, and REHEARSE=1 uses CPU ranks. See docs/gpu.md.
OUT ?= runs/gpu
gpu: | wheels
	rm -rf build/gpu
	$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --target build/gpu wheels/*.whl
	PYTHONPATH='$(CURDIR):$(CURDIR)/build/gpu' \
	  $(PYTHON) -m benchmarks.gpu --out '$(OUT)' $(if $(REHEARSE),--rehearse) $(PARTS)

# What a GPU image lacks, for its Python and its processor. To gather them again, remove the folder.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
DOWNLOAD = $(PYTHON) -m pip download -q -d build/wheels --only-binary=:all: --python-version $(GPU_PYTHON) \
  --platform manylinux_2_28_$(GPU_ARCH) --platform manylinux2014_$(GPU_ARCH)
wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip wheel -q --no-deps -w build/wheels .
	$(DOWNLOAD) alembic pydantic sqlalchemy
	$(DOWNLOAD) --no-deps accelerate bitsandbytes bottle colorlog narwhals optuna optuna-dashboard peft plotly
	$(DOWNLOAD) --no-deps datasets dill multiprocess trl xxhash
	mv build/wheels wheels

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install -e '.[dev]'
	touch $@

# flash-linear-attention gets a folder of its own, since transformers would use it in every test.
.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -e '.[null-gpu]'
	.venv-cuda/bin/pip install --upgrade --no-deps --target .venv-cuda/fla flash-linear-attention fla-core einops
	touch $@

# Megatron needs a newer Python than we do.
build/targets/installed: tests/export_targets.txt
	rm -rf build/targets
	micromamba create -q -y -p '$(CURDIR)/build/targets' -c conda-forge python=3.13 pip pytorch-cpu=2.14.1
	build/targets/bin/pip install -q --no-compile --no-deps -r $<
	touch $@
