VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
READY := $(VENV)/.imr_fast-installed
NATIVE := $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.*)

.PHONY: setup demo test lint docs benchmark gpu-check

setup: $(READY)

$(READY): pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python -m imr_fast.train --preset demo $(ARGS)
	$(BIN)/python -m imr_fast.evaluate dt-maze-small --data ood-mazes:9 --limit 20 --depth 5000

test: $(READY)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/cuda/*.h tests/cuda/*.cpp tests/cuda/*.cu
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

# Writes the pages that come from the code and the results, and builds the site in build/site.
docs: $(READY)
	$(BIN)/python -m tools.reference
	$(BIN)/python -m benchmarks.tables
	$(BIN)/mkdocs build

benchmark: $(READY)
	$(BIN)/python -m pytest benchmarks $(ARGS)

# With the PYTHON at hand and no network: CONTRIBUTING.md lists what it needs.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)
