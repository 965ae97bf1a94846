PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench

demo: $(VENV)/.package
	$(BIN)/python -m examples.demo

test: $(VENV)/.tools
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not alone"
	$(BIN)/python -m pytest -q -m alone tests/runner

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml cachetune.runtime.dispatch._dispatch
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks

# A CUDA build of torch brings the Triton that it was built for. A CPU build brings none.
$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 'numpy<2.4'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) triton==3.6.0
	touch $@

$(VENV)/.package: $(VENV)/.base pyproject.toml setup.py $(wildcard cachetune/runtime/dispatch/*.[ch])
	$(PIP) --editable .
	touch $@

# The two kernel libraries come without their dependencies, which would replace torch.
$(VENV)/.tools: $(VENV)/.package requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps fla-core==0.6.2 liger-kernel==0.8.7
	touch $@
