"""With SWIFT_GUARD_RESUME=auto, the same command continues its job, and a different job is refused."""

import shutil

import pytest

from tests.harness import datasets, faults
from tests.harness.training import RESUMABLE, as_unpatched, logged_steps, train, without

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}


@pytest.fixture
def job(sft):
    shuffled = {'train_dataloader_shuffle': True, 'lr_decay_style': 'cosine'}
    return {**sft, **RESUMABLE, **shuffled, 'save_steps': 2, 'add_version': True}


def history(output_dir, metric='loss'):
    """Return a metric's value for each step. Where two launches have logged a step, the later launch counts."""
    values = {}
    for run in sorted(output_dir.glob('v*')):
        if not (run / 'logging.jsonl').exists():
            continue
        for row in logged_steps(run):
            step = int(row['iteration'].partition('/')[0])
            values[step] = row[metric]
    return values


def test_the_same_command_continues_from_the_newest_complete_checkpoint(job, tmp_path):
    train(job, tmp_path / 'uninterrupted', nodes=2).job.succeeded()
    out = tmp_path / 'interrupted'
    train(job, out, faults.in_save(4, faults.be_killed), nodes=2, env=AUTO)
    again = train(job, out, faults.in_step(2, faults.explode), nodes=2, env=without('auto-resume'))
    assert "'iteration': '1/5'" in again.job.output
    assert len(list(out.iterdir())) == 2

    resumed = train(job, out, nodes=2, env=AUTO).job.succeeded()
    assert 'checkpoint-4: its save did not finish' in resumed.output
    assert [step for step in range(1, 6) if f"'iteration': '{step}/5'" in resumed.output] == [3, 4, 5]
    assert history(out) == history(tmp_path / 'uninterrupted')
    assert "'iteration'" not in train(job, out, nodes=2, env=AUTO).job.succeeded().output


@pytest.mark.parametrize(
    'changes',
    [{'rlhf_type': 'dpo', 'tuner_type': 'lora', 'merge_lora': False}, {'streaming': True}],
    ids=['lora-dpo', 'streaming'],
)
def test_a_run_of_unpatched_ms_swift_is_continued(job, dpo, tmp_path, changes):
    flags = {**job, **changes, **({'dataset': dpo['dataset']} if 'rlhf_type' in changes else {})}
    train(flags, tmp_path / 'uninterrupted').job.succeeded()
    train(flags, tmp_path / 'interrupted', faults.in_save(4, faults.be_killed), env=as_unpatched())
    assert 'checkpoint-2.' in train(flags, tmp_path / 'interrupted', env=AUTO).job.succeeded().output
    assert history(tmp_path / 'interrupted') == history(tmp_path / 'uninterrupted')


@pytest.mark.parametrize('changes', [{}, {'save_safetensors': False}], ids=['safetensors', 'mcore'])
def test_without_optimizer_state_the_rest_is_kept(job, tmp_path, changes):
    flags = {**job, **changes, 'no_save_optim': True}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', env=AUTO).job.succeeded()
    assert "loses the optimizer's state" in uninterrupted.output.partition("'iteration'")[0]
    train(flags, tmp_path / 'interrupted', faults.in_step(3, faults.explode), env=AUTO)
    train(flags, tmp_path / 'interrupted', env=AUTO).job.succeeded()
    assert history(tmp_path / 'interrupted')[3] == history(tmp_path / 'uninterrupted')[3]
    assert history(tmp_path / 'interrupted', 'learning_rate') == history(tmp_path / 'uninterrupted', 'learning_rate')


def test_a_different_job_is_refused(job, tiny, tmp_path):
    flags = {**job, 'dataset': shutil.copy(job['dataset'], tmp_path / 'rows.jsonl'), 'train_iters': 1}
    train(flags, tmp_path / 'out', env=AUTO).job.succeeded()
    (saved,) = tmp_path.glob('out/v0-*/args.json')
    before = saved.read_bytes()
    flags['dataset'].write_text(flags['dataset'].read_text() * 2)
    other = train({**flags, **tiny('qwen3', 1), 'lr': 0.5}, tmp_path / 'out', nodes=2, env=AUTO)
    for error in other.job.errors:
        assert '--model was' in error
        assert '--lr was 0.001 and is 0.5' in error
        assert 'rows.jsonl has changed' in error
    assert saved.read_bytes() == before


def test_every_flag_setting_and_folder_counts_unless_it_is_listed(job, tmp_path):
    rows = datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(8))
    flags = {**job, 'dataset': rows.parent, 'train_iters': 1}
    train(flags, tmp_path / 'out', env=AUTO).job.succeeded()
    allowed = {'logging_steps': 7, 'micro_batch_size': 1, 'recompute_granularity': 'none', 'adam_beta1': 0.9}
    train({**flags, **allowed}, tmp_path / 'out', env=AUTO | {'SWIFT_GUARD_GRACE': 5}).job.succeeded()

    rows.write_text(rows.read_text().replace('cat', 'cow'))
    changes = {
        'lr_decay_iters': 9,
        'adam_beta2': 0.5,
        'calculate_per_token_loss': False,
        'freeze_parameters_ratio': 0.5,
    }
    (error,) = train({**flags, **changes}, tmp_path / 'out', env=AUTO | {'SWIFT_GUARD_LORA_FLAGS': 'apply'}).job.errors
    for text in (*(f'--{name} was' for name in changes), 'LORA_FLAGS was warn and is apply', 'folder has changed'):
        assert text in error


def test_samples_that_are_too_long_get_the_same_replacements_after_a_resume(job, tmp_path):
    flags = {**job, 'lazy_tokenize': True, 'max_length': 70}
    train(flags, tmp_path / 'uninterrupted', env=AUTO).job.succeeded()
    train(flags, tmp_path / 'interrupted', faults.in_step(3, faults.explode), env=AUTO)
    train(flags, tmp_path / 'interrupted', env=AUTO).job.succeeded()
    assert history(tmp_path / 'interrupted') == history(tmp_path / 'uninterrupted')


def test_the_setting_on_one_node_only_is_an_error(job, tmp_path):
    error = train(job, tmp_path, nodes=2, node_env={1: AUTO}).job.errors[1]
    assert 'SWIFT_GUARD_RESUME is auto here, and off on node 0' in error
