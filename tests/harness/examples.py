"""The jobs in examples/, as flags for `train`."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import ROOT
from tests.harness.training import FP32, OFFLINE, train

LAYOUT = (
    'tensor_model_parallel_size',
    'pipeline_model_parallel_size',
    'expert_model_parallel_size',
    'sequence_parallel',
    'decoder_first_pipeline_num_layers',
)
# With these flags, layouts are expected to differ: each rank routes and drops its own tokens, and draws its own rows.
BY_LAYOUT = ('moe_aux_loss_coeff', 'moe_expert_capacity_factor', 'group_by_length')
COMPARABLE = {
    **FP32,
    **dict.fromkeys(BY_LAYOUT),
    'cross_entropy_loss_fusion': False,
    'dataset_shuffle': False,
    'train_dataloader_shuffle': False,
    'adam_eps': 1e-3,
    'lr': 3e-3,
    'lr_warmup_fraction': None,
}
_SMALL = {**OFFLINE, 'logging_steps': 1, 'add_version': False, 'dataloader_num_workers': 0, 'dataset_num_proc': 1}


def flags_of(script, model, dataset):
    """Return the flags that the script passes to `megatron`, with a tiny model and no worker processes."""
    with tempfile.TemporaryDirectory() as folder:
        echo = Path(folder, 'megatron')
        echo.write_text('#!/bin/sh\nshift\nprintf "%s\\n" "$@"\n')
        echo.chmod(0o700)
        env = {'PATH': f'{folder}:{os.environ["PATH"]}', 'MODEL': str(model['model']), 'DATASET': str(dataset)}
        words = subprocess.check_output(['bash', ROOT / 'examples' / script], env=env, text=True).splitlines()
    script_flags = {name.removeprefix('--'): value for name, value in zip(words[::2], words[1::2], strict=True)}
    return {**script_flags, **model, **_SMALL}


def assert_equals_one_rank(run, flags, folder, **changes):
    """Assert that the run has the losses and gradient norms of the same job on one rank.

    That rank runs on the portable kernels, which tests/matrix compares with transformers.
    """
    one_rank = train({**flags, **dict.fromkeys(LAYOUT), **changes}, folder)
    assert len(one_rank.losses) > 1
    for name in ('loss', 'grad_norm'):
        assert run.metric(name) == pytest.approx(one_rank.metric(name), rel=1e-4)
