# Each target sets up what it needs in .venv, given only Python and pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The install compiles nothing, so without bytecode every process would parse JAX afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint installs results benchmarks notebooks weights

run: $(VENV)/.base
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

PYTHONS ?= python3.11 python3.12 python3.13
installs:
	tests/installs.sh $(PYTHONS)

results: $(VENV)/.dev
	$(BIN)/avu results $(ARGS)

benchmarks: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Renews the outputs that the notebooks show.
notebooks: $(VENV)/.dev
	$(BIN)/python -m jupyter execute --inplace notebooks/*.ipynb

# Retrains the shipped weights from their presets, and calibrates their estimates.
weights: $(VENV)/.dev
	set -e; for model in logistic softmax poisson linear; do \
	  preset=$$(echo $$model | sed s/logistic/long/); \
	  $(BIN)/python train.py experiment=$$preset run_dir=outputs/shipped/$$model-cubic; \
	  $(BIN)/python train.py experiment=gaussian model=$$model run_dir=outputs/shipped/$$model-gaussian; \
	  for rung in cubic gaussian; do \
	    cp outputs/shipped/$$model-$$rung/weights.npz avu/shipped/$$model-$$rung.npz; \
	  done; \
	done
	$(BIN)/python train.py experiment=exact_draws run_dir=outputs/shipped/logistic-draws
	cp outputs/shipped/logistic-draws/weights.npz avu/shipped/logistic-draws.npz
	$(BIN)/python -m benchmarks.calibrate

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.base
