"""Which launches the report counts as one job, and what it advises."""

import json
import signal

import pytest

from swift_guard.cli.main import main
from swift_guard.run import phases, report
from swift_guard.supervision import root_cause
from swift_guard.supervision.inspector import DEAD, RAISED, RankStatus
from swift_guard.telemetry.reporting import summary
from tests.harness import simulated_run
from tests.harness.nodes import launch, processes_with
from tests.harness.training import train
from tests.harness.waiting import wait_until

WEEK = 7 * 86400
V0 = 'v0-20260101-000000'
V1 = 'v1-20260108-000000'
TIMELINE = 'swift_guard_timeline.jsonl'


def add_launch(folder, began, steps=None, outcome='failed', planned=100, **flags):
    """Record a launch that trains the given steps, 10 s each, and saves every fifth. Without steps it dies early."""
    folder.mkdir(parents=True, exist_ok=True)
    events = [{'event': 'start', 'time': began + 10, 'launched': began}]
    if steps is not None:
        events.append({'event': 'ready', 'time': began + 20, 'step': steps.start - 1, 'last_step': planned})
    for step in steps or ():
        events.append({'event': 'step', 'time': events[-1]['time'] + 10, 'step': step})
        with (folder / 'logging.jsonl').open('a') as log:
            print(json.dumps({'loss': 1.0, 'grad_norm': 1.0, 'iteration': f'{step}/{planned}'}), file=log)
        if step % 5 == 0:
            events.append({'event': 'save', 'time': events[-1]['time'] + 4, 'seconds': 4, 'step': step})
    events.append({'event': 'end', 'time': events[-1]['time'] + 1, 'outcome': outcome})
    with (folder / TIMELINE).open('a') as file:
        file.writelines(f'{json.dumps(event)}\n' for event in events)
    (folder / 'args.json').write_text(json.dumps({'finetune': True, 'output_dir': str(folder), **flags}, default=str))


def resuming(checkpoint):
    return {'finetune': False, 'mcore_model': checkpoint}


def add_failure(folder, when, rank=0, **fields):
    status = RankStatus(rank, 'node 0 (h)', **{'state': RAISED, 'error': 'ValueError: x', **fields})
    failure = report.with_metadata(root_cause.diagnose(root_cause.FAILURE, 0, [status], []), rank, conclusive=True)
    report.save({**failure, 'time': when, 'name': f'{when:.0f}-failure-{rank}.json'}, folder)


@pytest.mark.long
def test_a_real_job_that_dies_in_start_up_gets_nothing_of_the_finished_one(sft, tmp_path):
    flags = {**sft, 'save_safetensors': False, 'train_iters': 2}
    train(flags, tmp_path).job.succeeded()
    assert summary.make(tmp_path)['saves'] == [2]
    assert train({**flags, 'dataset': tmp_path / 'missing.jsonl'}, tmp_path).job.exit_codes == [1]
    result = summary.make(tmp_path)
    assert result['status'] == 'failed'
    assert result['starts'] == 1
    assert result['step'] == 0
    assert result['saves'] == []
    assert result['series']['loss'] == []
    assert result['ranks'] == []


@pytest.mark.parametrize('outcome', ['finished', 'failed'])
@pytest.mark.parametrize('folder', [V0, V1])
@pytest.mark.parametrize('steps', [None, range(1, 4)], ids=['dies-in-start-up', 'trains'])
def test_last_weeks_job_is_another_job(tmp_path, outcome, folder, steps):
    add_launch(tmp_path / V0, 1e9, range(1, 9), outcome)
    add_launch(tmp_path / folder, 1e9 + WEEK, steps)
    result = summary.make(tmp_path)
    assert result['starts'] == 1
    assert result['wall_seconds'] < 100
    assert len(result['series']['loss']) == len(steps or ())


@pytest.mark.parametrize('folder', [V0, V1])
@pytest.mark.parametrize('steps', [None, range(6, 9)], ids=['dies-in-start-up', 'trains'])
def test_a_resume_a_week_later_is_the_same_job(tmp_path, folder, steps):
    add_launch(tmp_path / V0, 1e9, range(1, 9))
    add_launch(tmp_path / folder, 1e9 + WEEK, steps, **resuming(tmp_path / V0 / 'checkpoint-5'))
    result = summary.make(tmp_path)
    assert result['starts'] == 2
    assert len(result['series']['loss']) == 8


