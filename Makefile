# Each target sets up what it needs in $(VENV), except test-gpu, which uses the Python at hand.
PYTHON ?= python3
VENV ?= .venv
PACKAGE ?= --editable .
WORKERS ?= auto
GPU_WORKERS ?= 12

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: demo test lint test-exhaustive test-gpu bench bench-h100 notebooks
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.group-demo
	@$(BIN)/python examples/demo.py $(if $(CHECKPOINT),"$(CHECKPOINT)")

test: $(VENV)/.group-test
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup $(ARGS)

lint: $(VENV)/.group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-exhaustive: $(VENV)/.group-test
	$(BIN)/pytest -q -m exhaustive $(ARGS)

bench: $(VENV)/.group-bench
	$(BIN)/python benchmarks/run.py --write

bench-h100: $(VENV)/.group-h100
	$(BIN)/python benchmarks/h100.py

notebooks: $(VENV)/.group-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# Needs JAX for CUDA, nvcc, scikit-build-core, pytest, chex, Hypothesis and Optax; and no network.
# Compiling dominates, so several processes share the GPU.
GPU_TESTS := $(patsubst %,tests/test_%.py,pairs cases api transforms random lowering native \
	round_to blocks tree stats raise)
test-gpu:
	$(PYTHON) -c "import jax; jax.devices('cuda')"
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --force-reinstall .
	seq 0 $$(($(GPU_WORKERS) - 1)) | XLA_PYTHON_CLIENT_PREALLOCATE=false xargs -P 0 -I{} \
		$(PYTHON) -m pytest -q --require gpu --require native --shard {}/$(GPU_WORKERS) $(GPU_TESTS)
	$(PYTHON) benchmarks/run.py --write

$(VENV)/.package: pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	@echo "Installing jaxcast in $(VENV). Compiling its kernels takes a minute or two."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) $(PACKAGE)
	@touch $@

$(VENV)/.group-%: $(VENV)/.package
	$(INSTALL) --group $*
	@touch $@
