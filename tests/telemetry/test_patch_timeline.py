import time

import pytest

from swift_guard.telemetry.reporting import summary
from tests.harness.nodes import launch
from tests.harness.training import train, without


def test_the_parts_of_a_run_are_recorded(sft, tmp_path):
    flags = {**sft, 'train_iters': 2, 'val_dataset': sft['dataset'], 'eval_iters': 1}
    stock = summary.make(train(flags, tmp_path / 'stock', env=without('timeline')).output_dir)
    assert (stock['time_is_complete'], stock['time']['saves'], stock['time']['start_up']) == (False, 0, 0)
    patched = summary.make(train(flags, tmp_path / 'patched').output_dir)
    spent = {part for part, seconds in patched['time'].items() if seconds}
    assert (patched['time_is_complete'], spent) == (True, {'start_up', 'data', 'steps', 'evaluation', 'saves'})
    for found in (stock, patched):
        assert (found['status'], found['step'], found['saves'], len(found['series']['loss'])) == ('finished', 2, [2], 2)


@pytest.mark.long
def test_a_kill_and_a_resume_add_up_to_the_wall_time(resumable, tmp_path):
    flags = {**resumable, 'output_dir': tmp_path / 'out', 'train_iters': 30, 'save_steps': 10}
    env, start = {'SWIFT_GUARD_RESUME': 'auto'}, time.time()
    assert launch(flags, {**env, 'FAULT': 'kill,18,1'}, ranks=2).wait().exit_codes == [137]
    failed = summary.make(flags['output_dir'])
    assert (failed['status'], failed['step'], 'SIGKILL' in failed['verdict']) == ('failed', 17, True)
    time.sleep(3)
    launch(flags, env, ranks=2).wait().succeeded()
    wall, found = time.time() - start, summary.make(flags['output_dir'])
    print(wall, found['time'])
    assert sum(found['time'].values()) == pytest.approx(wall, rel=0.02)
    assert (found['status'], found['restarts'], found['saves']) == ('finished', [10], [10, 20, 30])
    assert found['time']['lost_work'] == failed['time']['lost_work'] > 0
    assert found['time']['between_starts'] >= 3
    assert [step for step, _ in found['series']['loss']] == list(range(1, 31))
