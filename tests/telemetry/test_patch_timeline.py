"""The timeline accounts for all of a run's wall time, also across a kill and a resume."""

import time

import pytest

from swift_guard.telemetry.reporting import summary
from tests.harness.nodes import launch
from tests.harness.training import train, without


def test_the_parts_of_a_run_are_recorded(sft, tmp_path):
    flags = {**sft, 'train_iters': 2, 'val_dataset': sft['dataset'], 'eval_iters': 1}
    unpatched = summary.make(train(flags, tmp_path / 'unpatched', env=without('timeline')).output_dir)
    assert unpatched['time_is_complete'] is False
    assert unpatched['time']['saves'] == 0
    assert unpatched['time']['start_up'] == 0
    patched = summary.make(train(flags, tmp_path / 'patched').output_dir)
    spent = {part for part, seconds in patched['time'].items() if seconds}
    assert patched['time_is_complete'] is True
    assert spent == {'start_up', 'data', 'steps', 'evaluation', 'saves'}
    for report in (unpatched, patched):
        assert report['status'] == 'finished'
        assert report['step'] == 2
        assert report['saves'] == [2]
        assert len(report['series']['loss']) == 2


@pytest.mark.long
def test_a_kill_and_a_resume_add_up_to_the_wall_time(resumable, tmp_path):
    flags = {**resumable, 'output_dir': tmp_path / 'out', 'train_iters': 30, 'save_steps': 10}
    env = {'SWIFT_GUARD_RESUME': 'auto'}
    start = time.time()
    assert launch(flags, {**env, 'FAULT': 'kill,18,1'}, ranks=2).wait().exit_codes == [137]
    failed = summary.make(flags['output_dir'])
    assert failed['status'] == 'failed'
    assert failed['step'] == 17
    assert 'SIGKILL' in failed['verdict']
    time.sleep(3)
    launch(flags, env, ranks=2).wait().succeeded()
    wall = time.time() - start
    report = summary.make(flags['output_dir'])
    print(wall, report['time'])
    assert sum(report['time'].values()) == pytest.approx(wall, rel=0.02)
    assert report['status'] == 'finished'
    assert report['restarts'] == [10]
    assert report['saves'] == [10, 20, 30]
    assert failed['time']['lost_work'] > 0
    assert report['time']['lost_work'] == failed['time']['lost_work']
    assert report['time']['between_starts'] >= 3
    assert [step for step, _ in report['series']['loss']] == list(range(1, 31))
