PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run test lint bench census

run: .venv/ready
	$(BIN)/ropewalk check $(MODEL)

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python -m bench $(SECTIONS)

census: .venv/ready
	$(BIN)/python -m tests.families.census

# Without a GPU, install the release that the CPU figures were measured on.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	touch $@
