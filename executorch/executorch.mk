# The ExecuTorch adapter's targets. They use the environment that python/python.mk makes.

# A shell expression, since that environment may not be there yet when this file is read.
EXECUTORCH_DIR = $$(echo $(abspath $(TORCH_VENV))/lib/python3*/site-packages/executorch)
EXECUTORCH_BUILD := build/executorch
EXECUTORCH_RUNNER := $(EXECUTORCH_BUILD)/runner

MODELS_DIR ?= build/models
THREADS ?= 2
GENERATE = $(TORCH_PYTHON) examples/executorch/generate.py --models-dir $(MODELS_DIR) \
	--threads $(THREADS) --prompt-file LICENSE-APACHE

.PHONY: executorch-runner test-executorch lint-executorch
.PHONY: bench-executorch bench-executorch-ops bench-executorch-models

executorch-runner: library torch-env ## Build the C++ ExecuTorch runner, in build/executorch
	@scripts/require cmake ninja
	cmake -S examples/executorch -B $(EXECUTORCH_BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_PREFIX_PATH=$(EXECUTORCH_DIR) -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_CXX_FLAGS='-Wall -Wextra -Werror' -DBUILT_LIBRARY=$(abspath $(LIBRARY)) \
	  -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/executorch/tests/built_library.cmake
	cmake --build $(EXECUTORCH_BUILD)

test-executorch: executorch-runner ## The adapter on the ExecuTorch runtime
	CUSTOM_SDPA_EXECUTORCH_RUNNER=$(abspath $(EXECUTORCH_RUNNER)) XDG_CACHE_HOME=$(abspath build/cache) \
	  $(TORCH_PYTHON) -m pytest -q executorch/tests

# CMake's unity source includes every file of the adapter but python.cpp.
ADAPTER_UNITY = $(EXECUTORCH_BUILD)/*/CMakeFiles/custom_sdpa_executorch.dir/Unity/*.cxx

lint-executorch: lint-tools executorch-runner ## clang-tidy on the adapter and the runner
	printf '%s\n' $(ADAPTER_UNITY) executorch/adapter/python.cpp examples/executorch/*.cpp | \
	  xargs -P 2 -n 1 $(LINT_BIN)/clang-tidy --quiet --checks=-bugprone-suspicious-include \
	    -p $(EXECUTORCH_BUILD)

bench-executorch-ops: library torch-env ## Time the quantised op and a mask, beside stock
	$(TORCH_PYTHON) executorch/bench_ops.py --threads $(THREADS)

bench-executorch-models: library torch-env ## Time replace_attention on whole models, and KvSession
	$(TORCH_PYTHON) executorch/bench_models.py --threads $(THREADS) --models-dir $(MODELS_DIR)
	$(TORCH_PYTHON) executorch/bench_sessions.py --threads $(THREADS)

bench-executorch: bench-executorch-ops ## bench-executorch-ops, and SmolLM2 beside stock; it is exported once
	$(GENERATE) --variant f32 --context 2000 --rounds 3
	$(GENERATE) --variant f32 --context 128 --rounds 5
	$(GENERATE) --variant 8da4w --context 2000 --rounds 3
	$(GENERATE) --variant 8da4w --context 128 --rounds 5
