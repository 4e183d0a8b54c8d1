PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
CONSTRAINTS ?= --constraint constraints.txt
BIN := $(VENV)/bin
# glibc then reuses freed tensors' memory, where it would fault in new pages at every step.
PYTEST := MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all test-latest lint constraints benchmark-gpu

demo: $(VENV)/installed
	$(BIN)/nnunet-mlm demo --out demo

test: $(VENV)/installed
	$(PYTEST) -m 'not slow'

test-all: $(VENV)/installed
	$(PYTEST)

# Tests the newest versions that pyproject.toml allows, in a new environment.
test-latest:
	rm -rf .venv-latest
	$(MAKE) VENV=.venv-latest CONSTRAINTS= lint test

# Pins the versions that `make test-latest` passed with. torch selects its own CUDA packages.
constraints: test-latest
	.venv-latest/bin/pip freeze --exclude-editable | grep -Ev '^(nvidia-|cuda-|triton=)' > constraints.txt

# Everything that needs a GPU. It resumes. DATA is described in docs/benchmarks.md.
benchmark-gpu: $(VENV)/installed
	$(PYTEST) -k 'cuda or gpu'
	$(BIN)/python -m benchmarks.full_size $(DATA)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/pyvenv.cfg:
	@command -v $(PYTHON) > /dev/null || { echo "$(PYTHON) is not on PATH. Install it, or run make PYTHON=/path/to/python."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt $(wildcard trainers/*.*) .python-version
	@test "$$($(BIN)/python -V)" = "$$($(PYTHON) -V)" || { echo "$(VENV) was not made by $(PYTHON). Delete it."; exit 1; }
	$(BIN)/pip install --quiet --prefer-binary $(CONSTRAINTS) --editable '.[dev]'
	touch $@
