# Every target sets up what it needs; python3 (3.11 or later) and make are enough.
# For another Python or JAX: make test VENV=.venv-old PYTHON=python3.11 JAX='jax==0.10.2'
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin

.PHONY: test lint pytest demo bench setup clean

test: lint pytest

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: setup
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8

demo: setup
	$(BIN)/python examples/demo.py

bench: setup
	$(BIN)/python benchmarks/full_size.py
	$(BIN)/python benchmarks/speed.py compare
	$(BIN)/python benchmarks/dry_runs.py

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' '$(JAX)'
	touch $@

clean:
	rm -rf .venv .venv-* build dist
