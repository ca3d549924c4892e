"""With SWIFT_GUARD_MERGE=last-and-best, only the last and the best checkpoint have a merged copy."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from swift_guard.checkpoints import merged_copies, space
from swift_guard.common import merging
from swift_guard.run import completion
from swift_guard.telemetry.reporting import summary
from tests.checkpoints.test_patch_best_checkpoint import hccl_has_no_float64
from tests.harness import faults, long
from tests.harness.checking import report
from tests.harness.mounts import mount_privately, needs_mounts
from tests.harness.ranks import run_ranks
from tests.harness.training import BF16, RESUMABLE, as_unpatched, train, without

ON = {'SWIFT_GUARD_MERGE': 'last-and-best'}
AUTO = {'SWIFT_GUARD_RESUME': 'auto'}
NO_EFFECT = 'SWIFT_GUARD_MERGE=last-and-best has no effect'
# The validation loss by step. Step 1 is the best until step 3, which stays the best.
LOSSES = {1: 5.0, 2: 6.0, 3: 4.0, 4: 7.0, 5: 8.0}


@pytest.fixture
def lora(sft):
    return {**sft, 'tuner_type': 'lora', 'save_steps': 1, 'lr': 2e-2}


@pytest.fixture
def validated(lora):
    return {**lora, 'val_dataset': f'{lora["dataset"]}#4'}


def merged_steps(folder):
    return sorted(int(path.name.split('-')[1]) for path in folder.glob('checkpoint-*-merged'))


def hashes(folder):
    """Return the hash of each file, except those that hold the name of the output folder or the run's settings."""
    by_name = {}
    for path in folder.iterdir():
        if path.is_file() and path.name not in ('args.json', 'adapter_config.json', completion.FILE_NAME):
            by_name[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    assert any(name.endswith('.safetensors') for name in by_name)
    return by_name


def scripted_validation_loss():
    """Replace each evaluation's loss with that of LOSSES. The result is the merged copies after each save."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    evaluate = BaseMegatronTrainer.evaluate
    call_event = BaseMegatronTrainer.call_event
    copies = []

    def evaluate_with_scripted_loss(self, *args):
        return {**evaluate(self, *args), 'loss': LOSSES[self.state.iteration]}

    def record_copies(self, event, **kwargs):
        if event == 'on_save':
            copies.append(merged_steps(Path(self.args.output_dir)))
        return call_event(self, event, **kwargs)

    BaseMegatronTrainer.evaluate = evaluate_with_scripted_loss
    BaseMegatronTrainer.call_event = record_copies
    return lambda: copies


@pytest.mark.parametrize(
    'family, layout, ranks',
    [
        ('qwen3', {}, 1),
        long('qwen3', {'pipeline_model_parallel_size': 2}, 2),
        long(
            'qwen3_moe',
            {'tensor_model_parallel_size': 2, 'expert_model_parallel_size': 2, 'sequence_parallel': True},
            2,
        ),
    ],
    ids=['one-rank', 'pp2', 'tp2-ep2'],
)
def test_only_the_last_and_the_best_are_merged(validated, tiny, tmp_path, family, layout, ranks):
    flags = {**validated, **tiny(family), **layout}
    every = train(flags, tmp_path / 'every', scripted_validation_loss, ranks=ranks, env=without('fewer-merges'))
    fewer = train(flags, tmp_path / 'fewer', scripted_validation_loss, ranks=ranks, env=ON)

    assert fewer.losses == every.losses
    assert merged_steps(every.output_dir) == [1, 2, 3, 4, 5]
    assert fewer.job.results[0] == [[1], [1], [3], [3], [3, 5]]
    for name in [*(f'checkpoint-{step}' for step in LOSSES), 'checkpoint-3-merged', 'checkpoint-5-merged']:
        assert hashes(fewer.output_dir / name) == hashes(every.output_dir / name)
    assert json.loads((fewer.checkpoint(2) / 'args.json').read_text())['merge_lora'] is True
    assert 'has no merged copy' not in fewer.job.output

    # The timeline of the other run names exactly the merges that the setting has left out.
    assert [event['step'] for event in every.timeline if event.get('avoidable_merge')] == [2, 4]
    assert not any(event.get('avoidable_merge') for event in fewer.timeline)
    assert 'SWIFT_GUARD_MERGE' not in str(summary.make(fewer.output_dir)['changes'])


@pytest.mark.long
def test_the_merged_copy_is_the_one_that_unpatched_ms_swift_writes(lora, tmp_path):
    flags = {**lora, **BF16, 'train_iters': 3}
    # The unpatched job saves only once, because each of its merges rounds the base weights.
    unpatched = train({**flags, 'save_steps': 3}, tmp_path / 'unpatched', env=as_unpatched())
    fewer = train(flags, tmp_path / 'fewer', env=ON)
    assert fewer.losses == unpatched.losses
    assert merged_steps(fewer.output_dir) == [3]
    # The patch side-files adds a generation config.
    merged = 'checkpoint-3-merged'
    assert hashes(fewer.output_dir / merged).items() >= hashes(unpatched.output_dir / merged).items()


@pytest.mark.long
def test_the_ranks_agree_when_only_the_last_one_knows_the_best(validated, tmp_path):
    env = {**ON, **without('best-checkpoint')}
    run = train(validated, tmp_path, hccl_has_no_float64, scripted_validation_loss, ranks=2, env=env)
    assert [best_step for best_step, _ in run.job.succeeded().results] == [None, 3]
    assert merged_steps(tmp_path) == [3, 5]


@pytest.mark.long
@pytest.mark.parametrize('saved_state', [RESUMABLE, {}], ids=['mcore', 'safetensors'])
def test_a_resume_replaces_the_best_copy_of_the_earlier_launch(validated, tmp_path, saved_state):
    flags = {**validated, **saved_state}
    train(flags, tmp_path / 'run', scripted_validation_loss, faults.in_step(3, faults.explode), env={**ON, **AUTO})
    assert merged_steps(tmp_path / 'run') == [1]

    resumed = train(flags, tmp_path / 'run', scripted_validation_loss, env={**ON, **AUTO})
    assert f'Resuming from {tmp_path}/run/checkpoint-2.' in resumed.job.succeeded().output
    assert merged_steps(tmp_path / 'run') == [3, 5]
    if saved_state:
        uninterrupted = train(flags, tmp_path / 'uninterrupted', scripted_validation_loss)
        merged = 'checkpoint-5-merged'
        assert hashes(resumed.output_dir / merged) == hashes(uninterrupted.output_dir / merged)


@pytest.mark.long
def test_the_setting_may_be_added_on_a_resume_and_deletes_no_earlier_copy(validated, tmp_path):
    train(validated, tmp_path, scripted_validation_loss, faults.in_step(3, faults.explode), env=AUTO)
    train(validated, tmp_path, scripted_validation_loss, env={**ON, **AUTO}).job.succeeded()
    assert merged_steps(tmp_path) == [1, 2, 3, 5]


@pytest.mark.long
def test_an_old_copy_is_written_again_with_its_adapter(lora, tmp_path):
    flags = {**lora, 'train_iters': 3}
    train({**flags, 'train_iters': 1, 'lr': 1e-3}, tmp_path).job.succeeded()
    old_copy = hashes(tmp_path / 'checkpoint-1-merged')
    train(flags, tmp_path, env=ON).job.succeeded()
    assert merged_steps(tmp_path) == [1, 3]
    assert hashes(tmp_path / 'checkpoint-1-merged') != old_copy


@pytest.mark.long
def test_the_save_after_sigterm_is_not_merged(lora, tmp_path):
    run = train(
        {**lora, 'save_steps': 100, 'train_iters': 50}, tmp_path, faults.in_step(2, faults.be_terminated), env=ON
    )
    (checkpoint,) = tmp_path.glob('checkpoint-*')
    assert completion.why_not_resumable(checkpoint) is None
    assert 'has no merged copy' not in run.job.output


@pytest.mark.long
def test_the_end_of_a_stream_is_the_last_checkpoint(lora, tmp_path):
    rows = tmp_path / 'rows.jsonl'
    rows.write_text(''.join(lora['dataset'].read_text().splitlines(keepends=True)[:8]))
    flags = {**lora, 'dataset': rows, 'streaming': True, 'train_iters': 50, 'num_train_epochs': 1}
    run = train(flags, tmp_path / 'out', env=ON)
    assert 1 < len(run.losses) < 50
    assert merged_steps(run.output_dir) == [len(run.losses)]


PLUGIN = """
import os
from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map

class Mine(MegatronCallback):
    def {method}(self, **kwargs):
        {statement}

megatron_callbacks_map['mine'] = Mine
"""


def megatron_export(words):
    import swift.megatron

    swift.megatron.megatron_export_main(words)


def with_callback(flags, folder, method, statement):
    file = folder / 'my_callback.py'
    file.write_text(PLUGIN.format(method=method, statement=statement))
    return {**flags, 'external_plugins': file, 'callbacks': 'mine', 'train_iters': 3}


@pytest.mark.long
@pytest.mark.parametrize('method, merged', [('on_step_end', [2]), ('on_log', [2]), ('on_save', [])])
def test_a_callback_that_stops_early(lora, tmp_path, method, merged):
    stop = 'if self.state.iteration == 2: self.args.train_iters = 2'
    run = train(with_callback(lora, tmp_path, method, stop), tmp_path / 'out', env=ON)
    assert len(run.losses) == 2
    assert merged_steps(run.output_dir) == merged
    assert (f'megatron export --adapters {run.checkpoint(2)}' in run.job.output) == (not merged)
    if not merged:
        words = run.job.output.split('`megatron export ')[1].split('`')[0].split()
        run_ranks(megatron_export, words).succeeded()
        assert list((run.output_dir / 'checkpoint-2-merged').glob('*.safetensors'))


@pytest.mark.long
@pytest.mark.parametrize(
    'statement, merged',
    [
        ("os.listdir(kwargs['output_dir'] + '-merged')", [1, 2, 3]),
        ("os.path.exists(kwargs['output_dir'] + '-merged')  # works with SWIFT_GUARD_MERGE", [3]),
    ],
    ids=['needs-the-copy', 'knows-the-setting'],
)
def test_a_callback_that_reads_the_merged_copy(lora, tmp_path, statement, merged):
    run = train(with_callback(lora, tmp_path, 'on_save', statement), tmp_path / 'out', env=ON)
    assert run.job.succeeded().output.count(NO_EFFECT) == (len(merged) == 3)
    assert 'my_callback.py runs at each save' in run.job.output
    assert merged_steps(run.output_dir) == merged


def bridge_that_saves_only_the_merged_copy():
    from mcore_bridge import GPTBridge

    del GPTBridge._support_hf_grouped_lora


@pytest.mark.long
def test_a_job_that_saves_no_adapter_is_merged_at_each_save(lora, tmp_path):
    run = train({**lora, 'train_iters': 2}, tmp_path, bridge_that_saves_only_the_merged_copy, ranks=2, env=ON)
    assert not list(run.checkpoint(1).glob('*.safetensors'))
    assert merged_steps(tmp_path) == [1, 2]
    assert run.job.output.count(NO_EFFECT) == 1


@pytest.mark.parametrize(
    'changes, reason',
    [
        ({'tuner_type': 'full'}, 'does not train LoRA'),
        ({'merge_lora': False}, 'saves no merged copies'),
        ({'save_safetensors': False}, 'saves no merged copies'),
        ({'tuner_type': 'lora_llm'}, 'lora_llm'),
        ({'lora_bias': 'all'}, '--lora_bias all'),
        ({'bridge_backend': 'megatron-bridge'}, 'saves no adapter'),
    ],
    ids=str,
)
def test_why_the_setting_has_no_effect(changes, reason):
    flags = {'tuner_type': 'lora', 'save_safetensors': True, 'merge_lora': True, 'lora_bias': 'none', **changes}
    assert reason in merging.obstacle_in_flags(SimpleNamespace(**flags))


def save(output_dir, step, patches=('fewer-merges',), complete=True):
    """Write the folders of a checkpoint and its merged copy, with the marker and the flags that a job writes."""
    checkpoint = completion.folder_of(output_dir, step)
    completion.begin(checkpoint)
    merged_copies.folder_of(output_dir, step).mkdir()
    (output_dir / 'args.json').write_text('{"train_iters": 5}')
    shutil.copy(output_dir / 'args.json', checkpoint)
    if complete:
        completion.finish(checkpoint, record={'patches': patches})
    return checkpoint


def test_the_best_copy_is_deleted_only_when_a_better_one_is_complete(tmp_path):
    copies = merged_copies.BestCopies(tmp_path)
    save(tmp_path, 1)
    copies.add(1)
    unfinished = save(tmp_path, 2, complete=False)
    copies.add(2)
    copies.delete_replaced()
    assert merged_steps(tmp_path) == [1, 2]

    completion.finish(unfinished)
    copies.delete_replaced()
    assert merged_steps(tmp_path) == [2]
    assert completion.folder_of(tmp_path, 1).is_dir()


@pytest.mark.parametrize(
    'patches, train_iters, kept',
    [(['fewer-merges'], 5, [7]), ([], 5, [5, 7]), (['fewer-merges'], 10, [5, 7])],
    ids=['same-job', 'saved-without-the-setting', 'extended'],
)
def test_which_copy_of_an_earlier_launch_is_deleted(tmp_path, patches, train_iters, kept):
    save(tmp_path, 5, patches)
    save(tmp_path, 7)
    (tmp_path / 'args.json').write_text(json.dumps({'train_iters': train_iters}))
    copies = merged_copies.BestCopies(tmp_path)
    copies.take_over(5, 'fewer-merges')
    copies.add(7)
    copies.delete_replaced()
    assert merged_steps(tmp_path) == kept


@pytest.mark.long
def test_an_async_save_replaces_the_best_copy_too(validated, tmp_path):
    train({**validated, **RESUMABLE, 'async_save': True}, tmp_path, scripted_validation_loss, env=ON).job.succeeded()
    assert merged_steps(tmp_path) == [3, 5]


@pytest.mark.parametrize(
    'count, eval_iters, async_save, merged_count',
    [(10, 0, False, 1), (10, 4, False, 2), (10, 4, True, 3), (1, 4, True, 1)],
)
def test_the_space_for_merged_copies(count, eval_iters, async_save, merged_count):
    args = SimpleNamespace(eval_iters=eval_iters, async_save=async_save)
    assert space.bytes_of_checkpoints(args, count, 101, optional_bytes=100) == count + merged_count * 100
    assert space.bytes_of_checkpoints(args, count, 101, optional_bytes=0) == count * 101


@pytest.mark.long
@needs_mounts
def test_the_free_space_check_counts_only_the_copies_that_are_written(lora, tmp_path):
    mount = partial(mount_privately, tmp_path / 'disk', '-t', 'tmpfs', '-o', 'size=1500k', 'tmpfs')
    assert 'needs room for 5' in train(lora, tmp_path / 'disk/out', mount).job.output
    assert 'needs room' not in train(lora, tmp_path / 'disk/out', mount, env=ON).job.succeeded().output


@pytest.mark.long
def test_plan_counts_only_the_copies_that_are_written(lora, tmp_path):
    train(lora, tmp_path, env=ON).job.succeeded()
    written = sum(path.stat().st_size for path in tmp_path.glob('checkpoint-*/*.safetensors'))
    assert report('plan', lora, env=ON)['disk_bytes'] == pytest.approx(written, rel=0.2)
    assert report('plan', lora)['disk_bytes'] > 2 * written
