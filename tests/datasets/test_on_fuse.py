"""Dataset preparation on two nodes of two ranks, where each node has its own FUSE mount of one cache."""

import contextlib
import os

import pytest

from tests.harness import datasets, release_folder
from tests.harness.mounts import mount_privately
from tests.harness.network_fs import HABITS, mounted
from tests.harness.preparing import caches, new_pipeline, token_rows
from tests.harness.ranks import Job
from tests.harness.training import OFFLINE, without

pytestmark = pytest.mark.long
LOADS = 50


def load_each(flags, folder, sources):
    """Prepare each source in turn, with the cache on this node's mount, and return the rows."""
    import filelock

    assert filelock.__version__ == '3.25.0'
    mount_privately(folder / 'cache', '--bind', folder / f'node{os.environ["NODE_RANK"]}')
    pipeline = new_pipeline(flags)
    loaded = []
    for source in sources:
        pipeline.args.dataset = [str(source)]
        loaded.append([token_rows(dataset) for dataset in pipeline._prepare_dataset()])
    return loaded


def run_loads(chat, folder, habit, env):
    """Run a job that loads files and folders in turn. Each is loaded cold, and then again from the cache."""
    sources = []
    for index in range(LOADS // 2):
        file = datasets.write_jsonl(folder / f'data{index}/train.jsonl', datasets.chat_rows(20, index))
        source = file.parent if index % 2 else file
        sources += [source, source]
    flags = {**OFFLINE, **chat, 'output_dir': folder / 'out', 'split_dataset_ratio': 0.1, 'load_from_cache_file': True}
    options = {'nodes': 2, 'ranks': 2, 'import_path': [release_folder('filelock==3.25.0')]}
    with contextlib.ExitStack() as mounts:
        for node in range(2):
            mounts.enter_context(mounted(habit, folder / 'shared', folder / f'node{node}'))
        return Job(load_each, flags, folder, sources, env={**caches(folder / 'cache'), **env}, **options).wait(1200)


@pytest.mark.parametrize('habit', HABITS)
def test_no_load_fails(chat, tmp_path, habit):
    results = run_loads(chat, tmp_path, habit, {}).succeeded().results
    assert [(len(train), len(validation)) for train, validation in results[0]] == [(18, 2)] * LOADS
    assert results == [results[0]] * 4


@pytest.mark.parametrize('habit', HABITS)
def test_unpatched_ms_swift_fails_on_the_same_mounts(chat, tmp_path, habit):
    job = run_loads(chat, tmp_path, habit, without('all'))
    errors = [error for error in job.errors if error]
    assert any(str(tmp_path / 'cache') in error or 'No locks available' in error for error in errors)
