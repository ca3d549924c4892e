"""The quiet console shows progress and the diagnosis, and loses no output."""

import pytest

from tests.harness.launching import launch_source
from tests.harness.nodes import launch, run_python
from tests.harness.training import without

QUIET = {'SWIFT_GUARD_CONSOLE': 'quiet'}


def last_message(log):
    return log[log.rindex('[ERROR:swift-guard]') :].splitlines()


def assert_ends_with_the_diagnosis(log):
    lines = last_message(log)
    first, *_, last = lines
    assert 'The job has failed: rank 1 ' in first
    assert 'at step 3: it raised ValueError: a made-up fault' in first
    assert last.startswith('To see the state of every rank, run: swift-guard why')
    assert len(lines) <= 4


def test_it_shows_progress_and_the_diagnosis_and_keeps_the_rest(sft, tmp_path):
    job = launch({**sft, 'output_dir': tmp_path}, {**QUIET, 'FAULT': 'explode,3,1'}, nodes=2).wait()
    assert job.exit_codes == [1, 1]
    for node in (0, 1):
        full = (tmp_path / f'swift_guard_console-{node}.log').read_text()
        assert len(job.log(node).splitlines()) < min(30, len(full.splitlines()) / 3), job.log(node)
        assert_ends_with_the_diagnosis(job.log(node))
        assert_ends_with_the_diagnosis(full)
        assert '\x1f' not in full + job.log(node)
    assert 'step 2/5  loss ' in job.log(1)
    assert 'Traceback' not in job.output
    assert 'in explode' in full
    assert full.count('wrapping.py') <= 1  # the one wrapper that is outside the watchdog


@pytest.mark.long
def test_without_it_all_is_shown_and_the_diagnosis_still_comes_last(sft, tmp_path):
    env = {**QUIET, **without('quiet-console'), 'FAULT': 'explode,3,1'}
    job = launch({**sft, 'output_dir': tmp_path}, env, nodes=2).wait()
    assert len(job.log(0).splitlines()) > 100
    assert not list(tmp_path.glob('swift_guard_console*'))
    for node in (0, 1):
        assert_ends_with_the_diagnosis(job.log(node))


@pytest.mark.long
def test_a_job_that_fails_before_it_has_a_folder_shows_all(sft, tmp_path):
    job = launch({**sft, 'output_dir': tmp_path / 'out', 'global_batch_size': 3}, QUIET).wait()
    assert 'Traceback' in job.output
    assert 'global batch size' in last_message(job.output)[0]


KILLS_THE_FILTER = """
import os, psutil
pipe = os.readlink('/proc/self/fd/1')
for helper in psutil.Process().parent().children():
    if helper.name() == 'swift-guard':
        links = [f'/proc/{helper.pid}/fd/{number}' for number in os.listdir(f'/proc/{helper.pid}/fd')]
        if any(os.readlink(link) == pipe and os.lstat(link).st_mode & 0o400 for link in links):
            print('the filter is found')
            helper.kill()
            while helper.status() != psutil.STATUS_ZOMBIE:
                pass
for number in range(20_000):  # more than a pipe holds
    print('line', number)
"""


def test_the_job_goes_on_when_the_filter_dies(tmp_path):
    job = launch_source(KILLS_THE_FILTER, tmp_path, QUIET).wait(120).succeeded()
    assert job.output.count('filter has died') == 1
    assert 'line 19999' in job.output


LONG_LINES = """
import os
from swift_guard.supervision.launcher import console
os.environ['_SWIFT_GUARD_LAUNCH'] = os.getcwd()
console.mailbox.leave(console.mailbox.OUTPUT_DIR, os.getcwd())
console.DRAIN_SECONDS = 60
with console.quiet():
    for _ in range(200):
        print("{'a': 1}, " * 30_000)
    print('[WARNING:swift] a long warning ' + 'x' * 300_000)
    print("{'loss': 1.5, 'iteration': '2/5'}")
"""


def test_very_long_lines_pass_through_the_filter(tmp_path):
    """A regular expression that backtracks would need hours for these lines."""
    shown = run_python(LONG_LINES, cwd=tmp_path).stdout
    assert '[WARNING:swift] a long warning' in shown
    assert shown.endswith('step 2/5  loss 1.5\n')
    assert 'filter has died' not in shown
    assert (tmp_path / 'swift_guard_console-0.log').stat().st_size > 60_000_000
