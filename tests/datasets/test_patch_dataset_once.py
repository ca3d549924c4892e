"""dataset-once: only a leader prepares the data, and its followers get the same rows without taking a lock."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.harness import datasets, long, release_folder
from tests.harness.preparing import OWN_READING, caches, new_pipeline, prepare, sign_in, signed_in
from tests.harness.ranks import in_process
from tests.harness.releases import where_known
from tests.harness.training import OFFLINE, as_unpatched, train, without
from tests.harness.waiting import wait_until

UNPATCHED = without('dataset-once', 'dataset-cache', *OWN_READING)
TWO_NODES = {'nodes': 2, 'ranks': 2}


def race_to_create_the_lock(folder):
    """Simulate a file system on which the loser of a race to create a file gets EEXIST, and force that race.

    Upstream lets the second rank of each node go last, together. Each waits here until both have found no lock file.
    """
    import filelock

    real_open = os.open

    def racing_open(path, flags, *args, **kwargs):
        if not (str(path).endswith('_builder.lock') and flags & os.O_CREAT and os.environ['LOCAL_RANK'] == '1'):
            return real_open(path, flags, *args, **kwargs)
        assert not os.path.exists(path)
        wait_until(lambda: len(sign_in(folder / 'looked')) == 2)
        try:
            return real_open(path, flags | os.O_EXCL, *args, **kwargs)
        finally:
            wait_until(lambda: len(sign_in(folder / 'tried')) == 2)

    os.open = racing_open
    return lambda: filelock.__version__


def test_the_reported_crash(chat, tmp_path):
    """Unpatched ms-swift fails with `FileExistsError` on the cache's lock. With the patch, no follower opens it."""
    options = {**TWO_NODES, 'import_path': [release_folder('filelock==3.25.0')]}
    race = partial(race_to_create_the_lock, tmp_path)

    environments = {'every-patch': {}, 'this-one-alone': without('dataset-cache', *OWN_READING)}
    for name, env in environments.items():
        patched = prepare(chat, tmp_path / name, race, env=env, **options).succeeded()
        assert {result['report'] for result in patched.results} == {'3.25.0'}
    assert signed_in(tmp_path / 'looked') == []

    unpatched = prepare(chat, tmp_path / 'unpatched', race, env=UNPATCHED, **options)
    unpatched_errors = [error for error in unpatched.errors if error]
    assert any('FileExistsError' in error and '_builder.lock' in error for error in unpatched_errors)


def watch_locks_writes_and_maps():
    """Record whether this rank takes a lock, writes a file or preprocesses rows. Return a function that reports it."""
    import datasets

    events = []

    def audit(event, args):
        if event == 'open' and isinstance(args[0], (str, Path)) and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            events.append('lock' if str(args[0]).endswith('.lock') else 'write')
        elif event in ('os.rename', 'os.remove', 'os.utime') or (event == 'os.mkdir' and not os.path.exists(args[0])):
            events.append('write')
        elif event == 'fcntl.flock':
            events.append('lock')

    real_map = datasets.Dataset.map

    def recording_map(*args, **kwargs):
        events.append('map')
        return real_map(*args, **kwargs)

    datasets.Dataset.map = recording_map
    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    return lambda: set(events)


def export_cached(flags, folder):
    """Run `swift export --to_cached_dataset true` into `folder`."""
    from swift.pipelines import export_main

    from tests.harness.training import argv

    del os.environ['RANK'], os.environ['LOCAL_RANK']
    export_main(argv({**flags, 'use_hf': True, 'to_cached_dataset': True, 'output_dir': folder}))


def download_to_cache(folder, cache):
    """Put the folder's rows into the cache as the hub dataset acme/chat, so that `datasets` finds it offline."""
    import datasets

    datasets.load_dataset(str(folder), cache_dir=str(cache))
    (cache / 'chat').rename(cache / 'acme___chat')