@pytest.mark.parametrize('planned, launches', [(100, 2), (50, 1)], ids=['same-length', 'other-length'])
def test_a_prompt_launch_from_step_0_is_a_retry_unless_it_differs(tmp_path, planned, launches):
    add_launch(tmp_path, 1e9, range(1, 3))
    add_launch(tmp_path, 1e9 + 600, range(1, 3), planned=planned)
    assert summary.make(tmp_path)['starts'] == launches


def test_a_resume_of_a_checkpoint_from_elsewhere_is_another_job(tmp_path):
    add_launch(tmp_path / V0, 1e9, range(1, 9), 'finished')
    add_launch(tmp_path / V1, 1e9 + WEEK, range(6, 9), **resuming('/elsewhere/checkpoint-5'))
    assert summary.make(tmp_path)['starts'] == 1


def test_a_job_that_ran_between_a_launch_and_its_resume_is_left_out(tmp_path):
    add_launch(tmp_path / V0, 1e9, range(1, 9))
    add_launch(tmp_path / V1, 1e9 + 1000, range(1, 4))
    add_launch(tmp_path / V0, 1e9 + 2000, range(6, 12), **resuming(tmp_path / V0 / 'checkpoint-5'))
    result = summary.make(tmp_path)
    assert result['restarts'] == [5]
    assert result['step'] == 11


@pytest.mark.parametrize('folder', [V0, V1])
def test_a_launch_that_left_only_a_failure_report_is_reported(tmp_path, folder):
    add_launch(tmp_path / V0, 1e9, range(1, 9))
    add_failure(tmp_path / folder, 1e9 + WEEK, phase=phases.PREPARING)
    result = summary.make(tmp_path)
    assert 'while preparing data' in result['verdict']
    assert result['step'] == 0
    assert result['time']['lost_work'] == 0


def test_a_later_folder_without_a_log_is_named(tmp_path, capsys):
    add_launch(tmp_path / V0, 1e9, range(1, 9), 'finished')
    assert summary.make(tmp_path)['later_folder'] is None
    (tmp_path / V1).mkdir()
    assert main(['report', str(tmp_path)]) == 0
    assert f'{V1} holds no log of a training' in capsys.readouterr().out


def test_one_damaged_version_number_does_not_stop_the_report(tmp_path):
    path = simulated_run.write(tmp_path / 'run', 100, 2) / TIMELINE
    earlier, _, later = path.read_text().partition('"format_version": 1, "event": "step"')
    path.write_text(f'{earlier}"format_version": 3, "event": "step"{later}')
    assert summary.make(path.parent)['status'] == 'finished'


def advice(folder):
    return ' '.join(change['change'] for change in summary.make(folder)['changes'])


@pytest.mark.parametrize(
    'flags, advised',
    [
        ({}, True),
        ({'save_safetensors': True}, True),
        ({'async_save': True}, False),
        ({'save_total_limit': 2}, False),
        ({'use_megatron_fsdp': True}, False),
        ({'save_safetensors': True, 'no_save_optim': True}, False),
    ],
    ids=str,
)
def test_saving_in_the_background_is_advised_only_where_it_would_help(tmp_path, flags, advised):
    add_launch(tmp_path, 1e9, range(1, 21), 'finished', **{'async_save': False, **flags})
    assert ('--async_save' in advice(tmp_path)) == advised


ONLY_SAFETENSORS = {'save_safetensors': True, 'no_save_optim': True}


@pytest.mark.parametrize(
    'patches, flags, advised',
    [
        (['timeline'], ONLY_SAFETENSORS, False),
        (['timeline'], {'save_total_limit': 2}, False),
        (['background-saves'], {**ONLY_SAFETENSORS, 'callbacks': ['print', 'default_flow', 'wandb']}, True),
        (['background-saves'], {'save_total_limit': 2}, True),
        (['background-saves'], {'async_save': True}, False),
        (['background-saves'], {'use_megatron_fsdp': True}, False),
        (['background-saves'], {**ONLY_SAFETENSORS, 'bridge_backend': 'megatron-bridge'}, False),
        (['background-saves'], {**ONLY_SAFETENSORS, 'callbacks': ['upload', 'print']}, False),
        (['background-saves'], {'save_safetensors': True, 'callbacks': ['upload', 'print']}, True),
        (['background-saves', 'async-save-module'], {}, False),
    ],
    ids=str,
)
def test_the_advice_on_saving_in_the_background_follows_the_runs_patches(tmp_path, patches, flags, advised):
    add_launch(tmp_path, 1e9, range(1, 21), 'finished', **{'async_save': False, **flags})
    (tmp_path / 'swift_guard.json').write_text(json.dumps({'patches': patches}))
    assert ('--async_save' in advice(tmp_path)) == advised


