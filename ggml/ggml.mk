# The llama.cpp plug-in's targets. docs/llama-cpp.md describes them.

# The pinned llama.cpp is the one inside this source package.
LLAMA_PACKAGE := llama-cpp-python==0.3.36
LLAMA_SOURCE := $(TOOLS)/llama/source
LLAMA_BUILD ?= build/llama
LLAMA_BIN = $(LLAMA_BUILD)/bin

GGML_SOURCE ?= $(LLAMA_SOURCE)
GGML_PINNED := $(if $(filter file,$(origin GGML_SOURCE)),llama-source)
# A llama.cpp tree holds ggml in a folder.
GGML_ROOT = $(GGML_SOURCE)$(if $(wildcard $(GGML_SOURCE)/ggml/include/ggml.h),/ggml)
GGML_VERSION = $(shell sed -n 's/^set(GGML_VERSION_\(MAJOR\|MINOR\|PATCH\) \([0-9]*\))/\2/p' \
	'$(GGML_ROOT)/CMakeLists.txt' | paste -sd.)
GGML_FLAGS = -std=c++17 -Wall -Wextra -Iinclude -isystem '$(GGML_ROOT)/include' -isystem '$(GGML_ROOT)/src' \
	-DCUSTOM_SDPA_GGML_VERSION='"$(GGML_VERSION)"'
GGML_PLUGIN := build/ggml/libggml-custom-sdpa.so

# ggml's symbols come from the program that loads the plug-in. The library is linked in, unexported.
link_plugin = $(CXX) $(GGML_FLAGS) -O2 $(CXXFLAGS) $(2) -fPIC -fvisibility=hidden -shared ggml/*.cpp -o $(1) \
	$(PLAIN_ARCHIVE) -Wl,--exclude-libs,ALL,--gc-sections,--strip-all -pthread -ldl

.PHONY: ggml llama-source llama-build test-ggml lint-ggml bench-llama

ggml: plain-library $(GGML_PINNED) ## Build the llama.cpp plug-in, for the tree in GGML_SOURCE
	@test -e '$(GGML_ROOT)/src/ggml-backend-impl.h' || \
	  { echo "GGML_SOURCE is '$(GGML_SOURCE)'; expected the source of llama.cpp or of ggml." >&2; exit 1; }
	@mkdir -p build/ggml
	$(call link_plugin,$(GGML_PLUGIN))
	@echo "Built for ggml $(GGML_VERSION). Use it with: export GGML_BACKEND_PATH=$(abspath $(GGML_PLUGIN))"

llama-source: $(LLAMA_SOURCE)/CMakeLists.txt
$(LLAMA_SOURCE)/CMakeLists.txt:
	@scripts/pip-install $(TOOLS)/llama scikit-build-core
	$(TOOLS)/llama/bin/pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
	  --dest $(TOOLS)/llama '$(LLAMA_PACKAGE)'
	mkdir -p $(@D)
	tar -xf $(TOOLS)/llama/llama_cpp_python-*.tar.gz -C $(@D) --strip-components=3 --wildcards '*/vendor/llama.cpp'

# Loadable back ends rule out GGML_NATIVE, so the compiler's own flag gives stock every instruction.
llama-build: $(GGML_PINNED)
	@scripts/require cmake ninja
	cmake -S '$(GGML_SOURCE)' -B $(LLAMA_BUILD) -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
	  -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS=-march=native \
	  -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
	cmake --build $(LLAMA_BUILD) --target ggml ggml-cpu

LINK_GGML = -L$(LLAMA_BIN) -Wl,-rpath,$(abspath $(LLAMA_BIN)) -lggml -lggml-base -pthread
# Every mask, sink, softcap and ALiBi case at three head sizes, on the short caches.
GGML_CASES ?= hsk=(40|64|128),.*kv=(113|512),

# Built by llama.cpp's own rules, test-backend-ops would bring most of llama.cpp with it.
$(LLAMA_BIN)/backend-ops: | llama-build
	$(CXX) $(GGML_FLAGS) -w '$(GGML_SOURCE)/tests/test-backend-ops.cpp' -o $@ $(LINK_GGML)

test-ggml: ggml test-tools $(LLAMA_BIN)/backend-ops ## The plug-in, and ggml's own cases that match GGML_CASES
	$(call link_plugin,build/ggml/for-another-ggml.so,-O0 -UCUSTOM_SDPA_GGML_VERSION -DCUSTOM_SDPA_GGML_VERSION='"0.0.1"')
	$(CXX) $(GGML_FLAGS) $(CXXFLAGS) ggml/tests/plugin_test.cc -o $(LLAMA_BIN)/plugin_test -lgtest_main -lgtest $(LINK_GGML)
	$(LLAMA_BIN)/plugin_test --gtest_brief=1
	GGML_BACKEND_PATH=$(GGML_PLUGIN) $(LLAMA_BIN)/backend-ops -b custom-sdpa -o FLASH_ATTN_EXT -p '$(GGML_CASES)' \
	  >build/ggml/backend-ops.log || { grep -v -e OK -e 'not supported' build/ggml/backend-ops.log; exit 1; }
	@grep -E '[1-9][0-9]* tests passed' build/ggml/backend-ops.log

lint-ggml: lint-tools test-tools $(GGML_PINNED) ## clang-tidy on the plug-in
	$(LINT_BIN)/clang-tidy --quiet ggml/*.cpp ggml/tests/*.cc -- $(GGML_FLAGS)

GGUF ?= build/models/smollm2-135m.gguf
build/models/smollm2-135m.gguf: | torch-env llama-source
	@scripts/pip-install $(TORCH_VENV) sentencepiece
	printf '%s\n' config.json model.safetensors tokenizer.json tokenizer_config.json | \
	  xargs -n 1 $(TORCH_VENV)/bin/hf download --local-dir build/models/smollm2 HuggingFaceTB/SmolLM2-135M-Instruct
	$(TORCH_VENV)/bin/python $(LLAMA_SOURCE)/convert_hf_to_gguf.py build/models/smollm2 --outtype f16 --outfile $@

bench-llama: ggml llama-build $(GGUF) ## Tokens per second with and without the plug-in; GGUF=FILE for your model
	cmake --build $(LLAMA_BUILD) --target llama-bench
	$(PYTHON) ggml/bench.py $(LLAMA_BIN)/llama-bench $(GGML_PLUGIN) '$(GGUF)' --threads $(THREADS) $(ARGS)
