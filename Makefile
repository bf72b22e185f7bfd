PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: mxnet demo test test-all lint

demo: $(VENV)/.installed
	$(BIN)/closecall demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: $(VENV)/.installed
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# MXNet 1.9.1 needs a NumPy that is too old for the rest, and that NumPy needs Python 3.11.
mxnet: .venv-mxnet/.installed

.venv-mxnet/.installed:
	$(PYTHON) -m venv .venv-mxnet
	.venv-mxnet/bin/pip install --quiet mxnet==1.9.1 numpy==1.23.5
	touch $@
