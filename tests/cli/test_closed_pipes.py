"""A command whose reader has gone, as with `| head`, finishes its work and keeps its exit code."""

import os
import subprocess

import pytest

from tests.harness import long, simulated_run
from tests.harness.nodes import BIN
from tests.harness.ranks import CPU_ENV
from tests.harness.training import argv


def run_into_a_closed_pipe(*words, unbuffered='1', stderr_too=False):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, 'wb') as pipe:
        return subprocess.run(
            [BIN / 'swift-guard', *map(str, words)],
            env={**os.environ, **CPU_ENV, 'PYTHONUNBUFFERED': unbuffered},
            stdout=pipe,
            stderr=pipe if stderr_too else subprocess.PIPE,
            text=True,
        )


def test_the_report_writes_its_page(tmp_path):
    folder = simulated_run.write(tmp_path / 'run', 100, 2)
    result = run_into_a_closed_pipe('report', folder, '--html', tmp_path / 'page.html')
    assert result.stderr == ''
    assert result.returncode == 0
    assert (tmp_path / 'page.html').read_text().endswith('</html>\n')


@pytest.mark.parametrize('command', ['--help', long('cache'), long('patches'), long('doctor')])
def test_buffered_output_is_discarded_without_an_error(command):
    result = run_into_a_closed_pipe(command, unbuffered='')
    assert 'BrokenPipeError' not in result.stderr
    assert result.returncode == 0


def test_a_mistake_keeps_its_exit_code(tmp_path):
    assert run_into_a_closed_pipe('why', tmp_path, unbuffered='', stderr_too=True).returncode == 1


@pytest.mark.long
@pytest.mark.parametrize('command', ['data', 'plan megatron sft', 'rehearse megatron sft', 'verify megatron sft'])
def test_a_check_of_a_job_passes(sft, tmp_path, command):
    words = [*command.split(), *argv({**sft, 'output_dir': tmp_path})]
    assert run_into_a_closed_pipe(*words, stderr_too=True).returncode == 0
