# Each target sets up what it needs in $(VENV), except test-gpu, which uses the Python at hand.
PYTHON ?= python3
VENV ?= .venv
PACKAGE ?= --editable .
WORKERS ?= auto
GPU_WORKERS ?= 12
# The versions to install: a file in locks/. The newest JAX needs Python 3.12.
LOCK ?= $(shell $(PYTHON) -c "import sys; print('oldest' if sys.version_info < (3, 12) else 'newest')")

BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint locks/$(LOCK).txt

.PHONY: demo test lint test-exhaustive test-gpu bench bench-model bench-h100 notebooks locks
.PHONY: train generate quantize test-sweeps test-peers test-h100 gpu-library gpu-tests gpu-bench
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/demo.py $(if $(CHECKPOINT),"$(CHECKPOINT)")

train: $(VENV)/.group-notebooks $(VENV)/.package
	@$(BIN)/python examples/train_lm.py $(ARGS)

generate: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/generate.py $(ARGS)

quantize: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/quantize_model.py $(ARGS)

test: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup $(ARGS)

test-sweeps: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m sweep $(ARGS)

test-peers: $(VENV)/.group-peers $(VENV)/.group-vllm $(VENV)/.package
	$(BIN)/pytest -q -W ignore tests/peers $(ARGS)

lint: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*/*.h csrc/*/*.cc csrc/*/*.cu tests/backends/native/*

test-exhaustive: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/pytest -q -m exhaustive $(ARGS)

bench: $(VENV)/.group-bench $(VENV)/.package
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-model: $(VENV)/.group-bench $(VENV)/.package
	$(BIN)/python benchmarks/language_model.py

# JAX's CUDA plugin lags the newest JAX, so these two have an environment of their own.
CUDA_LOCK = $(if $(filter oldest,$(LOCK)),oldest,cuda)
H100_TESTS := h100 or b200 or gpu_values
WITH_PLUGIN = $(MAKE) VENV=$(VENV)-cuda LOCK=$(CUDA_LOCK)

test-h100:
	$(WITH_PLUGIN) $(VENV)-cuda/.group-h100 test \
		ARGS="--require h100 -m 'not exhaustive' -k '$(H100_TESTS)' $(ARGS)"

bench-h100:
	$(WITH_PLUGIN) $(VENV)-cuda/.group-sass bench ARGS="--only autocast optimizer"
	$(VENV)-cuda/bin/python benchmarks/sass.py

notebooks: $(VENV)/.group-notebooks $(VENV)/.package
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# Needs JAX for CUDA, nvcc, scikit-build-core, pytest, chex, Hypothesis and Optax; and no network.
# Compiling dominates, so several processes share the GPU. No failure stops the steps after it.
GPU_TESTS := tests/test_tree.py \
	$(addprefix tests/,cast jaxprs scaled layouts diagnostics matmul training interp passes) \
	$(patsubst %,tests/backends/test_%.py,pairs lowering native libraries neighbours)
test-gpu:
	$(PYTHON) -c "import jax; jax.devices('cuda')"
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --force-reinstall .
	$(MAKE) --keep-going -j1 gpu-library gpu-tests gpu-bench

gpu-library:
	$(PYTHON) -m pytest -q --require gpu --require native tests/backends/test_native.py -k cuda_call

gpu-tests:
	seq 0 $$(($(GPU_WORKERS) - 1)) | XLA_PYTHON_CLIENT_PREALLOCATE=false xargs -P 0 -I{} sh -c \
		"$(PYTHON) -m pytest -q -m 'not exhaustive' --require gpu --shard {}/$(GPU_WORKERS) \
		$(GPU_TESTS) || exit 1"

gpu-bench:
	$(PYTHON) benchmarks/run.py --write

# Needs uv. Each lock is the newest set of packages that works with the JAX that it names.
lock = echo jax==$(3) jaxlib==$(3) $(if $(4),jax-cuda13-plugin==$(3)) | xargs -n1 | \
	uv pip compile --quiet --universal --upgrade --no-annotate --python-version $(2) \
	--custom-compile-command "make locks" --constraint - --group test --group tools $(4) \
	--output-file locks/$(1).txt pyproject.toml
locks:
	$(call lock,oldest,3.11,0.10.2,--group sass)
	$(call lock,middle,3.12,0.11.2,--group sass)
	$(call lock,cuda,3.12,0.12.1,--group sass)
	$(call lock,newest,3.12,0.12.2)

$(VENV)/.pip: pyproject.toml locks/$(LOCK).txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip
	@touch $@

$(VENV)/.package: $(VENV)/.pip CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)
	@echo "Installing jaxcast in $(VENV). Compiling its kernels takes a minute or two."
	$(INSTALL) --build-constraint locks/oldest.txt $(PACKAGE)
	@touch $@

$(VENV)/.group-vllm: $(VENV)/.pip
	$(INSTALL) --no-deps --group vllm
	@touch $@

$(VENV)/.group-%: $(VENV)/.pip
	$(INSTALL) --group $*
	@touch $@
