import pytest

from tests.harness.nodes import launch
from tests.harness.training import without

QUIET = {'SWIFT_GUARD_CONSOLE': 'quiet'}


def last_message(log):
    return log[log.rindex('[ERROR:swift-guard]') :].splitlines()


def assert_ends_with_the_verdict(log):
    first, *_, last = lines = last_message(log)
    assert 'The job has failed: rank 1 ' in first
    assert 'at step 3: it raised ValueError: a made-up fault' in first
    assert (last.startswith('For every rank: swift-guard why'), len(lines) <= 4) == (True, True)


def test_it_shows_progress_and_the_verdict_and_keeps_the_rest(sft, tmp_path):
    job = launch({**sft, 'output_dir': tmp_path}, {**QUIET, 'FAULT': 'explode,3,1'}, nodes=2).wait()
    assert job.exit_codes == [1, 1]
    for node in (0, 1):
        full = (tmp_path / f'swift_guard_console-{node}.log').read_text()
        assert len(job.log(node).splitlines()) < min(30, len(full.splitlines()) / 3), job.log(node)
        assert_ends_with_the_verdict(job.log(node))
        assert_ends_with_the_verdict(full)
        assert '\x1f' not in full + job.log(node)
    assert 'step 2/5  loss ' in job.log(1)
    assert ('Traceback' in job.output, 'in explode' in full) == (False, True)
    assert full.count('wrapping.py') <= 1  # around the whole run


@pytest.mark.long
def test_without_it_all_is_shown_and_the_verdict_still_comes_last(sft, tmp_path):
    env = {**QUIET, **without('quiet-console'), 'FAULT': 'explode,3,1'}
    job = launch({**sft, 'output_dir': tmp_path}, env, nodes=2).wait()
    assert len(job.log(0).splitlines()) > 100
    assert not list(tmp_path.glob('swift_guard_console*'))
    for node in (0, 1):
        assert_ends_with_the_verdict(job.log(node))


@pytest.mark.long
def test_a_job_that_fails_before_it_has_a_folder_shows_all(sft, tmp_path):
    job = launch({**sft, 'output_dir': tmp_path / 'out', 'global_batch_size': 3}, QUIET).wait()
    assert ('Traceback' in job.output, 'global batch size' in last_message(job.output)[0]) == (True, True)
