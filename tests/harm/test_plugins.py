"""A job with a plugin gives the result of unpatched ms-swift, with the default settings and with each speed option."""

import json
from pathlib import Path

import pytest

from tests.harness import datasets
from tests.harness.training import BALANCED, FAST, LEAN, PRECOMPUTED, train, without

PLUGINS = Path(__file__).with_name('plugins')
OPTIONS = {'default': {}, 'balance': BALANCED, 'lean-head': LEAN, 'precompute': PRECOMPUTED, 'fast': FAST}
RECOMPUTED = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
CALLBACK = {'callbacks': 'mine'}
PADDED = {'padding_free': False}
# Plugin -> its job, its flags, and the option that it once differed under. `make test` runs that one, if it is named.
JOBS = {
    'changes_save_steps': ('sft', {**CALLBACK, 'save_strategy': 'epoch'}, None),
    'collates_in_a_callback': ('sft', {**CALLBACK, **PADDED}, None),
    'own_merge': ('sft', {'tuner_type': 'lora', 'lora_dropout': 0, 'merge_lora': True}, None),
    'own_train_step': ('sft', {'global_batch_size': 16, 'micro_batch_size': 1}, 'balance'),
    'late_loss': ('dpo', {**CALLBACK, 'lr': 1e-2}, 'precompute'),
    'own_prepare_batch': ('sft', PADDED, None),
    'ramps_the_batch': ('sft', CALLBACK, None),
    'scales_in_a_hook': ('sft', {**CALLBACK, 'global_batch_size': 8}, None),
    'weights_in_the_collator': ('sft', {'global_batch_size': 8}, None),
    'saves_its_batches': ('sft', {}, None),
    'steers_the_sampler': ('sft', {}, 'default'),
    'wraps_iterators': ('sft', {'global_batch_size': 12, 'micro_batch_size': 3, 'lr': 1e-2}, None),
    'derived_metric': ('dpo', {}, None),
    'dpo_forward_metric': ('dpo', {}, 'default'),
    'dpo_own_forward': ('dpo', {'lr': 1e-2}, None),
    'early_stop_exit': ('sft', CALLBACK, 'default'),
    'forward_reads_mask': ('sft', PADDED, 'default'),
    'log_on_one_rank': ('dpo', CALLBACK, 'default'),
    'logits_hook': ('sft', CALLBACK, 'lean-head'),
    'numeric_logs': ('sft', CALLBACK, 'default'),
    'own_forward_loss': ('sft', PADDED, None),
    'own_val_loader': ('sft', {}, 'default'),
    'positional': ('sft', {}, 'default'),
    'scalar_metric': ('sft', {}, None),
    'second_val': ('sft', CALLBACK, None),
    'slow_reads': ('sft', {**CALLBACK, 'save_steps': 1, 'save_total_limit': 2, 'val_dataset': None}, None),
}
CASES = [
    pytest.param(plugin, option, marks=[] if option == quick else [pytest.mark.long])
    for plugin, (_, _, quick) in JOBS.items()
    for option in OPTIONS
]
VARY_BETWEEN_RUNS = ('elapsed_time', 'remaining_time', 'memory(GiB)', 'train_speed(s/it)')


def outcome(flags, folder, env):
    """Return the logged rows and the checkpoints that are left."""
    job = train(flags, folder, ranks=2, env=env, timeout=90).job
    assert all(
        code == 0 or 'SystemExit: 0' in (error or '') for code, error in zip(job.exit_codes, job.errors, strict=True)
    ), job.errors
    assert 'REFERENCE MODEL LOOKS WRONG' not in job.output
    rows = [json.loads(line) for line in (folder / 'logging.jsonl').read_text().splitlines()]
    logged = [row for row in rows if 'iteration' in row]
    return logged, sorted(path.name for path in folder.glob('checkpoint-*'))


@pytest.mark.parametrize('plugin, option', CASES)
def test_the_result_is_that_of_unpatched_ms_swift(request, tmp_path, plugin, option):
    job, changes, _ = JOBS[plugin]
    # Full global batches, which unpatched ms-swift evaluates correctly too. With a batch of 12 they are not full.
    validation = datasets.write_jsonl(tmp_path / 'validation.jsonl', datasets.preference_rows(16))
    flags = {**request.getfixturevalue(job), 'train_iters': 3, 'val_dataset': validation, **changes}
    flags['external_plugins'] = PLUGINS / f'{plugin}.py'
    if option == 'fast':  # so that there are activations to keep
        flags.update(RECOMPUTED)

    expected_rows, expected_checkpoints = outcome(flags, tmp_path / 'unpatched', without('all'))
    rows, checkpoints = outcome(flags, tmp_path / 'patched', OPTIONS[option])
    assert checkpoints == expected_checkpoints
    assert len(rows) == len(expected_rows) > 0
    for row, expected in zip(rows, expected_rows, strict=True):
        numbers = {name: value for name, value in expected.items() if name not in (*VARY_BETWEEN_RUNS, 'iteration')}
        assert {name: row.get(name) for name in numbers} == pytest.approx(numbers, rel=1e-4, abs=1e-4)
