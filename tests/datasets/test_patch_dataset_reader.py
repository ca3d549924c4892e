"""dataset-reader: local files are read as they are written, or refused with their cause and their line."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pytest

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.datasets import upstream_columns
from swift_guard.datasets.patch_dataset_reader import PATCH
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.reading import chats, load, load_files
from tests.harness.training import train, without

OFF = without('dataset-reader')
PAIRS = [('Which river, then?', 'The "Rhine".'), ('这本书在说什么？', '一只猫的生活。'), ('Code', '007')]
NUMBERS = [('a', '007'), ('b', '1.50'), ('c', '4')]
ROWS = chats(PAIRS)


def jsonl(rows):
    return ''.join(json.dumps(row, ensure_ascii=False) + '\n' for row in rows)


def keyed(question, answer, /, **others):
    """Return PAIRS as rows with these column names."""
    return [{question: q, answer: a, **others} for q, a in PAIRS]


def table(header='query,response', separator=',', end=''):
    """Return PAIRS as CSV text, with every cell quoted and `end` after each row."""
    text = f'{header}\n'
    for pair in PAIRS:
        cells = ['"' + cell.replace('"', '""') + '"' for cell in pair]
        text += f'{separator.join(cells)}{end}\n'
    return text


def zipped(*contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, 'w') as archive:
        for index, content in enumerate(contents):
            archive.writestr(f'{index}.jsonl', content)
    return buffer.getvalue()


def faults_in_data(path, **flags):
    """Return the names of this patch's wrong results in a job that trains on the file."""
    job = JobFacts({'dataset': [str(path)], **flags}, Releases())
    return {declared.name for declared in PATCH.wrong_results if declared.detect(job)}


def sharegpt(question, answer):
    return {'conversations': [{'from': 'human', 'value': question}, {'from': 'gpt', 'value': answer}]}


LINES = jsonl(ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=1)
MISREAD = {
    'gbk.json': ARRAY.encode('gbk'),
    'gbk.jsonl': LINES.encode('gbk'),
    'bom.json': ARRAY.encode('utf-8-sig'),
    'wide.jsonl': LINES.encode('utf-16'),
    'wide.csv': table().encode('utf-16'),
    'space.csv': table('query, response'),
    'trailing.csv': table(end=','),
    'empty-rows.csv': table() + ',\n\n,\n',
    'semicolon.csv': table('query;response', ';'),
    'tabs.tsv': table('query\tresponse', '\t'),
    'title.csv': table('My data,\nquery,response'),
    'speakers.csv': table('User,Assistant'),
    'roles.jsonl': LINES.replace('"user"', '"User "'),
    'wrapped.json': json.dumps({'version': 2, 'data': keyed('instruction', 'output', input='')}),
    'mixed.jsonl': jsonl([ROWS[0], sharegpt(*PAIRS[1]), keyed('query', 'response')[2]]),
    'answer-and-text.jsonl': jsonl(keyed('question', 'answer', text='both')),
    'upper.JSONL': LINES,
    'other.ndjson': LINES,
    'no-extension': LINES,
    'name[1].jsonl': LINES,
    'a.jsonl.gz': gzip.compress(LINES.encode()),
    'a.csv.bz2': bz2.compress(table().encode()),
    'a.json.xz': lzma.compress(ARRAY.encode('utf-16')),
    'a.zip': zipped(LINES),
}
RETYPED = {
    'numbers.csv': 'query,response\na,007\nb,1.50\nc,4\n',
    'numbers.jsonl': '{"query":"a","response":"007"}\n{"query":"b","response":1.50}\n{"query":"c","response":4}\n',
    'contents.jsonl': jsonl(chats([*NUMBERS[:2], ('c', 4)])),
}
PAIRED = {
    'strings.jsonl': jsonl(keyed('prompt', 'chosen', rejected='No.')),
    'dialogues.jsonl': jsonl(
        {'prompt': q, 'chosen': chats([(q, a)])[0]['messages'], 'rejected': chats([(q, 'No.')])[0]['messages']}
        for q, a in PAIRS
    ),
    'turns.jsonl': jsonl(
        {
            'prompt': row['messages'][:1],
            'chosen': row['messages'][1:],
            'rejected': [{'role': 'assistant', 'content': 'No.'}],
        }
        for row in ROWS
    ),
    'sharegpt.jsonl': jsonl(
        {
            'conversations': [{'from': 'human', 'value': q}],
            'chosen': {'from': 'gpt', 'value': a},
            'rejected': {'from': 'gpt', 'value': 'No.'},
        }
        for q, a in PAIRS
    ),
}


