PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: run test oldest lint bench census

run: .venv/hf
	$(BIN)/ropewalk check $(MODEL)

test: .venv/ready
	$(PYTEST)

# The model tests again, on the oldest transformers that pyproject.toml admits.
oldest: .venv/ready
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --target .venv/oldest transformers==5.27.0
	PYTHONPATH=.venv/oldest $(PYTEST) tests/hf -k 'not compile and not test_check'

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python -m bench $(SECTIONS)

census: .venv/ready
	$(BIN)/python -m tests.families.census

# Without a GPU, install the release that the CPU figures were measured on, where it exists.
.venv/hf: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "transformers needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/pip install --quiet 'torch==2.13.0; python_version < "3.15"'
	$(BIN)/pip install --quiet --editable '.[hf]'
	touch $@

.venv/ready: .venv/hf
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
