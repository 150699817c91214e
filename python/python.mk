# The Python package's targets. They run it from the checkout, on the library that `make` built.

NUMPY_VENV ?= $(TOOLS)/numpy
TORCH_VENV ?= $(TOOLS)/torch
TORCH_ENV := torch-env

FROM_CHECKOUT = PYTHONPATH=$(CURDIR)/python CUSTOM_SDPA_LIBRARY=$(abspath $(LIBRARY))
TORCH_PYTHON = $(FROM_CHECKOUT) $(TORCH_VENV)/bin/python
BINDING := python/custom_sdpa/_native.abi3.so
# Without its features the binding holds no kernel, so it is quick to build and serves any library.
BINDING_FLAGS := --release --locked --target-dir target/python --package custom-sdpa-python
BINDING_CARGO := PYO3_BUILD_EXTENSION_MODULE=1 PYO3_NO_PYTHON=1 $(CARGO)

.PHONY: python-binding short-cut numpy-env torch-env test-python test-torch test-wheel
.PHONY: sweep-transformers bench-python lint-python compare

python-binding: ## Compile the Python package's binding, for use from the checkout
	$(BINDING_CARGO) build $(BINDING_FLAGS)
	@cmp -s target/python/release/lib_native.so $(BINDING) || install target/python/release/lib_native.so $(BINDING)
short-cut: python-binding

numpy-env:
	@scripts/pip-install $(NUMPY_VENV) numpy ml_dtypes pytest

# Whatever runs in this environment imports the package.
torch-env: python-binding
	@scripts/pip-install $(TORCH_VENV) executorch==1.6.0 torch 'transformers>=5.27,<6' \
	  onnx onnxruntime matplotlib ml_dtypes pytest expecttest mypy==2.5.0

test-python: library python-binding numpy-env ## The Python package on NumPy arrays
	$(FROM_CHECKOUT) $(NUMPY_VENV)/bin/python -m pytest -q python/tests/with_numpy

test-torch: library torch-env ## The Python package with PyTorch and transformers
	@scripts/require python-headers
	$(TORCH_PYTHON) -m pytest -q python/tests/with_torch

sweep-transformers: library torch-env ## Every text model of transformers, tiny, against eager; or those in MODELS
	$(TORCH_PYTHON) python/tests/model_sweep.py $(MODELS)

test-wheel: numpy-env ## pip install into an empty environment, and use it outside the checkout
	$(NUMPY_VENV)/bin/python -m pytest -q python/tests/installed

lint-python: torch-env tidy/benches/compare/ceilings.c ## mypy, and the linters of the compiled parts
	$(CARGO) fmt --check --package custom-sdpa-python
	$(BINDING_CARGO) clippy $(BINDING_FLAGS) -- -D warnings
	$(TORCH_VENV)/bin/python -m mypy

bench-python: library torch-env ## Time a call's host side and whole models, beside PyTorch; options in ARGS
	$(TORCH_PYTHON) python/benchmark.py $(ARGS)

COMPARE ?=
compare: library torch-env ## Time us beside the peers; options in COMPARE="--suite cache ..."
	LLAMA_BIN=$(LLAMA_BIN) $(TORCH_PYTHON) -m benches.compare --out build/compare $(COMPARE)
