# The Python package's targets. They run it from the checkout, on the library that `make` built.

NUMPY_VENV ?= $(TOOLS)/numpy
TORCH_VENV ?= $(TOOLS)/torch
TORCH_ENV := torch-env

FROM_CHECKOUT = PYTHONPATH=$(CURDIR)/python CUSTOM_SDPA_LIBRARY=$(abspath $(LIBRARY))
TORCH_PYTHON = $(FROM_CHECKOUT) $(TORCH_VENV)/bin/python
SHORT_CUT := python/custom_sdpa/_plain.abi3.so
PYTHON_HEADERS = -isystem $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

$(SHORT_CUT): python/custom_sdpa/_plain.c include/custom_sdpa.h
	@scripts/require python-headers
	$(CC) $(C_COMMON) $(PYTHON_HEADERS) -O2 -shared -fPIC $< -o $@
tidy/python/custom_sdpa/_plain.c: private C_COMMON += $(PYTHON_HEADERS)
tidy/python/custom_sdpa/_plain.c: $(SHORT_CUT)

.PHONY: short-cut numpy-env torch-env test-python test-torch test-wheel lint-python compare

short-cut: $(SHORT_CUT) ## Compile the Python package's short cut, for use from the checkout

numpy-env:
	@scripts/pip-install $(NUMPY_VENV) numpy ml_dtypes pytest

torch-env:
	@scripts/pip-install $(TORCH_VENV) executorch==1.6.0 torch 'transformers>=5.27,<6' \
	  onnx onnxruntime matplotlib ml_dtypes pytest mypy==2.5.0

test-python: library short-cut numpy-env ## The Python package on NumPy arrays
	$(FROM_CHECKOUT) $(NUMPY_VENV)/bin/python -m pytest -q python/tests/with_numpy

test-torch: library short-cut torch-env ## The Python package with PyTorch and transformers
	$(TORCH_PYTHON) -m pytest -q python/tests/with_torch

test-wheel: numpy-env ## pip install into an empty environment, and use it outside the checkout
	$(NUMPY_VENV)/bin/python -m pytest -q python/tests/installed

lint-python: torch-env tidy/benches/compare/ceilings.c tidy/python/custom_sdpa/_plain.c ## mypy, and clang-tidy
	$(TORCH_VENV)/bin/python -m mypy

COMPARE ?=
compare: library short-cut torch-env ## Time us beside the peers; options in COMPARE="--suite cache ..."
	$(TORCH_PYTHON) -m benches.compare --out build/compare $(COMPARE)
