PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
NODE_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
PREVIOUS := $(VENV)-previous
QUICK := device/test_device_placement.py data/test_dataset_once.py attention/test_flash_attn_single_load.py \
	attention/test_varlen_check.py
export PATH := $(BIN):$(PATH)

.PHONY: install demo demo-dpo test test-quick test-previous test-variants test-slow-ranks test-py312 matrix soak bench bench-preflight compare-memory audio architectures test-preflight test-verify bench-data bench-supervision test-8-ranks test-16-ranks test-examples test-mindspeed test-install test-harm test-stalls test-slurm bench-checksums test-fuse lint docs gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.py swift/swift_guard.pth $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements/dev.txt -e '.[vision]'
	for release in $$(grep -v '^#' requirements/fixtures.txt); do \
		$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/fixtures/$$release $$release || exit; \
	done
	touch $@

demo: install
	$(BIN)/python scripts/demo.py sft

demo-dpo: install
	$(BIN)/python scripts/demo.py dpo

test: install
	$(BIN)/python -m pytest -n 2

# The three core fixes and the patch engine.
test-quick: install
	$(BIN)/python -m pytest -n 2 tests/patching/test_hooks.py tests/patching/test_declarations.py \
		$(addprefix tests/regression/,$(QUICK))

# A thin environment over the usual one, with that release and the transformers that it asks for.
test-previous: install
	$(BIN)/python -m venv --without-pip $(PREVIOUS)
	echo $(abspath $(VENV))/lib/python*/site-packages > $$(echo $(PREVIOUS)/lib/python*/site-packages)/usual.pth
	ln -sfn $(abspath $(VENV))/fixtures $(PREVIOUS)/fixtures
	$(PREVIOUS)/bin/python -m pip install --quiet ms-swift==4.5.3 -e .
	PATH=$(abspath $(PREVIOUS))/bin:$$PATH $(PREVIOUS)/bin/python -m pytest -n 2 tests/regression

# The cases that `make test` samples: each loss type, resume, signal and broken kernel.
test-variants: install
	$(BIN)/python -m pytest -m long -n 2 tests/data/test_leader_faults.py --ignore tests/regression/pace/test_slow_ranks.py \
		$(addprefix tests/,regression checkpoint contracts compatibility cli portable flags matrix/test_methods.py)

# One at a time: each rank needs a core of its own.
test-slow-ranks: install
	$(BIN)/python -m pytest -m long tests/regression/pace/test_slow_ranks.py

test-py312:
	$(MAKE) test PYTHON=$(PYTHON312) VENV=.venv-py312

matrix: install
	$(BIN)/python -m pytest -m long -n 2 tests/matrix/test_matrix.py
	$(BIN)/python -m tests.matrix.table

# The full disk needs root.
soak: install
	$(BIN)/python -m pytest -m long -s tests/supervise/test_soak.py

# On a GPU if there is one, and then with the machine's own stack if there is no .venv.
bench:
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
	$(BIN)/python -m pytest -m long tests/supervise/test_stall_warnings.py

# Needs root and Slurm (Debian: slurmctld, slurmd and iproute2).
test-slurm: install
	$(BIN)/python -m pytest -m long tests/examples/test_on_slurm.py

# Needs root and libfuse (Debian: fuse3).
test-fuse: install
	$(BIN)/python -m pytest -m long tests/data/test_on_fuse.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/generate_docs.py
	$(BIN)/python -m scripts.record_tested --fresh
	PYTHONPATH='$(VENV)/fixtures/ms-swift==4.5.3' $(BIN)/python -m scripts.record_tested

# Uses the machine's own stack when there is no .venv: a GPU node has the kernels that matter.
gpu-check:
	$(NODE_PYTHON) -m pytest -m accelerator -v -rs $(PYTEST_FLAGS) tests/attention tests/loss tests/portable
