# The C++ tests and the benchmark. They see the library through include/ alone.

OBJECTS := build/objects
LIBRARY_DIR ?= $(CURDIR)/$(dir $(LIBRARY))
PLAIN_DIR ?= $(CURDIR)/$(dir $(PLAIN_LIBRARY))
C_COMMON := -Iinclude -D_GNU_SOURCE -Wall -Wextra
CXX_COMMON := -std=c++17 -Iinclude -Icpp-tests -Wall -Wextra -Wno-dangling-else
LINK = $(CXX) $(LDFLAGS) -o $@ $(filter %.o,$^) -pthread -ldl
link_library = -L$(1) -Wl,-rpath,$(1) -lcustom_sdpa

objects_in = $(patsubst %.cc,$(OBJECTS)/%.o,$(wildcard cpp-tests/$(1)/*.cc))
SUPPORT := $(call objects_in,support)
BENCH := $(call objects_in,bench)
TESTS := $(call objects_in,tests)
GUEST := $(call objects_in,guest)

.PHONY: bench-tools test-tools
bench-tools:
	@scripts/require benchmark json cli11
test-tools:
	@scripts/require gtest dlpack

# The reference and the tensors do the heavy work. The rest is quicker to compile than to optimise.
OPTIMISE := -O0
$(SUPPORT): OPTIMISE := -O2
$(OBJECTS)/cpp-tests/support/reference.o: OPTIMISE := -O3
$(BENCH): | bench-tools
$(addprefix $(OBJECTS)/cpp-tests/bench/,gradients.o inputs.o session.o): OPTIMISE := -O1

$(OBJECTS)/%.o: %.cc
	@mkdir -p $(@D)
	@echo "Compiling $<"
	@$(CXX) $(PRECOMPILED) $(CXX_COMMON) $(OPTIMISE) $(CXXFLAGS) -MMD -MP -c $< -o $@

# GCC finds the precompiled header beside the place where it looks for the header itself.
FIXTURE_PCH := $(OBJECTS)/precompiled/tests/fixture.h.gch
$(TESTS) $(GUEST): $(FIXTURE_PCH)
$(TESTS) $(GUEST): private PRECOMPILED := -I$(OBJECTS)/precompiled
$(FIXTURE_PCH): cpp-tests/tests/fixture.h | test-tools
	@mkdir -p $(@D)
	@$(CXX) $(CXX_COMMON) $(OPTIMISE) $(CXXFLAGS) -w -MMD -MP -x c++-header $< -o $@

-include $(shell find $(OBJECTS) -name '*.d' 2>/dev/null)

# The benchmark carries its table of cases, so that it runs from any folder.
$(OBJECTS)/cases.cc: benches/cases.json
	@mkdir -p $(@D)
	@{ printf 'namespace sdpa_test { const char* CasesJson() { return R"json('; cat $<; echo ')json"; } }'; } >$@
$(OBJECTS)/cases.o: $(OBJECTS)/cases.cc
	@$(CXX) $(CXX_COMMON) $(CXXFLAGS) -c $< -o $@

# The support objects come first, so that the linker keeps their optimised copies of templates.
build/sdpa_bench: $(SUPPORT) $(BENCH) $(OBJECTS)/cases.o | library
	$(LINK) -lbenchmark $(call link_library,$(LIBRARY_DIR))

build/sdpa_tests: $(SUPPORT) $(TESTS) $(OBJECTS)/cpp-tests/fuzz/descriptors.o \
		| library build/sdpa_bench build/libfaulty.so
	$(LINK) -lgtest_main -lgtest $(call link_library,$(LIBRARY_DIR))

build/libfaulty.so: cpp-tests/tests/faulty_library.c include/custom_sdpa.h
	@mkdir -p $(@D)
	$(CC) $(C_COMMON) -shared -fPIC $< -o $@ -ldl

# OpenBLAS has threads and allocations of its own, so these tests take the library without it.
build/sdpa_guest_tests: $(SUPPORT) $(GUEST) $(filter-out %_test.o,$(TESTS)) | plain-library
	$(LINK) -lgtest_main -lgtest $(call link_library,$(PLAIN_DIR))

build/paged_decode: examples/cpp/paged_decode.cc $(wildcard include/*) | library
	@mkdir -p $(@D)
	$(CXX) $(CXX_COMMON) -O1 -fno-exceptions $(CXXFLAGS) $< -o $@ $(call link_library,$(LIBRARY_DIR))

.PHONY: test-cpp test-guest test-abi test-examples test-memory test-install lint-cpp fuzz
test-cpp: build/sdpa_tests ## Validate the kernels through the C ABI, on the GPU too if there is one
	build/sdpa_tests --gtest_brief=1

test-guest: build/sdpa_guest_tests ## Test threads, forks, unloading and failed allocations
	build/sdpa_guest_tests --gtest_brief=1

test-abi: library ## Hold the ABI against its record; UPDATE=1 records an addition
	cpp-tests/abi/check.sh $(LIBRARY_DIR)

test-examples: build/paged_decode ## Run the C++ example, and the manual's C and C++ snippets
	build/paged_decode
	scripts/run-snippets $(LIBRARY_DIR) README.md docs/*.md

test-memory: build/sdpa_tests ## Run a test of each kernel, and the refusals, under valgrind
	@scripts/require valgrind
	valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite \
	  --errors-for-leak-kinds=definite --fair-sched=yes build/sdpa_tests --gtest_brief=1 \
	  --gtest_filter='*Smoke*:*Refusals*:Wrapper*:Dlpack*-*/cuda'

test-install: library plain-library ## Install in each way, and use the result outside the checkout
	@scripts/require cmake pkg-config
	cpp-tests/install/check.sh

FUZZ_SECONDS ?= 600
fuzz: bench-tools ## Fuzz the validation and the safetensors reader, for FUZZ_SECONDS each
	@scripts/require libfuzzer
	cpp-tests/fuzz/run.sh descriptors $(FUZZ_SECONDS)
	cpp-tests/fuzz/run.sh safetensors $(FUZZ_SECONDS)

lint-cpp: $(patsubst %,tidy/%,$(wildcard cpp-tests/*/*.cc cpp-tests/*/*.c examples/cpp/*.cc))
tidy/%: lint-tools bench-tools test-tools
	@$(LINT_BIN)/clang-tidy --quiet $* -- $(if $(filter %.c,$*),$(C_COMMON),$(CXX_COMMON))
