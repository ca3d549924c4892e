import os
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.harness import datasets, long, release_folder
from tests.harness.preparing import OWN_READING, caches, new_pipeline, prepare, sign_in, signed_in
from tests.harness.ranks import in_process
from tests.harness.releases import where_known
from tests.harness.training import OFFLINE, as_stock, train, without
from tests.harness.waiting import wait_until

STOCK = without('dataset-once', 'dataset-cache', *OWN_READING)
TWO_NODES = {'nodes': 2, 'ranks': 2}


def race_to_create_the_lock(meeting_place):
    """A file system on which the loser of a race to create a file gets EEXIST, and a race that always happens.

    Upstream lets the second rank of each node go last, together. Each waits here until both have found no lock file.
    """
    import filelock

    real_open = os.open

    def racing_open(path, flags, *args, **kwargs):
        if not (str(path).endswith('_builder.lock') and flags & os.O_CREAT and os.environ['LOCAL_RANK'] == '1'):
            return real_open(path, flags, *args, **kwargs)
        assert not os.path.exists(path)
        wait_until(lambda: len(sign_in(meeting_place / 'looked')) == 2)
        try:
            return real_open(path, flags | os.O_EXCL, *args, **kwargs)
        finally:
            wait_until(lambda: len(sign_in(meeting_place / 'tried')) == 2)

    os.open = racing_open
    return lambda: filelock.__version__


def test_the_reported_crash(chat, tmp_path):
    options = {**TWO_NODES, 'import_path': [release_folder('filelock==3.25.0')]}
    race = partial(race_to_create_the_lock, tmp_path)

    for name, env in {'every-patch': {}, 'this-one-alone': without('dataset-cache', *OWN_READING)}.items():
        patched = prepare(chat, tmp_path / name, race, env=env, **options).succeeded()
        assert {result['report'] for result in patched.results} == {'3.25.0'}
    assert signed_in(tmp_path / 'looked') == []

    stock = prepare(chat, tmp_path / 'stock', race, env=STOCK, **options)
    assert any('FileExistsError' in error and '_builder.lock' in error for error in filter(None, stock.errors))


def watch_locks_writes_and_maps():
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
    datasets.Dataset.map = lambda *args, **kwargs: events.append('map') or real_map(*args, **kwargs)
    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    return lambda: set(events)


def export_cached(flags, folder):
    from swift.pipelines import export_main

    from tests.harness.training import argv

    del os.environ['RANK'], os.environ['LOCAL_RANK']
    export_main(argv({**flags, 'use_hf': True, 'to_cached_dataset': True, 'output_dir': folder}))


def download_to_cache(folder, cache):
    """The layout in which `datasets` keeps the hub dataset acme/chat, where it finds it again offline."""
    import datasets

    datasets.load_dataset(str(folder), cache_dir=str(cache))
    (cache / 'chat').rename(cache / 'acme___chat')


@pytest.fixture
def job_flags(request, chat, data, tiny, tmp_path):
    rows = datasets.chat_rows(40)
    folder = datasets.write_jsonl(tmp_path / 'chat/train.jsonl', rows).parent
    split = {'split_dataset_ratio': 0.2}
    trainer = {'use_cpu': True, 'ddp_backend': 'gloo', 'torch_dtype': 'float32', 'bf16': False, 'fp16': False}
    preferences = {'rlhf_type': 'dpo', 'dataset': data['preferences']}
    kto = datasets.write_jsonl(tmp_path / 'kto.jsonl', [{**row, 'label': i % 2 == 0} for i, row in enumerate(rows)])
    if request.param == 'cached':
        in_process(export_cached, chat, tmp_path / 'cached')
    if request.param == 'hub':
        for name in ('patched', 'stock'):
            in_process(download_to_cache, folder, caches(tmp_path / name)['HF_DATASETS_CACHE'])
    return {
        **chat,
        **{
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
        }[request.param],
    }


JOBS = ['file', 'packing', 'streaming', 'dpo']
JOBS += map(long, ['folder', 'hub', 'grouped', 'lazy', 'cached', 'pt', 'kto', 'swift-sft', 'swift-rlhf'])


@pytest.mark.parametrize('job_flags', JOBS, indirect=True)
def test_followers_get_stocks_rows_with_no_lock_write_or_preprocessing(job_flags, tmp_path):
    stock = prepare(job_flags, tmp_path / 'stock', watch_locks_writes_and_maps, env=STOCK, nodes=2).succeeded()
    assert 'lock' in stock.results[1]['report']
    expected = stock.results[0]['rows']
    assert expected[0][0][0]

    patched = prepare(job_flags, tmp_path / 'patched', watch_locks_writes_and_maps, **TWO_NODES).succeeded()
    assert [result['rows'] for result in patched.results] == [expected] * 4
    assert 'write' in patched.results[0]['report']
    assert [result['report'] for result in patched.results[1:]] == [set()] * 3


def test_the_losses_and_the_saved_split_equal_stocks(sft, tmp_path):
    flags = {**sft, 'dataset_shuffle': True, 'train_dataloader_shuffle': True, 'split_dataset_ratio': 0.2}
    stock = train(flags, tmp_path / 'stock', nodes=2, env=as_stock())
    patched = train(flags, tmp_path / 'patched', nodes=2)
    assert patched.losses == stock.losses
    assert len({(run.output_dir / 'val_dataset.jsonl').read_text() for run in (stock, patched)}) == 1


def prepare_twice(flags):
    return [len(new_pipeline(flags)._prepare_dataset()[0]) for _ in range(2)]


def test_a_program_can_prepare_more_than_once(chat, tmp_path):
    flags = {**OFFLINE, **chat, 'output_dir': tmp_path}
    assert in_process(prepare_twice, flags, nodes=2, env=caches(tmp_path)) == [40, 40]
