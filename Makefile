# Each target sets up what it needs in $(VENV), except those for a GPU, which use the Python at hand.
PYTHON ?= python3
VENV ?= .venv
PACKAGE ?= --editable .
WORKERS ?= auto
# The versions to install: a file in locks/. All but the oldest need Python 3.12.
LOCK ?= $(shell $(PYTHON) -c "import sys; print('oldest' if sys.version_info < (3, 12) else 'newest')")

BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip
INSTALL = $(PIP) install --quiet --no-compile --constraint locks/$(LOCK).txt

.PHONY: demo test lint test-exhaustive test-gpu bench bench-model bench-h100 notebooks locks
.PHONY: train generate quantize test-sweeps test-versions test-peers test-h100 test-arm rehearse-gpu
.PHONY: gpu-casts gpu-bandwidth gpu-products gpu-passes gpu-scaled gpu-rest bench-llama-cpp
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/demo.py $(if $(CHECKPOINT),"$(CHECKPOINT)")

train: $(VENV)/.group-notebooks $(VENV)/.package
	@$(BIN)/python examples/train_lm.py $(ARGS)

generate: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/generate.py $(ARGS)

quantize: $(VENV)/.group-demo $(VENV)/.package
	@$(BIN)/python examples/quantize_model.py $(ARGS)

# Each worker takes a run of neighbouring tests, which share compiled programs.
test: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

test-sweeps: $(VENV)/.group-test $(VENV)/.package
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m sweep $(ARGS)

LOCKS ?= oldest middle cuda newest
test-versions: $(addprefix test-on-,$(LOCKS))

# The tests and the sweeps, in an environment of one lock. The newest JAX has no CUDA plugin.
test-on-%:
	$(MAKE) VENV=$(VENV)-$* LOCK=$* $(if $(filter-out newest,$*),$(VENV)-$*/.group-h100) test \
		ARGS="--dist loadgroup -m 'not exhaustive' $(ARGS)"

test-peers: $(VENV)/.group-peers $(VENV)/.group-vllm $(VENV)/.package
	$(BIN)/pytest -q -W ignore tests/peers $(ARGS)

# Needs CMake, qemu-user and a cross-compiler. The kernels run as CMake builds them, then sanitized.
ARM_COMPILER ?= aarch64-linux-gnu-g++
ARM_FOLDER := $(abspath $(VENV))/arm
ARM_TESTS = ARM_CXX=$(ARM_COMPILER) $(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m "" $(ARGS) \
	tests/backends/test_simulated_*.py

test-arm: $(VENV)/.group-test $(VENV)/.package
	cmake -S . -B $(ARM_FOLDER) -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=$(ARM_COMPILER) -DCMAKE_BUILD_TYPE=Release -DJAXCAST_CUDA=OFF \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python
	cmake --build $(ARM_FOLDER)
	ARM_BUILD=$(ARM_FOLDER) $(ARM_TESTS) tests/backends/test_arm.py
	$(ARM_TESTS)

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

# Builds llama.cpp for this processor, which takes about 15 minutes the first time.
$(VENV)/.group-llama-cpp: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
$(VENV)/.group-llama-cpp: export PIP_NO_BINARY = llama-cpp-python
bench-llama-cpp: $(VENV)/.package $(VENV)/.group-llama-cpp
	$(BIN)/python benchmarks/beside_llama_cpp.py

# JAX's CUDA plugin lags the newest JAX, so these two have an environment of their own.
CUDA_LOCK = $(if $(filter oldest,$(LOCK)),oldest,cuda)
CUDA_VENV = $(VENV)-$(CUDA_LOCK)

test-h100:
	$(MAKE) test-on-$(CUDA_LOCK) ARGS="--require h100 -k cuda_plugin $(ARGS)"

bench-h100:
	$(MAKE) VENV=$(CUDA_VENV) LOCK=$(CUDA_LOCK) $(CUDA_VENV)/.group-sass bench \
		ARGS="--only autocast optimizer"
	$(CUDA_VENV)/bin/python benchmarks/sass.py

notebooks: $(VENV)/.group-notebooks $(VENV)/.package
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute --inplace notebooks/*.ipynb

# The steps on a GPU, the most telling first. They need no network: see docs/backends.md.
PLATFORM ?= cuda
GPU_WORKERS ?= 12
SAMPLE ?= 1
GPU_BUILD ?= build/gpu
CUDA_AND_CPU := cuda,cpu
ON_DEVICE = PYTHONPATH="$(CURDIR):$(abspath $(GPU_BUILD))" \
	XLA_PYTHON_CLIENT_PREALLOCATE=false \
	JAX_PLATFORMS=$(patsubst cuda,$(CUDA_AND_CPU),$(PLATFORM))
DEVICE_TESTS = $(ON_DEVICE) PYTHON="$(PYTHON)" .ci/shards $(GPU_WORKERS) $(SAMPLE) \
	--device=$(PLATFORM) --require=native $(ARGS)
CASTS := $(patsubst %,tests/backends/test_%.py,pairs native libraries)
PRODUCTS := tests/matmul
PASSES := tests/interp tests/passes
SCALED := tests/scaled tests/training
# These are about the CPU, or compare printed digits with its own.
NOT_ON_A_GPU := tests/examples tests/selfcheck tests/test_docs.py tests/backends/test_export.py

# No failure stops the steps after it.
test-gpu: $(GPU_BUILD)/.installed
	$(MAKE) --keep-going -j1 gpu-casts gpu-bandwidth gpu-products gpu-passes gpu-scaled gpu-rest

rehearse-gpu: SAMPLE = 50
rehearse-gpu: $(VENV)/.group-test $(VENV)/.group-tools
	$(MAKE) test-gpu PYTHON=$(BIN)/python PLATFORM=cpu GPU_WORKERS=2 SAMPLE=$(SAMPLE) \
		GPU_BUILD=$(VENV)/rehearsal

gpu-casts: $(GPU_BUILD)/.installed
	$(DEVICE_TESTS) $(CASTS)

gpu-bandwidth: $(GPU_BUILD)/.installed
	$(ON_DEVICE) timeout 420 $(PYTHON) benchmarks/run.py --only bandwidth --write

gpu-products: $(GPU_BUILD)/.installed
	$(DEVICE_TESTS) $(PRODUCTS)

gpu-passes: $(GPU_BUILD)/.installed
	$(DEVICE_TESTS) $(PASSES)

gpu-scaled: $(GPU_BUILD)/.installed
	$(DEVICE_TESTS) $(SCALED)

gpu-rest: $(GPU_BUILD)/.installed
	$(DEVICE_TESTS) tests $(addprefix --ignore=,$(CASTS) $(PRODUCTS) $(PASSES) $(SCALED) $(NOT_ON_A_GPU))

$(GPU_BUILD)/.installed: CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)
	$(ON_DEVICE) $(PYTHON) -c "import jax; print(jax.devices('$(PLATFORM)'))"
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
		--target $(GPU_BUILD) .
	@touch $@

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
