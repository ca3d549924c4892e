"""Rows that fail only when they are fetched are listed, by `swift-guard data` and by the job."""

import http.server
import json
import os
import sys
import threading

import pytest

from swift_guard import SwiftGuardError
from swift_guard.datasets import findings
from swift_guard.preflight import data as preflight_data
from swift_guard.run import file_names
from tests.harness import checking, datasets
from tests.harness.preparing import caches, prepare
from tests.harness.ranks import in_process
from tests.harness.reading import chats
from tests.harness.training import argv, train, without

OFF = without('dataset-reader', 'tokenise-once')
WORKERS = {'dataloader_num_workers': 2, 'dataloader_multiprocessing_context': 'fork'}


def with_images(paths):
    rows = chats((f'<image>Row {index}', 'An image.') for index in range(len(paths)))
    return [{**row, 'images': [str(path)]} for row, path in zip(rows, paths, strict=True)]


def listed(folder):
    """Return (line, reason, detail) for each row in the list of dropped rows."""
    path = folder / file_names.DROPPED_ROWS
    if not path.exists():
        return []
    rows = map(json.loads, path.read_text().splitlines())
    return sorted((row['line'], row['reason'], row['detail']) for row in rows)


def data(flags, folder, *options):
    """Run `swift-guard data`."""
    return checking.swift_guard('data', *options, *argv(flags), env=caches(folder))


@pytest.fixture
def image(tmp_path):
    return datasets.image_rows(1, tmp_path)[0]['images'][0]


