PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: bench test test-all test-3.14 test-arm lint gpu-check

bench: $(VENV)/.product
	$(BIN)/python -m stridewise bench

# A worker for each core. Each takes a stretch of neighbouring tests, which share their kernels.
PYTEST := $(BIN)/python -m pytest -q -rfEs --numprocesses=auto --maxprocesses=8 --dist=worksteal

test: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.test
	$(PYTEST)

# What depends on the interpreter: its bytecode, its frames and its counts of references.
test-3.14:
	tools/on_python_3.14.sh -m pytest -q -rfE tests/capture --ignore=tests/capture/algebra \
		tests/eager/test_ownership.py tests/eager/autograd/test_engine_resources.py \
		tests/codegen/test_launch.py

test-arm: $(VENV)/.product
	PYTHON=$(BIN)/python tools/on_aarch64.sh -m pytest -q -rfE \
		tests/platforms/test_anywhere.py tests/platforms/test_processor_check.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, so that it works on a machine without a network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
