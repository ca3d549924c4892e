"""dataset-once: nodes that have their own caches elect their own leaders, and nodes with different data are named."""

import os
import shutil
import time
from functools import partial

import pytest

from tests.datasets.test_patch_dataset_once import export_cached
from tests.harness import datasets
from tests.harness.mounts import mount_privately, needs_mounts
from tests.harness.preparing import before_each_row, caches, prepare, sign_in, signed_in
from tests.harness.ranks import in_process
from tests.harness.training import without
from tests.harness.waiting import wait_until


def wait_for_the_other_leader(folder):
    """Return only when two leaders are preparing at the same time."""
    sign_in(folder / os.environ['NODE_RANK'])
    wait_until(lambda: len(list(folder.glob('*/*'))) >= 2)


def test_each_node_with_its_own_cache_has_a_leader_and_they_work_at_once(chat, tmp_path):
    options = {'nodes': 2, 'ranks': 2, 'node_env': {1: caches(tmp_path / 'node1')}}
    for attempt in ('cold', 'cached'):
        folder = tmp_path / attempt
        folder.mkdir()
        setup = partial(before_each_row, partial(wait_for_the_other_leader, folder))
        job = prepare({**chat, 'load_from_cache_file': False}, tmp_path, setup, **options).succeeded()
        assert [len(signed_in(folder / node)) for node in '01'] == [1, 1]
        assert all(result == job.results[0] for result in job.results)


def note_preparing(folder):
    before_each_row(lambda: (folder / f'rank{os.environ["RANK"]}').touch())


def test_a_cache_that_the_job_does_not_use_need_not_be_shared(chat, tmp_path):
    node_env = {1: {'HF_DATASETS_CACHE': tmp_path / 'home1'}}
    prepare(chat, tmp_path, partial(note_preparing, tmp_path), nodes=2, node_env=node_env).succeeded()
    assert [path.name for path in tmp_path.glob('rank*')] == ['rank0']


def on_node_1(function, *args):
    if os.environ['NODE_RANK'] == '1':
        function(*args)


@needs_mounts
def test_a_private_disk_at_the_same_path_is_detected(chat, tmp_path):
    (tmp_path / 'disk').mkdir()
    private_disk = partial(on_node_1, mount_privately, tmp_path / 'modelscope', '--bind', tmp_path / 'disk')
    job = prepare(chat, tmp_path, private_disk, partial(note_preparing, tmp_path), nodes=2, ranks=2).succeeded()
    assert sorted(path.name for path in tmp_path.glob('rank*')) == ['rank0', 'rank2']
    assert all(result == job.results[0] for result in job.results)


def files_show_up_after(seconds):
    """Make each Arrow file seem to be missing for this long after the first attempt to open it."""
    import pyarrow

    memory_map = pyarrow.memory_map
    first_asked = {}

    def late(path, *args):
        if time.monotonic() < first_asked.setdefault(path, time.monotonic()) + seconds:
            raise FileNotFoundError(2, 'No such file or directory', path)
        return memory_map(path, *args)

    pyarrow.memory_map = late


def test_followers_wait_for_a_file_that_shows_up_late_but_not_for_ever(chat, tmp_path):
    late = partial(on_node_1, files_show_up_after, 1.5)
    job = prepare(chat, tmp_path, late, nodes=2).succeeded()
    assert job.results[0] == job.results[1]
    for error in prepare(chat, tmp_path, late, nodes=2, env={'SWIFT_GUARD_FILE_WAIT': 0.2}).errors:
        assert 'is still not readable here after 0.2 s' in error


def write_copies(tmp_path, edit):
    """Write data.jsonl into each node's working folder. With `edit`, node 1's copy differs in a word, not in size."""
    for node in '01':
        path = datasets.write_jsonl(tmp_path / node / 'data.jsonl', datasets.chat_rows(40))
        if edit and node == '1':
            path.write_text(path.read_text().replace('cat', 'cow', 1))


def enter_own_folder(tmp_path):
    os.chdir(tmp_path / os.environ['NODE_RANK'])


@pytest.mark.parametrize('streaming', [False, True])
def test_nodes_with_different_copies_are_named(chat, tmp_path, streaming):
    flags = {**chat, 'dataset': 'data.jsonl', 'streaming': streaming}
    run = partial(prepare, flags, tmp_path, partial(enter_own_folder, tmp_path), nodes=2)
    write_copies(tmp_path, edit=False)
    run().succeeded()

    write_copies(tmp_path, edit=True)
    unpatched = run(env=without('dataset-once')).succeeded()
    assert unpatched.results[0] != unpatched.results[1]
    for error in run().errors:
        assert 'The nodes hold different data.\n  node 0 (' in error
        assert '\n  node 1 (' in error


@needs_mounts
def test_different_copies_of_a_cached_dataset_at_one_path_are_named(chat, tmp_path):
    write_copies(tmp_path, edit=True)
    for node in '01':
        in_process(export_cached, {**chat, 'dataset': tmp_path / node / 'data.jsonl'}, tmp_path / f'cached{node}')
    shutil.copytree(tmp_path / 'cached0', tmp_path / 'same', copy_function=shutil.copy)
    flags = {**chat, 'dataset': None, 'cached_dataset': tmp_path / 'cached0/train'}

    def run(copy):
        own_copy = partial(on_node_1, mount_privately, tmp_path / 'cached0', '--bind', tmp_path / copy)
        return prepare(flags, tmp_path, own_copy, nodes=2)

    run('same').succeeded()
    assert all('The nodes hold different data' in error for error in run('cached1').errors)


def rename_together(folder):
    """Make both leaders find `dataset_infos.json` before either of them renames it."""
    rename = os.rename

    def racing(source, destination):
        if str(source).endswith('dataset_infos.json'):
            wait_until(lambda: len(sign_in(folder)) == 2)
        rename(source, destination)

    os.rename = racing


def test_two_leaders_can_share_a_dataset_folder(chat, tmp_path):
    folder = datasets.write_jsonl(tmp_path / 'chat/train.jsonl', datasets.chat_rows(8)).parent
    (folder / 'dataset_infos.json').write_text('{}')
    setup = partial(rename_together, tmp_path / 'renaming')
    prepare({**chat, 'dataset': folder}, tmp_path, setup, nodes=2, node_env={1: caches(tmp_path / '1')}).succeeded()
    assert len(signed_in(tmp_path / 'renaming')) == 2
