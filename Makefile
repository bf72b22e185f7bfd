PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
# A package index to take torch from, such as that of its CPU builds.
TORCH_INDEX ?=
BIN := $(VENV)/bin
LLAMA := $(abspath $(VENV))/llama-cpp
# A few tests take minutes. With worksteal, the other worker takes over what waits behind them.
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo scenarios mxnet runtimes test test-slow test-all test-oldest lint

demo: $(VENV)/.installed
	$(BIN)/closecall demo

# Where MXNet cannot be installed, only the one question that needs it goes unanswered.
scenarios: $(VENV)/.installed
	-@$(MAKE) --silent mxnet
	$(BIN)/python examples/scenarios.py --device $(DEVICE)

test: $(VENV)/.installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed
	$(PYTEST) -m slow --durations 15

test-all: $(VENV)/.installed
	$(PYTEST)

# The oldest PyTorch that closecall supports.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet torch==2.8.0 expecttest hypothesis pytest --editable .
	.venv-oldest/bin/pytest -q -m "not slow" tests/core tests/shadow tests/test_cases.py
	.venv-oldest/bin/pytest -q tests/distributed/test_strategies.py -k "not fsdp and not other_verbs"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
ifneq ($(TORCH_INDEX),)
	$(BIN)/pip install --quiet --constraint constraints.txt --index-url $(TORCH_INDEX) --no-deps torch
endif
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# llama.cpp, OpenVINO and ExecuTorch, which only slow tests use. Without --no-deps, these would bring
# OpenVINO's telemetry and ExecuTorch's tools for other platforms.
runtimes: $(VENV)/.runtimes

$(VENV)/.runtimes: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt diskcache pandas ruamel.yaml tabulate
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps executorch openvino
# Compiling llama.cpp takes ten minutes, so conda-forge's build is used where it can be had.
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix "$(LLAMA)" --channel conda-forge \
		llama-cpp-python=0.3.16 'llama.cpp=*=cpu*' python=3.11
	ln -sfn "$(LLAMA)/lib" "$(LLAMA)/lib/python3.11/site-packages/llama_cpp/lib"
	ln -sfn "$(LLAMA)/lib/python3.11/site-packages/llama_cpp" \
		"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/llama_cpp"
else
	$(BIN)/pip install --quiet --constraint constraints.txt llama-cpp-python
endif
	$(BIN)/python -c "import llama_cpp"
	touch $@

# MXNet 1.9.1 needs a NumPy that is too old for the rest, and that NumPy needs Python 3.11.
mxnet: .venv-mxnet/.installed

.venv-mxnet/.installed:
	$(PYTHON) -m venv .venv-mxnet
	.venv-mxnet/bin/pip install --quiet mxnet==1.9.1 numpy==1.23.5
	touch $@
