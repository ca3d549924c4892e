"""However a table is saved, the reader either reads it exactly or refuses it. The random cases are seeded."""

import copy
import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.harness.ranks import in_process
from tests.harness.reading import chats, load

AWKWARD = [
    '007',
    '1.50',
    '1e5',
    'true',
    'null',
    'NaN',
    '2024-01-01',
    '"',
    ',',
    ';',
    '\t',
    '|',
    '\n',
    '\r\n',
    ' ',
    '{',
    '\\',
]
SENTENCES = {
    'gb18030': '今天天气怎么样，这是一只猫。',
    'big5': '今天天氣怎麼樣，這是一隻貓。',
    'shift_jis': '今日はとても良い天気ですね。',
    'euc_jp': '今日はとても良い天気ですね。',
    'euc_kr': '오늘 날씨가 정말 좋네요.',
    'cp1251': 'Сегодня очень хорошая погода',
    'cp1252': 'Les élèves goûtent la crème brûlée',
}
UNICODE = ['utf-8', 'utf-8-sig', 'utf-16', 'utf-16-le', 'utf-16-be', 'utf-32']
SPEAKER_KEYS = st.sampled_from([('role', 'content'), ('from', 'value'), ('Role', 'content')])
SEEDED = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def spelt(*names):
    """Draw one of these column names, in any case and with or without spaces around it."""
    cased = st.sampled_from([style(name) for name in names for style in (str.lower, str.upper, str.title)])
    return st.builds('{}{}{}'.format, st.sampled_from(['', ' ']), cased, st.sampled_from(['', ' ']))


def cells(*pieces):
    return st.lists(st.one_of(st.sampled_from(AWKWARD), *pieces), min_size=1, max_size=4).map(''.join).filter(str.strip)


@st.composite
def saved(draw, pairs):
    """Draw a way to save these pairs, and return (extension, text)."""
    keys = draw(spelt('query', 'question', 'prompt')), draw(spelt('response', 'answer', 'output'))
    extension = draw(st.sampled_from(['csv', 'tsv', 'jsonl', 'json']))
    end = draw(st.sampled_from(['\n', '\r\n']))
    if extension in ('csv', 'tsv'):
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        text = io.StringIO()
        writer = csv.writer(text, delimiter=draw(st.sampled_from(',;\t|')), quoting=quoting)
        title_rows = draw(st.sampled_from([[], [['Export', '']], [[]]]))
        empty_rows = draw(st.sampled_from([[], [['', '']]]))
        writer.writerows([*title_rows, keys, *pairs, *empty_rows])
        return extension, text.getvalue()
    rows = [draw(st.sampled_from([dict(zip(keys, pair, strict=True)), *chats([pair])])) for pair in pairs]
    if extension == 'jsonl':
        return extension, ''.join(json.dumps(row, ensure_ascii=False) + end for row in rows)
    document = draw(st.sampled_from([rows, {'data': rows}]))
    indent = draw(st.sampled_from([None, 2]))
    return extension, json.dumps(document, ensure_ascii=False, indent=indent).replace('\n', end)


def read_back(folder, data, pairs, encoding):
    """Save the pairs in a drawn format and load them. Return (the rows or the error, the log)."""
    extension, text = data.draw(saved(pairs))
    name = f'rows.{data.draw(st.sampled_from([extension, extension.upper()]))}'
    content = text.encode(encoding)
    if data.draw(st.booleans()):
        name += '.gz'
        content = gzip.compress(content)
    (folder / name).write_bytes(content)
    return load(folder / name)


def check_unicode(folder):
    from swift_guard.datasets.reading import json_records

    json_records._BLOCK_CHARACTERS = 7  # so that rows are cut at every kind of place
    cell = cells(st.text(st.characters(codec='utf-8', exclude_characters='\0'), max_size=6))

    @SEEDED
    @given(st.data(), st.lists(st.tuples(cell, cell), min_size=1, max_size=4), st.sampled_from(UNICODE))
    def check(data, pairs, encoding):
        assert read_back(folder, data, pairs, encoding)[0] == chats(pairs)

    check()


def check_legacy(folder):
    @SEEDED
    @given(st.data(), st.sampled_from(list(SENTENCES)), cells(), st.integers(0, 4), st.sampled_from([1, 8]))
    def check(data, encoding, question, start, sentences):
        pairs = [(question, SENTENCES[encoding][start:] * sentences)]
        rows, log = read_back(folder, data, pairs, encoding)
        if encoding == 'gb18030':
            assert rows == chats(pairs)
            assert SENTENCES[encoding][start:] in log
        elif isinstance(rows, str) or sentences > 1:  # refused, as a long text must be
            assert 'SWIFT_GUARD_ENCODING' in rows
        else:  # a few words can pass for Chinese, and then get a warning
            assert 'SWIFT_GUARD_ENCODING' in log

    check()


def compare_fast_path_with_standardiser():
    """Check that both give the same row for random records, and return how many took the fast path."""
    from swift_guard.datasets.reading.columns import Columns
    from swift_guard.datasets.reading.fast_path import FastPath
    from swift_guard.datasets.reading.standardiser import Standardiser

    texts = st.sampled_from(['a', 'b', 'c', '', '[]', 7, None])
    roles = st.sampled_from(['user', 'assistant', 'human', 'gpt', 'system', 'User', 'tool', 'nobody'])
    turn = st.builds(lambda keys, *values: dict(zip(keys, values, strict=True)), SPEAKER_KEYS, roles, texts)
    values = st.one_of(texts, texts, st.lists(turn, max_size=2))
    extras = 'id', 'system', 'Solution', 'solution', 'history', 'images', 'tools', 'chosen', 'text', 'user', 'note'
    layouts = ['messages'], ['conversations'], ['query', 'response'], ['problem', 'solution'], ['text'], ['Answer']
    layouts += ['instruction', 'input', 'output'], ['instruction', 'output'], ['user', 'assistant']
    keys = st.builds(list.__add__, st.sampled_from(layouts), st.lists(st.sampled_from(extras), max_size=2))
    rows = keys.flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names, values)))
    readers = [Columns(mapping) for mapping in ({}, {'note': 'system'}, {'id': 'input'}, {'text': 'channel'})]
    taken = []

    @settings(SEEDED, max_examples=3000)
    @given(rows, st.sampled_from(readers))
    def check(fields, columns):
        row = FastPath(columns).standardise(copy.deepcopy(fields))
        if row is not None:
            assert (row, '') == Standardiser(columns, pytest.fail).standardise(fields)
            taken.append(row)

    check()
    return len(taken)


def test_the_fast_path_changes_no_row():
    assert in_process(compare_fast_path_with_standardiser) > 200


def test_unicode_files_are_read_exactly(tmp_path):
    assert in_process(check_unicode, tmp_path) is None


def test_legacy_encodings_are_read_exactly_refused_or_shown(tmp_path):
    assert in_process(check_legacy, tmp_path) is None
