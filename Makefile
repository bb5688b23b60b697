# Each target installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo bytecode test test-thorough test-peers test-all test-seeds stress lint docs bench bench-models bench-torch bench-checker

demo: $(VENV)/has-package
	$(BIN)/placeops demo

test: bytecode $(VENV)/has-test $(VENV)/has-nvrtc
	$(PYTEST) -m "not (thorough or peers or slow or seeds)" $(ARGS)

test-thorough: bytecode $(VENV)/has-test $(VENV)/has-nvrtc
	$(PYTEST) -m "thorough and not (peers or slow or seeds)" $(ARGS)

test-all: bytecode $(VENV)/has-test $(VENV)/has-nvrtc $(VENV)/has-peers $(VENV)/has-exports
	$(PYTEST) -m "not seeds" $(ARGS)

test-peers: bytecode $(VENV)/has-test $(VENV)/has-peers
	$(PYTEST) -m "peers and not (slow or seeds)" $(addprefix --require ,torch paddle onnx onnxruntime jax triton) $(ARGS)

test-seeds: $(VENV)/has-test
	$(PYTEST) -m seeds $(ARGS)

stress: $(VENV)/has-test
	$(BIN)/python -m tests.stress $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/has-test
	$(BIN)/python -m docs.generate

bench: bytecode $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-models: bytecode $(VENV)/has-bench
	$(BIN)/python -m benchmarks.models $(ARGS)

bench-torch: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.torch_models $(ARGS)

bench-checker: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.checker $(ARGS)

# Tests start many processes, which would each compile the source if Python may not cache it.
bytecode: $(VENV)/has-package
	$(BIN)/python -m compileall -q placeops registry opdefs kernels

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-test: $(VENV)/has-package
	$(INSTALL) --editable ".[test,opencl,dask]"
	touch $@

$(addprefix $(VENV)/has-,lint nvrtc peers exports bench): $(VENV)/has-%: $(VENV)/has-package
	$(INSTALL) --group $*
	touch $@
