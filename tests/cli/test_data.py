"""`swift-guard data` prepares a job's datasets ahead of the job, and describes them."""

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
    """Run the command in this process, and return its stdout and stderr together."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        main(list(words))
    return output.getvalue()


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


def test_dpo_data_shows_both_responses(dpo, tmp_path):
    flags = {**dpo, 'output_dir': tmp_path}
    output = in_process(swift_guard, 'data', *argv(flags), env=caches(tmp_path))
    assert 'The chosen response of a pair' in output
    assert 'The rejected response of that pair' in output


def test_a_misspelled_flag_gets_a_suggestion():
    assert 'Did you mean --dataset?' in in_process(swift_guard, 'data', '--model', 'm', '--datset', 'd')


def test_tokens_are_counted_and_duplicates_across_the_split_are_found(chat, tmp_path):
    rows = chats([('Hi', 'Hello'), ('Hi there', 'Good day'), ('Bye', 'So long')])
    validation_rows = [rows[1], *chats([('Hi there', 'Good night')])]
    flags = {
        **OFFLINE,
        **chat,
        'system': 'S',
        'dataset': datasets.write_jsonl(tmp_path / 'dataset.jsonl', rows),
        'val_dataset': datasets.write_jsonl(tmp_path / 'val_dataset.jsonl', validation_rows),
    }

    def data_report(**changes):
        code, output = checking.swift_guard('data', '--json', *argv({**flags, **changes}), env=caches(tmp_path))
        assert code == 0
        return json.loads(output)

    # The tokenizer has one token for each byte, and one for each marker of the template.
    response_tokens = len('HelloGood daySo long')
    query_tokens = len('HiHi thereBye')
    template_tokens_per_row = len('<system\nS>\n<user\n>\n<assistant\n>\n')
    result = data_report()
    assert result['tokens'] == {
        'total': response_tokens + query_tokens + 3 * template_tokens_per_row,
        'supervised': response_tokens + 3 * 2,
        'exact': True,
    }
    assert result['validation_rows_in_training'] == 1

    repeated = datasets.write_jsonl(tmp_path / 'repeated.jsonl', rows[:2] * 10)
    split = data_report(dataset=repeated, val_dataset=None, split_dataset_ratio=0.2)
    assert split['validation_rows'] == 4
    assert split['validation_rows_in_training'] == 4