@pytest.fixture
def job_flags(request, chat, data, tiny, tmp_path):
    """Return the flags of the kind of job that the test's parameter names."""
    rows = datasets.chat_rows(40)
    folder = datasets.write_jsonl(tmp_path / 'chat/train.jsonl', rows).parent
    split = {'split_dataset_ratio': 0.2}
    trainer = {'use_cpu': True, 'ddp_backend': 'gloo', 'torch_dtype': 'float32', 'bf16': False, 'fp16': False}
    preferences = {'rlhf_type': 'dpo', 'dataset': data['preferences']}
    kto = datasets.write_jsonl(tmp_path / 'kto.jsonl', [{**row, 'label': i % 2 == 0} for i, row in enumerate(rows)])
    if request.param == 'cached':
        in_process(export_cached, chat, tmp_path / 'cached')
    if request.param == 'hub':
        for name in ('patched', 'unpatched'):
            in_process(download_to_cache, folder, caches(tmp_path / name)['HF_DATASETS_CACHE'])
    flags_by_job = {
        'file': {**split, 'dataset_num_proc': 2},
        'folder': {'dataset': folder, 'val_dataset': f'{data["chat"]}#7'},
        'hub': {'dataset': 'acme/chat', **split},
        'packing': {'packing': True, **where_known(dataloader_multiprocessing_context='fork'), **split},
        'grouped': {'group_by_length': True, 'padding_free': False},
        'lazy': {'lazy_tokenize': True, **split},
        'cached': {'cached_dataset': f'{tmp_path}/cached/train#25', 'dataset': f'{data["chat"]}#5'},
        'streaming': {'streaming': True, 'train_iters': 1},
        'pt': {'command': 'megatron pt', 'truncation_strategy': 'split', 'max_length': 16},
        'dpo': {**preferences, **split},
        'kto': {'rlhf_type': 'kto', 'dataset': kto},
        'swift-sft': {'command': 'swift sft', **trainer, **split},
        'swift-rlhf': {'command': 'swift rlhf', **trainer, **preferences},
    }
    return {**chat, **flags_by_job[request.param]}


JOBS = ['file', 'packing', 'streaming', 'dpo']
JOBS += map(long, ['folder', 'hub', 'grouped', 'lazy', 'cached', 'pt', 'kto', 'swift-sft', 'swift-rlhf'])


@pytest.mark.parametrize('job_flags', JOBS, indirect=True)
def test_followers_get_the_unpatched_rows_with_no_lock_write_or_preprocessing(job_flags, tmp_path):
    unpatched = prepare(job_flags, tmp_path / 'unpatched', watch_locks_writes_and_maps, env=UNPATCHED, nodes=2)
    unpatched.succeeded()
    assert 'lock' in unpatched.results[1]['report']
    expected = unpatched.results[0]['rows']
    assert expected[0][0][0]

    patched = prepare(job_flags, tmp_path / 'patched', watch_locks_writes_and_maps, **TWO_NODES).succeeded()
    assert [result['rows'] for result in patched.results] == [expected] * 4
    assert 'write' in patched.results[0]['report']
    assert [result['report'] for result in patched.results[1:]] == [set()] * 3


def test_the_losses_and_the_saved_split_equal_the_unpatched_ones(sft, tmp_path):
    flags = {**sft, 'dataset_shuffle': True, 'train_dataloader_shuffle': True, 'split_dataset_ratio': 0.2}
    unpatched = train(flags, tmp_path / 'unpatched', nodes=2, env=as_unpatched())
    patched = train(flags, tmp_path / 'patched', nodes=2)
    assert patched.losses == unpatched.losses
    saved_split = (patched.output_dir / 'val_dataset.jsonl').read_text()
    assert saved_split == (unpatched.output_dir / 'val_dataset.jsonl').read_text()


def prepare_twice(flags):
    return [len(new_pipeline(flags)._prepare_dataset()[0]) for _ in range(2)]


def test_a_program_can_prepare_more_than_once(chat, tmp_path):
    flags = {**OFFLINE, **chat, 'output_dir': tmp_path}
    assert in_process(prepare_twice, flags, nodes=2, env=caches(tmp_path)) == [40, 40]