@pytest.mark.parametrize(
    'avoidable_steps, settings, flags, saved_seconds',
    [
        ([5, 15], {}, {}, [8]),
        ([], {}, {}, []),
        ([5, 15], {'SWIFT_GUARD_MERGE': 'last-and-best'}, {}, []),
        ([5, 15], {}, {'merge_lora': False}, []),
    ],
    ids=['two-avoidable', 'each-save-was-the-best', 'set-since', 'no-merging-since'],
)
def test_fewer_merges_are_advised_for_the_saves_that_they_would_shorten(
    tmp_path, avoidable_steps, settings, flags, saved_seconds
):
    add_launch(tmp_path, 1e9, range(1, 21), 'finished', **flags)
    events = [json.loads(line) for line in (tmp_path / TIMELINE).read_text().splitlines()]
    for event in events:
        if event['event'] == 'save':
            event['avoidable_merge'] = event['step'] in avoidable_steps
    (tmp_path / TIMELINE).write_text(''.join(f'{json.dumps(event)}\n' for event in events))
    (tmp_path / 'swift_guard.json').write_text(json.dumps({'settings': settings}))

    changes = summary.make(tmp_path)['changes']
    assert [change['saves_seconds'] for change in changes if 'SWIFT_GUARD_MERGE' in change['change']] == saved_seconds


@pytest.mark.parametrize(
    'last_step, outcome, advised',
    [(5, 'finished', []), (14, 'failed', ['lower']), (101, 'failed', ['raise'])],
    ids=['one-save', 'much-lost', 'little-lost'],
)
def test_the_save_interval_is_advised_in_one_direction(tmp_path, last_step, outcome, advised):
    add_launch(tmp_path, 1e9, range(1, last_step + 1), outcome)
    assert [verb for verb in ('lower', 'raise') if f'{verb} --save_steps' in advice(tmp_path)] == advised


@pytest.mark.parametrize(
    'settings, flags, name, advised',
    [
        ({}, {}, 'SWIFT_GUARD_RESUME', True),
        ({'SWIFT_GUARD_RESUME': 'auto'}, {}, 'SWIFT_GUARD_RESUME', False),
        ({}, {}, 'SWIFT_GUARD_BALANCE', True),
        ({'SWIFT_GUARD_BALANCE': True}, {}, 'SWIFT_GUARD_BALANCE', False),
        ({}, {'packing': True}, 'SWIFT_GUARD_BALANCE', False),
        ({}, {'rlhf_type': 'kto'}, 'SWIFT_GUARD_BALANCE', False),
    ],
    ids=str,
)
def test_a_setting_is_advised_only_if_it_is_off_and_would_apply(tmp_path, settings, flags, name, advised):
    folder = simulated_run.write(tmp_path / 'run', 1000, 2)
    log = folder / 'logging.jsonl'
    log.write_text(log.read_text().replace('"padding_share": 0.0', '"padding_share": 0.5'))
    (folder / 'swift_guard.json').write_text(json.dumps({'settings': settings}))
    (folder / 'args.json').write_text(json.dumps(flags))
    assert (name in advice(folder)) == advised


def advised_saving(tmp_path, name, settings, flags, can_share=True, repeated_share=0.4):
    """Return the fraction of the steps' time that the report expects at most from a setting, or None."""
    add_launch(tmp_path, 1e9, range(1, 5), 'finished', **flags)
    timeline = tmp_path / TIMELINE
    timeline.write_text(
        timeline.read_text().replace('"ready"', f'"ready", "can_share_prefixes": {json.dumps(can_share)}')
    )
    log = tmp_path / 'logging.jsonl'
    log.write_text(log.read_text().replace('{', f'{{"repeated_share": {repeated_share}, '))
    (tmp_path / 'swift_guard.json').write_text(json.dumps({'settings': settings}))
    result = summary.make(tmp_path)
    for change in result['changes']:
        if name in change['change']:
            return change['saves_seconds'] / result['time']['steps']
    return None


