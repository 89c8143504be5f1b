PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BENCHMARKS ?= first_call partitions specialists untuned large calls files around_a_fit tools held_out growth memory regression composition clustering clustering_quality inference analysis scale
BIN := $(VENV)/bin

# BACKEND=cuda runs the tests or the benchmarks on a GPU.
ifdef BACKEND
export JAX_PLATFORMS := $(BACKEND),cpu
endif

.PHONY: demo test test-umap lint docs benchmark gpu notebooks

demo: $(VENV)/.installed
	$(BIN)/scorequant-jax demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# umap-learn needs an older NumPy than the other tests use, so it has an environment of its own.
test-umap:
	$(PYTHON) -m venv $(VENV)/umap
	$(VENV)/umap/bin/python -m pip install --quiet --editable ".[umap]" hypothesis pytest
	$(VENV)/umap/bin/python -c "import umap"
	$(VENV)/umap/bin/pytest -q tests/selection/test_search.py -k umap

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build

benchmark: $(VENV)/.installed-benchmark
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; done

# The solvers' tests and the comparison with other libraries, on one NVIDIA GPU.
gpu: export JAX_PLATFORMS := cuda,cpu
gpu: $(VENV)/.installed-dev $(VENV)/.installed-gpu
	$(BIN)/pytest -q -n auto tests/kernels/test_accelerator.py tests/tasks/test_fit_quantizer.py -k "not lowering"
	$(BIN)/python benchmarks/gpu.py

notebooks: $(VENV)/.installed-notebooks
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
