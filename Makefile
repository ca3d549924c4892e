PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
KIT ?= .venv-bundle
# gpu-check and bench use the bundle in .whl where there is no .venv, and otherwise the machine's own stack.
NODE_KIT := $(if $(wildcard $(INSTALLED)),,$(if $(wildcard .whl),$(KIT)/.installed))
NODE_PYTHON := $(if $(NODE_KIT),$(abspath $(KIT))/bin/python,$(or $(wildcard $(BIN)/python),$(PYTHON)))
QUICK := placement/test_patch_device_placement.py datasets/test_patch_dataset_once.py \
	attention/test_patch_flash_attn_single_load.py attention/test_patch_varlen_check.py
export PATH := $(BIN):$(PATH)

.PHONY: install fixtures demo demo-dpo test test-quick test-stacks test-variants test-slow-ranks test-py312 matrix soak bench bench-preflight compare-memory audio architectures test-preflight test-verify bench-data bench-supervision test-8-ranks test-16-ranks test-examples test-mindspeed test-install test-harm test-stalls test-slurm bench-checksums test-fuse lint docs gpu-bundle gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.py swift/swift_guard.pth $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements/dev.txt -e '.[vision]'
	$(MAKE) fixtures
	touch $@

fixtures:
	for release in $$(grep -v '^#' requirements/fixtures.txt); do \
		$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/fixtures/$$release $$release || exit; \
	done

demo: install
	$(BIN)/python -m scripts.demo sft

demo-dpo: install
	$(BIN)/python -m scripts.demo dpo

test: install
	$(BIN)/python -m pytest -n 2

# The three core fixes and the patch engine.
test-quick: install
	$(BIN)/python -m pytest -n 2 tests/patching/test_hooks.py tests/patching/test_declarations.py \
		$(addprefix tests/,$(QUICK))

# Older and newer releases, each in an environment of its own. STACKS names some of those in docs/stacks.md.
test-stacks: install
	$(BIN)/python -m scripts.stacks $(STACKS)

# The cases that `make test` samples: each loss type, resume, signal and broken kernel.
test-variants: install
	$(BIN)/python -m pytest -m long -n 2 tests/datasets/test_leader_faults.py --ignore tests/telemetry/test_patch_slow_ranks.py \
		$(addprefix tests/,attention checkpoints datasets placement releases speed supervision telemetry training contracts compatibility cli portable flags matrix/test_methods.py) \
		tests/supervision/test_open_files.py

# One at a time: each rank needs a core of its own.
test-slow-ranks: install
	$(BIN)/python -m pytest -m long tests/telemetry/test_patch_slow_ranks.py

test-py312:
	$(MAKE) test PYTHON=$(PYTHON312) VENV=.venv-py312

matrix: install
	$(BIN)/python -m pytest -m long -n 2 tests/matrix/test_matrix.py
	$(BIN)/python -m tests.matrix.table

# The full disk needs root.
soak: install
	$(BIN)/python -m pytest -m long -s tests/supervision/test_soak.py

# On a GPU if there is one.
bench: $(NODE_KIT)
	$(NODE_PYTHON) -u -m scripts.bench $(PARTS)

bench-preflight: install
	$(BIN)/python -m scripts.bench_preflight

compare-memory: audio
	$(BIN)/python -m scripts.compare_memory

test-preflight: install
	$(BIN)/python -m pytest -m long tests/preflight --ignore tests/preflight/test_verify.py

test-verify: install
	$(BIN)/python -m pytest -m 'long or not long' -n 2 tests/preflight/test_verify.py

# Qwen's Omni models cannot be opened without it, and `make test` has none.
audio: install
	$(BIN)/python -m pip install --quiet qwen-omni-utils soundfile

architectures: audio
	$(BIN)/python -m scripts.architectures

bench-data: install
	$(BIN)/python -m scripts.bench_data
	$(BIN)/python -m scripts.bench_reading

bench-supervision: install
	$(BIN)/python -m scripts.bench_supervision
	$(BIN)/python -m scripts.bench_store

bench-checksums: install
	$(BIN)/python -m scripts.bench_checksums

test-16-ranks: install
	$(BIN)/python -m pytest -m long -k 2_nodes_of_8_ranks

test-8-ranks: install
	$(BIN)/python -m pytest -m long tests/examples/test_reported_jobs.py -k 'not 2_nodes_of_8_ranks'

# Our examples on the real Transformer Engine or, with EXAMPLES, those of that checkout of ms-swift.
test-examples: $(if $(EXAMPLES),audio,install)
	EXAMPLES='$(EXAMPLES)' $(BIN)/python -m pytest -m long \
		$(if $(EXAMPLES),-n 2 tests/preflight/test_upstream_examples.py,tests/examples/test_on_real_te.py)

# MINDSPEED is a checkout of the branch for the installed megatron-core.
test-mindspeed: install
	MINDSPEED='$(MINDSPEED)' $(BIN)/python -m pytest -m long tests/examples/test_on_mindspeed.py

test-install: install
	$(BIN)/python -m pytest -m 'long or not long' -n 2 tests/install

test-harm: install
	$(BIN)/python -m pytest -m 'long or not long' -n 2 tests/harm

# PYTHONS lists the interpreters to try. The default is the environment's own.
test-stalls: install
	$(BIN)/python -m pytest -m long tests/supervision/test_stall_warnings.py

# Needs root and Slurm (Debian: slurmctld, slurmd and iproute2).
test-slurm: install
	$(BIN)/python -m pytest -m long tests/examples/test_on_slurm.py

# Needs root and libfuse (Debian: fuse3).
test-fuse: install
	$(BIN)/python -m pytest -m long tests/datasets/test_on_fuse.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m scripts.generate_docs
	$(BIN)/python -m scripts.record_tested

# Wheels for a GPU machine without a network. PYTHON must be of that machine's version. BUNDLE=small takes 40 MB.
gpu-bundle: install
	PYTHON='$(PYTHON)' bash scripts/gpu_bundle.sh pack $(BUNDLE)

$(KIT)/.installed: $(wildcard .whl/*.whl)
	PYTHON='$(PYTHON)' KIT='$(KIT)' bash scripts/gpu_bundle.sh install

gpu-check: $(NODE_KIT)
	$(NODE_PYTHON) -m pytest -m accelerator -v -rs $(PYTEST_FLAGS) tests/attention tests/speed tests/portable