@pytest.fixture
def three_missing(vision_sft, image, tmp_path):
    paths = [image, 'gone/2.png', image, image, 'gone/5.png', image, 'gone/7.png', image]
    return {**vision_sft, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', with_images(paths))}


MISSING = [(line, findings.MISSING_MEDIA, f'gone/{line}.png') for line in (2, 5, 7)]


def test_data_lists_missing_images(three_missing, tmp_path):
    _, output = data({**three_missing, 'output_dir': tmp_path / 'out'}, tmp_path)
    assert 'Kept: 5 training' in output
    assert 'Dropped: 3' in output
    for line, reason, path in MISSING:
        assert f"line {line}: {reason} ('{path}')" in output
    assert listed(tmp_path / 'out') == MISSING


def test_the_job_lists_missing_images_and_gets_the_same_samples(three_missing, tmp_path):
    unpatched = prepare(three_missing, tmp_path, env=OFF).succeeded()
    assert listed(tmp_path / 'out') == []
    patched = prepare(three_missing, tmp_path).succeeded()
    assert listed(tmp_path / 'out') == MISSING
    assert 'gone/7.png' in patched.output
    assert patched.results == unpatched.results


def error_of_data(words):
    with pytest.raises(SwiftGuardError) as raised:
        preflight_data.prepare(words)
    return str(raised.value)


def test_with_every_image_missing_the_error_names_the_paths_and_the_working_folder(vision_sft, tmp_path):
    rows = with_images([f'gone/{line}.png' for line in range(1, 5)])
    flags = {**vision_sft, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    assert 'max_length' in prepare(flags, tmp_path, env=OFF).errors[0]
    job_error = prepare(flags, tmp_path).errors[0]
    data_error = in_process(error_of_data, argv(flags), env=caches(tmp_path))
    for message in (job_error, data_error):
        assert 'gone/1.png' in message
        assert 'gone/4.png' in message
        assert f'working folder, {os.getcwd()}' in message
        assert 'max_length' not in message


def test_data_tells_the_kinds_apart_and_fetches_no_url(vision_sft, image, tmp_path):
    requests = []

    class Counting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (tmp_path / 'cut.png').write_bytes(b'not an image')
    server = http.server.HTTPServer(('127.0.0.1', 0), Counting)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    part = {'type': 'image', 'image': 'gone/part.png'}
    rows = [
        *with_images([f'http://127.0.0.1:{server.server_port}/a.png', image, tmp_path / 'cut.png']),
        {**chats([('<video>', 'A film.')])[0], 'videos': ['gone/a.mp4']},
        *chats([([part], 'An image.')]),
        {**chats([('<image>', 'x' * 999)])[0], 'images': [image]},
    ]
    flags = {**vision_sft, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    try:
        overview = json.loads(data(flags, tmp_path, '--json')[1])
    finally:
        server.shutdown()
        server.server_close()
    assert [(row['line'], row['reason']) for row in overview['first_dropped_rows']] == [
        (3, findings.UNREADABLE_MEDIA),
        (4, findings.MISSING_MEDIA),
        (5, findings.MISSING_MEDIA),
        (6, findings.TOO_LONG),
    ]
    assert overview['train_rows'] == 2
    assert overview['unchecked_rows'] == 1
    assert requests == []


def forbid_the_list_within_a_step():
    """Make a training step fail if it opens the list of dropped rows in the rank's own process."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    step = BaseMegatronTrainer.train_step
    stepping = []

    def audit(event, arguments):
        if event == 'open' and os.getpid() in stepping:
            assert not str(arguments[0]).endswith(file_names.DROPPED_ROWS)

    def watched_step(self, batches):
        stepping.append(os.getpid())
        result = step(self, batches)
        stepping.clear()
        return result

    sys.addaudithook(audit)
    BaseMegatronTrainer.train_step = watched_step


@pytest.mark.parametrize(
    'changes, ranks, env',
    [
        pytest.param({}, 1, {}, id='training-thread'),
        pytest.param(WORKERS, 1, {}, id='workers'),
        pytest.param({**WORKERS, 'tensor_model_parallel_size': 2}, 2, {}, id='two-ranks', marks=pytest.mark.long),
        pytest.param({}, 1, {'SWIFT_GUARD_PROFILE': 'correctness'}, id='correctness', marks=pytest.mark.long),
    ],
)
def test_rows_that_are_too_long_are_listed_once_and_the_losses_stay(sft, tmp_path, changes, ranks, env):
    rows = datasets.chat_rows(8)
    rows[2] = rows[5] = chats([('Hi', 'x' * 999)])[0]
    flags = {**sft, **changes, 'lazy_tokenize': True, 'global_batch_size': 8, 'train_iters': 2}
    flags['dataset'] = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    unpatched = train(flags, tmp_path / 'unpatched', ranks=ranks, env={**env, **OFF})
    patched = train(flags, tmp_path / 'patched', forbid_the_list_within_a_step, ranks=ranks, env=env)
    assert patched.losses == unpatched.losses
    assert listed(unpatched.output_dir) == []
    assert [row[:2] for row in listed(patched.output_dir)] == [(3, findings.TOO_LONG), (6, findings.TOO_LONG)]


@pytest.mark.long
def test_a_damaged_image_is_listed_by_a_worker(vision_sft, image, tmp_path):
    (tmp_path / 'cut.png').write_bytes(b'not an image')
    rows = with_images([image, image, tmp_path / 'cut.png', *[image] * 5])
    flags = {**vision_sft, **WORKERS, 'global_batch_size': 8, 'train_iters': 1}
    flags['dataset'] = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    patched = train(flags, tmp_path / 'patched')
    assert patched.losses == train(flags, tmp_path / 'unpatched', env=OFF).losses
    ((line, reason, detail),) = listed(patched.output_dir)
    assert (line, reason) == (3, findings.UNREADABLE_MEDIA)
    assert 'cut.png' in detail


@pytest.mark.long
def test_strict_names_the_line(three_missing, tmp_path):
    assert findings.MISSING_MEDIA in prepare({**three_missing, 'strict': True}, tmp_path).errors[0]


@pytest.mark.long
def test_intact_rows_are_not_listed_and_the_saved_split_has_no_extra_column(sft, tmp_path):
    flags = {**sft, 'lazy_tokenize': True, 'split_dataset_ratio': 0.2}
    prepare(flags, tmp_path).succeeded()
    assert listed(tmp_path / 'out') == []
    assert '_swift_guard_place' not in (tmp_path / 'out/val_dataset.jsonl').read_text()


@pytest.mark.long
def test_two_nodes_list_each_missing_image_once(three_missing, tmp_path):
    flags = {**three_missing, **WORKERS, 'global_batch_size': 8, 'train_iters': 1}
    run = train(flags, tmp_path / 'out', nodes=2)
    assert run.losses == train(flags, tmp_path / 'unpatched', nodes=2, env=OFF).losses
    assert listed(run.output_dir) == MISSING
