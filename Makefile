PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
export PATH := $(BIN):$(PATH)

.PHONY: install demo demo-dpo test lint docs gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.py swift/swift_guard.pth $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements/dev.txt -e '.[vision]'
	touch $@

demo: install
	$(BIN)/python scripts/demo.py sft

demo-dpo: install
	$(BIN)/python scripts/demo.py dpo

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/generate_docs.py

# Uses the machine's own stack when there is no .venv: a GPU node has the kernels that matter.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest -m accelerator -v -rs
