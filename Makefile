PYTHON ?= python3
# A requirement to install before the rest, to choose a build of torch: make test TORCH=torch==2.13.0
TORCH ?=
BIN := .venv/bin

.PHONY: train study test test-slow lint gpu-check

train: .venv/.installed
	$(BIN)/python scripts/train.py $(ARGS)

study: .venv/.installed
	$(BIN)/python scripts/study.py $(or $(ARGS),study=quick)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# TEXT is Tiny Shakespeare, for nanoGPT's recipe.
gpu-check: .venv/.installed-dev
	$(BIN)/python scripts/gpu_check.py $(or $(TEXT),../shared/data/tinyshakespeare.txt) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/python -m pip install $(TORCH))
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