@pytest.mark.parametrize(
    'settings, rlhf_type, job, saving',
    [
        ({}, 'dpo', {}, 0.4),
        ({}, 'rm', {'repeated_share': 0.2}, 0.2),
        ({}, 'dpo', {'repeated_share': 0}, None),
        ({}, 'dpo', {'can_share': False}, None),
        ({}, 'kto', {}, None),
        ({'SWIFT_GUARD_SHARE_PREFIX': True}, 'dpo', {}, None),
    ],
    ids=str,
)
def test_sharing_prefixes_saves_at_most_the_repeated_tokens(tmp_path, settings, rlhf_type, job, saving):
    advised = advised_saving(tmp_path, 'SWIFT_GUARD_SHARE_PREFIX', settings, {'rlhf_type': rlhf_type}, **job)
    assert advised == pytest.approx(saving)


@pytest.mark.parametrize(
    'settings, flags, saving',
    [
        ({}, {}, 1 / 4),
        ({}, {'tuner_type': 'lora'}, 1 / 3),
        ({}, {'rlhf_type': 'dpo'}, 1 / 5),
        ({'SWIFT_GUARD_PRECOMPUTE_REFERENCE': True}, {'rlhf_type': 'dpo'}, 1 / 4),
        ({}, {'recompute_granularity': 'selective'}, None),
        ({'SWIFT_GUARD_KEEP_ACTIVATIONS': 'auto'}, {}, None),
    ],
    ids=str,
)
def test_keeping_activations_saves_at_most_one_forward_pass(tmp_path, settings, flags, saving):
    flags = {'recompute_granularity': 'full', 'tuner_type': 'full', **flags}
    advised = advised_saving(tmp_path, 'SWIFT_GUARD_KEEP_ACTIVATIONS', settings, flags)
    assert advised == pytest.approx(saving, abs=0.01)


def diagnoses(folder, capsys):
    """Return what `why` and `report` each say went wrong."""
    texts = []
    for command in ('why', 'report'):
        assert main([command, '--json', str(folder)]) == 0
        texts.append(json.loads(capsys.readouterr().out)['verdict'])
    return texts


def test_why_and_report_choose_the_same_of_several_reports(tmp_path, capsys):
    add_launch(tmp_path, 1e9, range(1, 3))
    for rank in (0, 1):
        add_failure(tmp_path, 1e9 + 41 + rank, rank, state=DEAD, signal='SIGSEGV', phase=phases.TRAINING)
    of_why, of_report = diagnoses(tmp_path, capsys)
    assert of_why == of_report


def test_why_says_that_a_failure_is_from_before_the_last_launch(tmp_path, capsys):
    add_launch(tmp_path, 1e9, range(1, 3))
    add_failure(tmp_path, 1e9 + 41, phase=phases.TRAINING)
    assert main(['why', str(tmp_path)]) == 0
    assert 'another launch since' not in capsys.readouterr().out
    add_launch(tmp_path, 1e9 + WEEK, range(1, 3))
    assert main(['why', str(tmp_path)]) == 0
    assert 'another launch since' in capsys.readouterr().out


def test_no_rank_is_blamed_for_a_signal_to_its_launcher_unless_one_had_failed():
    ended = RankStatus(0, 'node 0 (h)', DEAD, 'training', 3, time=1, signal='SIGKILL', launcher_signal='SIGKILL')
    crashed = RankStatus(1, 'node 1 (h)', DEAD, 'training', 3, time=2, signal='SIGSEGV')
    assert root_cause.diagnose(root_cause.FAILURE, 0, [ended], [])['cause'] is None
    assert root_cause.diagnose(root_cause.FAILURE, 0, [ended, crashed], [])['cause']['rank'] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    'number, node, layout, event',
    [
        (signal.SIGKILL, 0, {'ranks': 2}, 'was killed'),
        (signal.SIGKILL, 1, {'nodes': 2}, 'was killed'),
        (signal.SIGINT, 0, {'ranks': 2}, 'got SIGINT'),
        (signal.SIGHUP, 0, {'ranks': 2}, 'got SIGHUP'),
    ],
    ids=['kill', 'kill-on-node-1', 'ctrl-c', 'hang-up'],
)
def test_both_name_the_launcher_that_got_a_signal(sft, tmp_path, capsys, number, node, layout, event):
    (tmp_path / 'hold-3').touch()
    out = tmp_path / 'out'
    nodes = launch({**sft, 'output_dir': out}, {'HOLDS': tmp_path}, **layout)
    try:
        wait_until((tmp_path / 'held').exists, 300)
        nodes.launchers[node].send_signal(number)
    finally:
        nodes.wait(120)
    wait_until(lambda: not processes_with('JOB', out), 60)
    for diagnosis in diagnoses(out, capsys):
        assert diagnosis.startswith(f'The launcher on node {node} '), nodes.output[-5000:]
        assert event in diagnosis