@pytest.mark.parametrize(
    'files, expected',
    [
        (MISREAD, ROWS),
        (RETYPED, chats(NUMBERS)),
        ({'dates.jsonl': jsonl([{'query': 'When?', 'response': '2024-01-01'}])}, chats([('When?', '2024-01-01')])),
        (PAIRED, [{**row, 'rejected_response': 'No.'} for row in ROWS]),
    ],
    ids=['misread', 'retyped', 'dates', 'preferences'],
)
def test_files_that_unpatched_ms_swift_gets_wrong(tmp_path, files, expected):
    unpatched = load_files(files, tmp_path, OFF)
    assert [name for name, (rows, _) in unpatched.items() if rows == expected] == []
    # The audit finds each file that is loaded without an error. Empty rows only add samples that teach nothing.
    silently_wrong = {name for name, (rows, _) in unpatched.items() if isinstance(rows, list)} - {'empty-rows.csv'}
    assert {name for name in silently_wrong if not faults_in_data(tmp_path / name)} == set()
    assert {name: rows for name, (rows, _) in load_files(files, tmp_path).items()} == dict.fromkeys(files, expected)


def test_files_that_unpatched_ms_swift_gets_right_stay_the_same(tmp_path):
    many = [
        {**row, 'id': n, 'score': n / 4, 'tags': ['x'] * n, 'meta': {'a': str(n)}} for n, row in enumerate(ROWS * 4)
    ]
    tools = [{'type': 'function', 'function': {'name': 'f', 'parameters': {}}}]
    call = [{'role': 'tool_call', 'content': '{"name": "f"}'}, {'role': 'tool', 'content': '1'}]
    files = {
        'extras.jsonl': jsonl(many),
        'array.json': json.dumps(many),
        'alpaca.jsonl': jsonl(keyed('instruction', 'output', input='Mind', text='all', system='Be kind') * 2),
        'history.jsonl': jsonl(keyed('query', 'response', history=[['Hi', 'Hello']], label=True)),
        'rewards.jsonl': jsonl(keyed('problem', 'solution', answer='x')),
        'solution.jsonl': jsonl(keyed('problem', 'solution')),
        'prompts.jsonl': jsonl({'query': q} for q, _ in PAIRS),
        'dpo.jsonl': jsonl({**row, 'rejected_response': 'No.'} for row in ROWS),
        'media.jsonl': jsonl([{**ROWS[0], 'image': 'a.png'}, ROWS[1], {**ROWS[2], 'image': 'b.png'}]),
        'tools.jsonl': jsonl(
            {'messages': [row['messages'][0], *call, row['messages'][1]], 'tools': tools} for row in ROWS
        ),
        'typed.csv': ',query,response,label,margin,good\n0,a,b,1,0.5,True\n1,c,"d\ne",0,2,False\n2,f,g,1,1,True\n',
        'plain.txt': 'One line\r\nAnother, "quoted"\nA third\n',
    }
    for remove_unused in (True, False):
        options = {'remove_unused_columns': remove_unused, 'split_dataset_ratio': 0.3, 'shuffle': True}
        unpatched = load_files(files, tmp_path, OFF, **options)
        patched = load_files(files, tmp_path, **options)
        for name in files:
            assert isinstance(unpatched[name][0], list), unpatched[name]
            assert patched[name][0] == unpatched[name][0], name
    # `rewards.jsonl` is meant for GRPO. In SFT, neither of its two response columns would be trained on.
    assert [name for name in files if faults_in_data(tmp_path / name)] == ['rewards.jsonl']
    assert faults_in_data(tmp_path / 'rewards.jsonl', rlhf_type='grpo') == set()


def test_a_key_that_first_appears_after_10_mb(tmp_path):
    late = {
        'messages': [ROWS[0]['messages'][0], {**ROWS[0]['messages'][1], 'loss': False}],
        'system': 'S',
        'channel': 'c',
    }
    files = {'late.jsonl': jsonl([*chats([('q' * 10_000, 'a')] * 1100), late])}
    assert 'Error' in load_files(files, tmp_path, OFF)['late.jsonl'][0]
    rows, _ = load_files(files, tmp_path)['late.jsonl']
    assert len(rows) == 1101
    assert rows[-1] == {'messages': [{'role': 'system', 'content': 'S'}, *late['messages']], 'channel': 'c'}


