"""A job that cannot run stops with an error that names the flag to change."""

import pytest

from tests.harness import datasets, long
from tests.harness.training import BF16, OFFLOAD, RESUMABLE, train, without

MTP_ALONE = {'pipeline_model_parallel_size': 2, 'mtp_num_layers': 1, 'pipeline_model_parallel_layout': 'Etttt|mL'}
PLAIN_OFFLOAD = {**BF16, **OFFLOAD, 'use_distributed_optimizer': False}


@pytest.mark.parametrize(
    'rows, changes, unpatched_error, patched_error',
    [
        (8, {'train_iters': None}, "'NoneType' and 'int'", 'Give --num_train_epochs or --train_iters'),
        (3, {'num_train_epochs': 1}, 'lr_decay_steps > 0', '3 rows, so --num_train_epochs 1 does not fill one step'),
        long(1, {}, 'ZeroDivisionError', '1 row, fewer than --micro_batch_size 2'),
        long(8, {'lr_warmup_iters': 5}, 'lr_warmup_steps <', '--lr_warmup_iters 5 must be below the 5 steps'),
        long(8, {'streaming': True, 'max_length': 4}, 'StopIteration', 'longer than --max_length 4'),
        long(8, MTP_ALONE, 'IndexError', 'a decoder layer in --pipeline_model_parallel_layout'),
        long(8, {**PLAIN_OFFLOAD, **RESUMABLE}, 'KeyError', 'does not work with --use_distributed_optimizer false'),
        long(8, PLAIN_OFFLOAD, 'KeyError', 'does not work with --use_distributed_optimizer false'),
        long(8, {'optimizer': 'sgd'}, 'Only Adam', 'Add --use_distributed_optimizer false'),
    ],
    ids=[
        'no-length',
        'no-step',
        'one-row',
        'warm-up',
        'empty-stream',
        'mtp-alone',
        'offload',
        'offload-unsaved',
        'sgd',
    ],
)
def test_the_cause_is_named(sft, tmp_path, rows, changes, unpatched_error, patched_error):
    flags = {**sft, **changes, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.chat_rows(rows))}
    ranks = flags.get('pipeline_model_parallel_size', 1)
    unpatched = train(flags, tmp_path / 'unpatched', ranks=ranks, env=without('job-checks'))
    assert unpatched_error in unpatched.job.errors[-1]
    assert patched_error in train(flags, tmp_path / 'patched', ranks=ranks).job.errors[-1]
