"""Differences between the nodes stop the job or get a warning."""

import os
import sys
from functools import partial

import pytest

import swift_guard
from swift_guard.patching.versions import installed_version
from tests.harness import pretend_installed
from tests.harness.training import train, without


def node_1_has(folder):
    if os.environ['NODE_RANK'] == '1':
        sys.path.insert(0, str(folder))
        installed_version.cache_clear()


def test_different_library_versions_are_reported(sft, tmp_path):
    pretend_installed(tmp_path, 'flash-attn', '2.7.0')
    run = partial(train, {**sft, 'train_iters': 1}, tmp_path / 'out', partial(node_1_has, tmp_path), nodes=2)
    assert '2.7.0' not in run(env=without('same-stack')).job.succeeded().output
    output = run().job.succeeded().output
    assert output.count('The nodes run different library versions.\n  flash-attn: not installed for node 0') == 1
    assert '; 2.7.0 for node 1' in output


def test_different_patch_sets_stop_the_job(sft, tmp_path):
    job = train(sft, tmp_path / 'one', nodes=2, node_env={1: without('dataset-once')}).job
    for error in job.errors:
        assert 'The nodes run different patches' in error
        assert 'dataset-once: on for node 0' in error


@pytest.mark.long
def test_a_node_with_every_fix_off_is_noticed(sft, tmp_path):
    job = train(sft, tmp_path, nodes=2, node_env={1: without('all')}).job
    assert 'The nodes run different patches' in job.errors[0]
    assert job.exit_codes == [1, 1]


def test_settings_are_compared_and_recorded(sft, tmp_path):
    run = partial(train, {**sft, 'train_iters': 1}, tmp_path, nodes=2)
    for error in run(node_env={1: {'SWIFT_GUARD_LORA_FLAGS': 'apply'}}).job.errors:
        assert 'SWIFT_GUARD_LORA_FLAGS: warn for node 0' in error
    harmless = run(node_env={0: {'SWIFT_GUARD_GRACE': 5}})
    assert 'SWIFT_GUARD_GRACE: 5.0 for node 0' in harmless.job.succeeded().output
    assert harmless.record['settings']['SWIFT_GUARD_GRACE'] == 5


def node_1_runs_an_older_swift_guard():
    if os.environ['NODE_RANK'] == '1':
        swift_guard.__version__ = '0.1.0'


def test_different_versions_of_swift_guard_stop_the_job(sft, tmp_path):
    for error in train(sft, tmp_path, node_1_runs_an_older_swift_guard, nodes=2).job.errors:
        assert f'swift-guard: {swift_guard.__version__} for node 0' in error


def test_one_node_may_have_a_quiet_console(sft, tmp_path):
    train({**sft, 'train_iters': 1}, tmp_path, nodes=2, node_env={0: {'SWIFT_GUARD_CONSOLE': 'quiet'}}).job.succeeded()