def test_nothing_is_dropped_or_ignored_without_a_warning(tmp_path):
    two = keyed('query', 'response')[:2]
    pairs = keyed('query', 'response', rejected_response='No.')
    # A file's name -> (its content, the number of rows that are kept, words of the warning).
    cases = {
        'no-content.jsonl': (jsonl(chats([*PAIRS[:2], ('q', None)])), 2, 'A message has no content (line 3)'),
        'no-query.jsonl': (jsonl([*two, {'query': None, 'response': 'a'}]), 2, 'It has no question (line 3)'),
        'no-answer.jsonl': (jsonl([*two, {'query': 'q', 'response': None}]), 3, 'It has no answer (line 3)'),
        'short.csv': ('query,response\na,"b\nc"\nd', 2, 'It has no answer (line 4)'),
        'no-rejected.jsonl': (
            jsonl([pairs[0], {**pairs[1], 'rejected_response': None}]),
            1,
            'rejected answer (line 2)',
        ),
        'half.jsonl': (LINES + '{"text": "\\ud83d"}', 3, 'half of a character'),
        'context.jsonl': (jsonl(keyed('instruction', 'response', context='x')), 3, 'not trained on: context'),
        'json.txt': (LINES, 3, 'looks like JSON'),
    }
    for _ in ('parsed', 'cached'):
        results = load_files({name: case[0] for name, case in cases.items()}, tmp_path)
        for name, (_, count, message) in cases.items():
            rows, log = results[name]
            assert len(rows) == count, name
            assert message in log, name
    strict = load_files({'no-query.jsonl': cases['no-query.jsonl'][0]}, tmp_path, strict=True)
    assert 'no-query.jsonl, line 3: It has no question' in strict['no-query.jsonl'][0]


def test_bad_files_are_refused_with_their_cause(tmp_path):
    cases = {
        'cut.jsonl': (LINES[:-9], 'cut.jsonl, line 3: Invalid JSON'),
        'cut.json': (ARRAY[:-40], 'cut.json, line 26: Invalid JSON'),
        'open.json': (ARRAY[:-1], 'but the file ends'),
        'twice.jsonl': ('{"query": "a", "query": "b"}', "line 1: The key 'query' occurs twice"),
        'deep.jsonl': ('{"text": ' + '[' * 100_000, 'nested more than 64 levels deep'),
        'long.jsonl.gz': (gzip.compress(b'{"text": "' + b'x' * (65 << 20), 1), 'line 1: A row is over 64 Mi'),
        'conflicts.jsonl': (jsonl(keyed('prompt', 'response', question='x')), "'prompt' and 'question' could each"),
        'splits.json': (json.dumps({'train': ROWS, 'test': ROWS}), 'rows under each of train, test'),
        'cells.csv': ('query,response\na,b\nc,d,e\n', 'line 3: The row has 3 cells'),
        'quote.csv': ('query,response\na,b\nc,"d\n', 'line 3: Invalid quoting'),
        'unknown.csv': ('x,y\na,b\n', 'None of its columns (x, y)'),
        'empty.jsonl': ('\n', 'no usable row: it is empty'),
        'latin.csv': ('query,response\na,b\nÉté,crèmes\n'.encode('cp1252'), 'line 3: The text is not UTF-8'),
        'cut.jsonl.gz': (gzip.compress(LINES.encode())[:-20], 'damaged or cut short'),
        'cut.jsonl.xz': (lzma.compress(LINES.encode())[:40] + bytes(99), 'damaged or cut short'),
        'cut.jsonl.zst': (b'(\xb5/\xfd' + bytes(range(99)), 'damaged or cut short'),
        'bits.jsonl.gz': (gzip.compress(LINES.encode())[:12] + bytes(range(99, 0, -1)), 'damaged or cut short'),
        'two.zip': (zipped(LINES, LINES), 'holds 2 files'),
    }
    for name, (error, _) in load_files({name: case[0] for name, case in cases.items()}, tmp_path).items():
        assert cases[name][1] in error


def test_a_setting_names_the_encoding_of_what_is_not_unicode(tmp_path):
    pair = ('Été', 'crèmes')
    files = {f'{name}.csv': 'query,response\nÉté,crèmes\n'.encode(name) for name in ('cp1252', 'utf-8', 'utf-16')}
    loaded = load_files(files, tmp_path, env={'SWIFT_GUARD_ENCODING': 'cp1252'})
    assert list(loaded.values()) == [(chats([pair]), '')] * 3


