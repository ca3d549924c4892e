import contextlib
import io
import json
import subprocess

from swift_guard.cli.main import main
from tests.harness import checking, datasets
from tests.harness.nodes import BIN
from tests.harness.preparing import caches, prepare
from tests.harness.ranks import in_process
from tests.harness.reading import chats
from tests.harness.training import OFFLINE, argv


def swift_guard(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        main(list(words))
    return out.getvalue()


def test_data_is_prepared_ahead_with_no_settings_and_the_job_reuses_it(chat, tmp_path, monkeypatch):
    rows = chats([('Hi', 'Hello\x1b[2J'), ('Hi there', 'x' * 300), ('Hi again', 'Hello\x1b[2J')])
    flags = {**chat, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows), 'max_length': 256, 'lr': 0.1}
    for name, folder in caches(tmp_path).items():
        monkeypatch.setenv(name, str(folder))
    result = subprocess.run([BIN / 'swift-guard', 'data', *argv({**OFFLINE, **flags})], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in ('Kept: 2 training', '1  It is longer than --max_length', '█', r'⟦Hello\x1b[2J<|im_end|>'):
        assert text in result.stdout
    assert 'Reusing the tokens of 2 rows' in prepare(flags, tmp_path).succeeded().output

    listing = json.loads(in_process(swift_guard, 'cache', '--json', env=caches(tmp_path)))
    assert sorted((entry['kind'], entry['rows']) for entry in listing['entries']) == [('rows', 3), ('tokens', 2)]
    assert 'cleared from' in in_process(swift_guard, 'cache', '--clear', env=caches(tmp_path))
    assert not list(tmp_path.rglob('*.arrow'))


def test_dpo_data_and_mistakes(dpo, tmp_path):
    flags = {**dpo, 'output_dir': tmp_path}
    assert 'Its rejected answer' in in_process(swift_guard, 'data', *argv(flags), env=caches(tmp_path))
    assert 'Did you mean --dataset?' in in_process(swift_guard, 'data', '--model', 'm', '--datset', 'd')


def test_tokens_are_counted_and_duplicates_across_the_split_are_found(chat, tmp_path):
    rows = chats([('Hi', 'Hello'), ('Hi there', 'Good day'), ('Bye', 'So long')])
    files = {'dataset': rows, 'val_dataset': [rows[1], *chats([('Hi there', 'Good night')])]}
    flags = {**OFFLINE, **chat, 'system': 'S'}
    flags.update({name: datasets.write_jsonl(tmp_path / f'{name}.jsonl', each) for name, each in files.items()})

    def overview(**changes):
        code, output = checking.swift_guard('data', '--json', *argv({**flags, **changes}), env=caches(tmp_path))
        assert code == 0
        return json.loads(output)

    found = overview()
    answers, questions = len('HelloGood daySo long'), len('HiHi thereBye')
    around = len('<system\nS>\n<user\n>\n<assistant\n>\n')  # a token for each byte and each marker
    assert found['tokens'] == {'total': answers + questions + 3 * around, 'supervised': answers + 3 * 2, 'exact': True}
    assert found['validation_rows_in_training'] == 1
    repeated = datasets.write_jsonl(tmp_path / 'repeated.jsonl', rows[:2] * 10)
    split = overview(dataset=repeated, val_dataset=None, split_dataset_ratio=0.2)
    assert (split['validation_rows'], split['validation_rows_in_training']) == (4, 4)
