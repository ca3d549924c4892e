"""The Makefile and the options in conftest.py reach every test, and report what happened."""

import subprocess
import sys

import pytest

from tests.conftest import RUN_ALONE
from tests.harness import ROOT

# This file has long tests that run alone, and one test that is not long.
SAMPLE = 'tests/telemetry/test_patch_slow_ranks.py'


def collected(*options):
    """Return the names of the tests in SAMPLE that these options select."""
    command = [sys.executable, '-m', 'pytest', '--collect-only', '-q', '-m', 'long or not long', *options, SAMPLE]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    return [line for line in output.splitlines() if line.startswith(f'{SAMPLE}::')]


@pytest.fixture(scope='module')
def all_tests():
    return sorted(collected())


@pytest.mark.parametrize(
    'options', [('--alone=only', '--alone=exclude'), ('--shard=0/2', '--shard=1/2')], ids=['alone', 'shard']
)
def test_each_test_is_selected_exactly_once(all_tests, options):
    first, second = map(collected, options)
    assert first
    assert second
    assert sorted(first + second) == all_tests


def test_the_files_that_run_alone_exist():
    assert [file for file in RUN_ALONE if not (ROOT / file).is_file()] == []


@pytest.mark.parametrize(
    'first, second, passes', [(0, 0, True), (0, 5, True), (5, 0, True), (5, 5, False), (1, 0, False), (0, 1, False)]
)
def test_the_long_tests_pass_if_some_ran_and_none_failed(tmp_path, first, second, passes):
    fake_pytest = tmp_path / 'pytest.sh'
    fake_pytest.write_text(f'case "$*" in *--alone=exclude*) exit {first} ;; *) exit {second} ;; esac')
    command = ['make', '--assume-old=install', 'test-long', f'PYTEST=sh {fake_pytest}']
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode == 0) == passes, result.stderr
