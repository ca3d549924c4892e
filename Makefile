# `make help` lists the targets. It prints the text after ## on each target's line.
#
# The version of Python decides the version of megatron-core: 0.16 on Python 3.10 and 3.11, and 0.19 on Python 3.12.
# To test on Python 3.12, give it an environment of its own. The same two variables work for the other test targets:
#
#     make test PYTHON=python3.12 VENV=.venv-py312

PYTHON ?= python3
VENV ?= .venv
METHOD ?= sft

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest
export PATH := $(BIN):$(PATH)

# `bench` and `gpu-check` also run on a GPU machine without a network, so they do not depend on `install`.
# They use the first of these that exists: $(VENV), the wheels that `gpu-bundle` put in .whl, and $(PYTHON) itself.
BUNDLE_VENV ?= .venv-bundle
ifneq ($(wildcard $(INSTALLED)),)
NODE_PYTHON := $(BIN)/python
else ifneq ($(wildcard .whl),)
NODE_PYTHON := $(abspath $(BUNDLE_VENV))/bin/python
NODE_INSTALLED := $(BUNDLE_VENV)/.installed
else
NODE_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
endif

QUICK_TESTS := \
	tests/patching/test_hooks.py \
	tests/patching/test_declarations.py \
	tests/placement/test_patch_device_placement.py \
	tests/datasets/test_patch_dataset_once.py \
	tests/attention/test_patch_flash_attn_single_load.py \
	tests/attention/test_patch_varlen_check.py

# pytest gets only the files that use the marker, because other files import packages that the bundle lacks.
GPU_TESTS = $(sort $(shell grep -rl --include='test_*.py' 'mark\.accelerator' tests))

.DEFAULT_GOAL := help
.PHONY: help install demo test test-quick test-long test-stacks lint docs bench gpu-bundle gpu-check

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

# ms-swift cannot open Qwen's Omni models without the audio packages. `make test` runs without them.
# These need them: some long tests, scripts.architectures and scripts.compare_memory.
install: $(INSTALLED) ## Create .venv with swift-guard and the test tools. AUDIO=1 adds what Qwen's Omni models need.
ifneq ($(AUDIO)$(EXAMPLES),)
	$(BIN)/python -m pip install --quiet qwen-omni-utils soundfile
endif

$(INSTALLED): setup.py swift/swift_guard.pth $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements/dev.txt -e '.[vision]'
	$(BIN)/python -m scripts.install_fixtures
	touch $@

demo: install ## Fine-tune a small model on two CPU ranks. METHOD=dpo trains with DPO.
	$(BIN)/python -m scripts.demo $(METHOD)

test: install ## Run every test that is not marked long. No GPU is needed.
	$(PYTEST) -n 2

test-quick: install ## Test only the three core fixes and the patch engine.
	$(PYTEST) -n 2 $(QUICK_TESTS)

# Examples:
#     make test-long TESTS=tests/checkpoints
#     make test-long TESTS='tests/examples -k 2_nodes'
#     make test-long TESTS=tests/examples/test_on_mindspeed.py MINDSPEED=path/to/MindSpeed
#     make test-long TESTS=tests/preflight/test_upstream_examples.py EXAMPLES=path/to/ms-swift
#
# A test that needs root, Slurm, FUSE or a checkout skips itself, and the summary says how to enable it.
# The first pass runs two tests at a time. The second pass runs those that tests/conftest.py marks `alone`, one by one.
# pytest exits with 5 if it selects no test. That is an error only if it happens in both passes.
test-long: install ## Run the tests marked long, which take hours. TESTS=... takes paths and any other pytest arguments.
	$(PYTEST) -m long -rfEs -n 2 $(TESTS) --alone=exclude; first=$$?; \
	$(PYTEST) -m long -rfEs $(TESTS) -n 0 --alone=only; second=$$?; \
	case $$first,$$second in \
		0,0 | 0,5 | 5,0) ;; \
		5,5) echo 'TESTS selects no test that is marked long.' >&2; exit 1 ;; \
		*) echo "pytest exited with $$first in the first pass and $$second in the second pass." >&2; exit 1 ;; \
	esac

test-stacks: install ## Test older and newer releases of ms-swift, each in its own environment. STACKS=... names some.
	$(BIN)/python -m scripts.stacks $(STACKS)

lint: install ## Check the style, the types and the direction of imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install ## Regenerate the reference pages, and the record of the upstream code that the patches use.
	$(BIN)/python -m scripts.generate_docs
	$(BIN)/python -m scripts.record_tested

bench: $(NODE_INSTALLED) ## Run benchmarks, on a GPU if there is one. PARTS=... names some. PARTS=--help lists them.
	$(NODE_PYTHON) -u -m scripts.bench $(PARTS)

# PYTHON must have the same version as the GPU machine's Python. BUNDLE=small makes a bundle of 40 MB.
gpu-bundle: install ## Collect wheels in .whl, for running gpu-check and bench on a machine without a network.
	PYTHON='$(PYTHON)' bash scripts/gpu_bundle.sh pack $(BUNDLE)

$(BUNDLE_VENV)/.installed: $(wildcard .whl/*.whl)
	PYTHON='$(PYTHON)' BUNDLE_VENV='$(BUNDLE_VENV)' bash scripts/gpu_bundle.sh install

gpu-check: $(NODE_INSTALLED) ## Run the tests that need a CUDA GPU. PYTEST_FLAGS=... adds pytest arguments.
	$(NODE_PYTHON) -m pytest -m accelerator -v -rs $(PYTEST_FLAGS) $(GPU_TESTS)
