# Each target sets up what it needs in .venv.
PYTHON := python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
PYTEST_FLAGS := --numprocesses auto --maxprocesses 8
# What `pip install torch` brings, with its own Triton.
CURRENT_TORCH := torch==2.14.*

.PHONY: demo test test-current-torch test-newest-triton test-installs sanitize lint

demo: $(VENV)/.extra-cli
	$(BIN)/python -m convolt bench --quick

# The tests run in one process a core, so threads within each would only compete.
test test-current-torch test-newest-triton: export OMP_NUM_THREADS := 1

test: $(VENV)/.extra-test $(VENV)/.triton
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# Both compile every kernel, and interpret a sample. The first also samples what rests on torch.
test-current-torch: $(VENV)/.extra-test
	test -d $(VENV)/current || $(PIP) install --quiet --no-compile --target $(VENV)/current '$(CURRENT_TORCH)'
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/$(VENV)/current $(BIN)/python -m pytest \
		$(PYTEST_FLAGS) @tests/other-tritons.txt @tests/other-torches.txt

test-newest-triton: $(VENV)/.extra-test
	$(PIP) install --quiet --no-deps --no-compile --upgrade --target $(VENV)/newest triton
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/$(VENV)/newest $(BIN)/python -m pytest \
		$(PYTEST_FLAGS) @tests/other-tritons.txt

test-installs:
	sh tests/installs.sh $(PYTHON)

# Needs a GPU and CUDA's compute-sanitizer.
sanitize: $(VENV)/.extra-test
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
