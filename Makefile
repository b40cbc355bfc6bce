# Each target sets up what it needs in .venv.
PYTHON := python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
PYTEST_FLAGS := --numprocesses auto --maxprocesses 8

.PHONY: demo test test-newest-triton test-installs sanitize lint

demo: $(VENV)/.extra-cli
	$(BIN)/python -m convolt bench --quick

test: $(VENV)/.extra-test $(VENV)/.triton
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# Compiles and interprets a sample of each kind of kernel, to show early what an upgrade breaks.
test-newest-triton: $(VENV)/.extra-test
	$(PIP) install --quiet --no-deps --no-compile --upgrade --target $(VENV)/newest triton
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/$(VENV)/newest $(BIN)/python -m pytest \
		$(PYTEST_FLAGS) @tests/newest-triton.txt

test-installs:
	sh tests/installs.sh $(PYTHON)

# Needs a GPU and CUDA's compute-sanitizer. Each tensor gets an allocation of its own, and the
# kernels of torch (with C++ names) and cuDNN run unwatched.
sanitize: $(VENV)/.extra-test
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --padding 256 \
		--report-api-errors no --kernel-name-exclude kns=_Z --kernel-name-exclude kns=cudnn \
		$(BIN)/python tests/sanitize.py

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

# If $(PYTHON) has a torch that drives a GPU, .venv borrows its packages, read-only: that build
# suits the driver, and saves gigabytes of downloads. Otherwise it gets the pinned versions.
$(VENV)/pins.txt: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("convolt needs Python 3.11 or newer: pass PYTHON=python3.11 to make" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv --without-pip $(VENV)
	@if $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then \
		echo "Using the GPU build of torch that $(PYTHON) has"; \
		$(PYTHON) -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
			> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"; \
		: > $@; \
	else \
		grep -v '^triton' constraints.txt > $@; \
	fi

$(VENV)/.extra-%: pyproject.toml $(VENV)/pins.txt
	$(PIP) --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(PIP) install --quiet 'setuptools>=77'
	$(PIP) install --no-build-isolation --constraint $(VENV)/pins.txt --editable '.[$*]'
	touch $@

# Without a GPU the tests interpret the kernels, and torch's CPU builds come without Triton.
$(VENV)/.triton: $(VENV)/.extra-test
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) install --constraint constraints.txt triton
	touch $@