def test_the_content_decides_how_a_file_is_opened(tmp_path):
    late = [('a', 'b')] * 40_000 + [('问题', '这是答案')]
    chinese = [('问', '今天天气怎么样，这是一只猫。' * 200)]
    files = {'plain.jsonl.gz': LINES, 'packed.jsonl': gzip.compress(LINES.encode()), 'other.jsonl.xz': zipped(LINES)}
    files['late.jsonl'] = jsonl([{'query': q, 'response': a} for q, a in late]).encode('gb18030')
    files['unmarked.jsonl'] = jsonl(chats(chinese)).encode('utf-16-le')
    assert [rows[-1] for rows, _ in load_files(files, tmp_path).values()] == [
        *ROWS[-1:] * 3,
        *chats([late[-1], *chinese]),
    ]


def test_a_stream_is_read_the_same_way(tmp_path):
    files = {name: MISREAD[name] for name in ('gbk.json', 'semicolon.csv', 'mixed.jsonl', 'a.zip')}
    assert [rows for rows, _ in load_files(files, tmp_path, streaming=True).values()] == [ROWS] * len(files)


def test_columns_can_be_named(tmp_path):
    files = {'named.csv': table('Frage ;Antwort', ';')}
    assert load_files(files, tmp_path, columns={'frage': 'query', 'Antwort': 'response'})['named.csv'][0] == ROWS


def load_with_own_preprocessor(path):
    from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset

    class Shouting(ResponsePreprocessor):
        def preprocess(self, row):
            return super().preprocess({'query': row['Frage'], 'response': f'{row["Antwort"]}!'})

    register_dataset(DatasetMeta(dataset_path=str(path), dataset_name='own', preprocess_func=Shouting()))
    return load('own')[0]


def test_a_registered_preprocessor_gets_the_decoded_rows(tmp_path):
    (tmp_path / 'own.csv').write_bytes(table('Frage;Antwort', ';').encode('utf-16'))
    assert in_process(load_with_own_preprocessor, tmp_path / 'own.csv') == chats((q, f'{a}!') for q, a in PAIRS)


def join_with_parquet(folder):
    import pandas
    from swift.dataset import load_dataset

    pandas.DataFrame(keyed('query', 'response')).to_parquet(folder / 'a[1].PARQUET')
    with pyarrow.CompressedOutputStream(folder / 'b.jsonl.zst', 'zstd') as file:
        file.write(jsonl([{**ROWS[0], 'images': ['a.png']}]).encode())
    return list(load_dataset([str(folder / 'a[1].PARQUET'), str(folder / 'b.jsonl.zst')])[0]['messages'])


def test_our_rows_join_those_that_upstream_reads(tmp_path):
    assert in_process(join_with_parquet, tmp_path) == [row['messages'] for row in (*ROWS, ROWS[0])]


@pytest.mark.parametrize('as_a_folder', [False, True])
def test_a_damaged_parquet_file_is_named(chat, tmp_path, as_a_folder):
    from tests.harness.preparing import prepare

    file = tmp_path / 'data/train.parquet'
    file.parent.mkdir()
    file.write_bytes(b'PAR1 and then nothing')
    (error,) = prepare({**chat, 'dataset': [chat['dataset'], file.parent if as_a_folder else file]}, tmp_path).errors
    assert f'{file} is damaged: ' in error


def upstreams_column_names():
    from swift.dataset import MessagesPreprocessor, ResponsePreprocessor

    return {**ResponsePreprocessor().columns, **MessagesPreprocessor().columns}


def test_the_audit_knows_upstreams_column_names():
    meanings = in_process(upstreams_column_names)
    for meaning, names in upstream_columns.NAMES.items():
        assert {name for name in meanings if meanings[name] == meaning} == set(names)


@pytest.mark.long
def test_the_audit_flags_a_run_that_trained_on_masked_responses(sft, tmp_path):
    masked = [ROWS[0]['messages'][0], {**ROWS[0]['messages'][1], 'weight': 0}]
    path = tmp_path / 'masked.jsonl'
    path.write_text(jsonl([{'messages': [*masked, *ROWS[2]['messages']]}] * 4))
    flags = {**sft, 'dataset': path, 'train_iters': 1}
    unpatched = train(flags, tmp_path / 'unpatched', env=OFF)
    patched = train(flags, tmp_path / 'patched')
    assert unpatched.losses != patched.losses
    assert 'row 1 has a mask' in flagged(unpatched)['dataset-reader']
    assert 'dataset-reader' not in flagged(patched)
