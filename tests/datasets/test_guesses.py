"""Where unpatched ms-swift refuses a file, the reader either reads it provably right or refuses it too."""

import json

import pytest

from tests.harness.ranks import in_process
from tests.harness.reading import chats, load_files
from tests.harness.supervised import say, taught

Q = say('user', 'Q')
A = say('assistant', 'A')
B = say('assistant', 'B')
MORE = say('user', 'More')
ASKED = 'user\nQ|assistant\n'
ANSWER = [f'{ASKED}[[A|]]']
PAIR = [f'{ASKED}[[A|]]', f'{ASKED}[[B|]]']
TWO_TURNS = [f'{ASKED}[[A|]]user\nMore|assistant\n[[B|]]']
SHARED_START = {'chosen': 'The text says yes.', 'rejected': 'The text says no.'}

# A name -> (a row, the texts that the model is trained on).
READ = {
    'history-as-messages': ({'history': [Q, A], 'query': 'More', 'response': 'B'}, TWO_TURNS),
    'history-as-text': ({'history': json.dumps([Q, A]), 'query': 'More', 'response': 'B'}, TWO_TURNS),
    'history-as-objects': ({'history': [{'user': 'Q', 'bot': 'A'}], 'query': 'More', 'response': 'B'}, TWO_TURNS),
    'history-with-the-question': ({'history': [Q, A, MORE], 'query': 'More', 'response': 'B'}, TWO_TURNS),
    'history-of-alpaca': ({'history': [Q, A], 'instruction': 'More', 'input': '', 'output': 'B'}, TWO_TURNS),
    'history-before-a-prompt': ({'history': [['Q', 'A']], 'prompt': [MORE], 'completion': [B]}, TWO_TURNS),
    'completion-ends-with-user': ({'prompt': [Q], 'completion': [A, MORE, B, say('user', 'Thanks')]}, TWO_TURNS),
    'completion-repeats-the-prompt': ({'prompt': 'Q', 'completion': [Q, A]}, ANSWER),
    'completion-alone': ({'completion': [Q, A]}, ANSWER),
    'completion-in-capitals': ({'prompt': 'Q', 'completion': [{'Role': 'assistant', 'Content': 'A'}]}, ANSWER),
    'completion-of-alpaca': ({'instruction': 'Q', 'input': '', 'output': [A]}, ANSWER),
    'completion-as-parts': ({'prompt': 'Q', 'completion': [{'type': 'text', 'text': 'A'}]}, ANSWER),
    'question-as-parts': ({'query': [{'type': 'text', 'text': 'Q'}], 'response': 'A'}, ANSWER),
    'one-part': ({'messages': [Q, say('assistant', {'type': 'text', 'text': 'A'})]}, ANSWER),
    'pair-ends-with-user': ({'prompt': 'Q', 'chosen': [A, MORE], 'rejected': [B, MORE]}, PAIR),
    'pair-saved-as-text': ({'prompt': 'Q', 'chosen': repr([Q, A]), 'rejected': repr([Q, B])}, PAIR),
    'transcripts-with-a-prompt': (
        {'prompt': 'Q', 'chosen': 'Human: Q\n\nAssistant: A', 'rejected': 'Human: Q\n\nAssistant: B'},
        PAIR,
    ),
    'pair-repeats-the-last-question': (
        {'prompt': [MORE, B, Q], 'chosen': [Q, A], 'rejected': [Q, B]},
        [f'user\nMore|assistant\n[[B|]]{text}' for text in PAIR],
    ),
}
# Rows that resemble the refused ones, and that have only one reading.
CONTROLS = {
    'history-as-pairs': ({'history': [['Q', 'A']], 'query': 'More', 'response': 'B'}, TWO_TURNS),
    'implicit-with-metadata': (
        {'id': 'a1', 'source': 'a forum', 'score_chosen': 2, 'chosen': 'Q A', 'rejected': 'Q B'},
        [f'{ASKED}[[ A|]]', f'{ASKED}[[ B|]]'],
    ),
    'numeric-pair': ({'prompt': 'Q', 'chosen': 1, 'rejected': 0}, [f'{ASKED}[[1|]]', f'{ASKED}[[0|]]']),
    'text-is-the-dialogue': ({'question': 'Q', 'answer': 'A', 'text': 'User: Q Bot: A'}, ANSWER),
    'speakers': ({'human': 'Q', 'gpt': 'A', 'source': 'a forum'}, ANSWER),
    'described-file': ({'description': 'Our data', 'data': [{'query': 'Q', 'response': 'A'}]}, ANSWER),
    'json-answer': ({'query': 'Q', 'response': {'answer': 'A'}}, [f'{ASKED}[[{{"answer": "A"}}|]]']),
}
# A name -> (a row, words that the refusal must have).
REFUSED = {
    'unknown-prompt': ({'article': 'It rained.', **SHARED_START}, """--columns '{"article": "query"}'"""),
    'unknown-prompt-no-shared-start': ({'article': 'It rained.', 'chosen': 'A', 'rejected': 'B'}, "'article'"),
    'unknown-prompt-of-turns': ({'article': 'It rained.', 'chosen': [A], 'rejected': [B]}, "'article'"),
    'unknown-prompt-of-a-completion': ({'article': 'It rained.', 'completion': [A]}, "'article'"),
    'image-is-the-prompt': ({'images': ['a.png'], **SHARED_START}, "'images'"),
    'null-prompt': ({'prompt': None, **SHARED_START}, 'no question'),
    'two-prompts': ({'prompt': 'Read this first.', 'chosen': [Q, A], 'rejected': [Q, B]}, 'different questions'),
    'pointers': ({'prompt': 'Q', 'answer_a': 'x', 'answer_b': 'y', 'chosen': 'a', 'rejected': 'b'}, 'point to'),
    'indices': ({'prompt': 'Q', 'responses': ['x', 'y'], 'chosen': 1, 'rejected': 0}, 'point to'),
    'unknown-scale': ({'prompt': 'Q', 'response1': 'A', 'response2': 'B', 'overall_preference': 1}, 'its scale'),
    'judged-pair': ({'question': 'Q', 'response_j': 'A', 'response_k': 'B', 'winner': 'k'}, "'winner'"),
    'history-of-texts': ({'history': ['Hi', 'Hello'], 'query': 'Q', 'response': 'A'}, 'Its history is neither'),
    'history-of-others': ({'history': [{'q': 'a', 'a': 'b'}], 'query': 'Q', 'response': 'A'}, 'Its history is neither'),
    'text-is-the-input': ({'text': 'It rained all day.', 'target': 'Rain.'}, """--columns '{"text": "query"}'"""),
    'text-is-a-passage': ({'text': 'It rained all day.', 'question': 'Q', 'answer': 'A'}, 'a passage'),
    'squad': ({'question': 'Q', 'answers': {'text': ['A'], 'answer_start': [3]}}, 'only wrap the text'),
    'chat-export': ({'messages': [Q, say('assistant', {'parts': ['A']})]}, 'only wrap the text'),
    'list-of-texts': ({'messages': [Q, say('assistant', ['A'])]}, 'only wrap the text'),
    'untyped-parts': ({'messages': [say('user', [{'text': 'Q'}]), A]}, 'only wrap the text'),
    'document': (
        {'messages': [say('user', [{'type': 'text', 'text': 'Q'}, {'type': 'file', 'file': 'a.pdf'}]), A]},
        "type 'file' cannot be read",
    ),
    'user-is-a-name': ({'user': 'ann', 'bot': False, 'message': 'Good day.'}, '--columns'),
    'essays': ({'task': 'Write of rain.', 'human': 'It rained.', 'gpt': 'Rain fell.'}, '--columns'),
    'unlabelled-segments': ({'segments': [{'start': 0, 'text': 'A'}]}, '--columns'),
    'rows-about-an-article': ({'article': 'It rained.', 'qas': [{'query': 'Q', 'response': 'A'}]}, "'article'"),
    'answer-of-numbers': ({'prompt': [Q], 'answer': [65, 66]}, 'not of messages'),
    'wrapped-conversation': ({'dialog': [Q, A]}, '(dialog)'),
}


def rows_of(cases):
    return {name: row for name, (row, _) in cases.items()}


def lines(*values):
    return ''.join(json.dumps(value) + '\n' for value in values)


@pytest.fixture(scope='module')
def results(tiny, tmp_path_factory):
    return taught(tiny('qwen3'), rows_of(READ | CONTROLS | REFUSED), tmp_path_factory.mktemp('guesses'))


@pytest.mark.parametrize('name', READ | CONTROLS)
def test_a_row_with_one_reading_trains_what_it_means(results, name):
    assert results[name][0] == (READ | CONTROLS)[name][1]


@pytest.mark.parametrize('name', REFUSED)
def test_a_row_with_several_readings_trains_nothing_and_says_why(results, name):
    texts, log = results[name]
    assert '[[' not in texts[0]
    assert REFUSED[name][1] in texts[0] + log


def test_the_last_round_of_a_completion_is_its_last_answer(tiny, tmp_path):
    rows = {'row': READ['completion-ends-with-user'][0]}
    texts, _ = taught(tiny('qwen3'), rows, tmp_path, loss_scale='last_round')['row']
    assert texts == [f'{ASKED}A|user\nMore|assistant\n[[B|]]']


@pytest.mark.long
def test_parquet_gets_the_same_reading(tiny, tmp_path):
    names = ('history-as-messages', 'completion-ends-with-user', 'implicit-with-metadata')
    cases = {name: (READ | CONTROLS)[name] for name in names}
    rows = {**rows_of(cases), 'refused': REFUSED['unknown-prompt'][0]}
    result = taught(tiny('qwen3'), rows, tmp_path, parquet=True)
    for name, (_, texts) in cases.items():
        assert result[name][0] == texts
    assert REFUSED['unknown-prompt'][1] in result['refused'][0][0]


TWO_CHATS = chats([('Q', 'A'), ('More', 'B')])
TURNS = [{'query': 'Q', 'response': 'A'}, {'query': 'More', 'response': 'B'}]
SHAREGPT = [{'from': 'human', 'value': 'Q'}, {'from': 'gpt', 'value': 'A'}]
# A file's name -> (its content, its rows or words of its refusal).
FILES = {
    'conversation-per-line.jsonl': (lines([Q, A], [MORE, B]), TWO_CHATS),
    'sharegpt-per-line.jsonl': (lines(SHAREGPT, [MORE, B]), TWO_CHATS),
    'one-conversation.jsonl': (lines([Q, A]), TWO_CHATS[:1]),
    'array-of-conversations.json': (json.dumps([[Q, A], [MORE, B]]), TWO_CHATS),
    'one-array.json': (lines(TURNS), TWO_CHATS),
    'joined-arrays.json': (2 * (json.dumps(TURNS, indent=1) + '\n'), 2 * TWO_CHATS),
    'batches-of-dialogues.jsonl': (lines(TWO_CHATS, TWO_CHATS), 2 * TWO_CHATS),
    'turns-per-line.jsonl': (lines(TURNS, TURNS), 'line 1: The line is an array'),
    'unknown-roles.jsonl': (2 * lines([say('client', 'Q'), say('agent', 'A')]), 'line 1: The line is an array'),
    'message-per-line.ndjson': (lines(Q, A), 'Each row is a single message'),
    'chance-start.jsonl': (lines(SHARED_START, {'chosen': 'Yes.', 'rejected': 'No.'}), 'no common start'),
    'late-prompt.jsonl': (lines(SHARED_START, {'prompt': 'Q', **SHARED_START}), 'have a prompt column'),
    'lost-prompt.jsonl': (
        lines({'prompt': 'Q', 'chosen': 'A', 'rejected': 'B'}, SHARED_START),
        [{**TWO_CHATS[0], 'rejected_response': 'B'}],
    ),
    'one-column.csv': ('text\ninput|output\n', [{'messages': [say('assistant', 'input|output')]}]),
    'data-like-a-header.csv': ('word\ncat\nanswer\ndog\n', 'None of its columns (word)'),
    'latin.csv': ('query,response\nQ,Les élèves répètent\n'.encode('cp1252'), 'SWIFT_GUARD_ENCODING'),
    'korean.csv': ('query,response\nQ,오늘 날씨가 정말 좋네요\n'.encode('euc_kr'), 'SWIFT_GUARD_ENCODING'),
    'chinese.csv': ('query,response\nQ,今天天气怎么样\n'.encode('gbk'), chats([('Q', '今天天气怎么样')])),
}


@pytest.fixture(scope='module')
def loaded(tmp_path_factory):
    return load_files(rows_of(FILES), tmp_path_factory.mktemp('files'))


@pytest.mark.parametrize('name', FILES)
def test_a_file_is_read_as_it_is_meant_or_refused(loaded, name):
    rows = loaded[name][0]
    expected = FILES[name][1]
    if isinstance(expected, str):
        assert expected in rows
    else:
        assert rows == expected


def test_the_remedies_work(tmp_path):
    files = {
        'pair.jsonl': lines({'article': 'Q', 'chosen': 'A', 'rejected': 'B'}),
        'dialog.jsonl': lines({'dialog': [Q, A]}),
        'passage.jsonl': lines(REFUSED['text-is-a-passage'][0]),
    }
    columns = {'article': 'query', 'dialog': 'messages', 'answer': 'response'}
    result = load_files(files, tmp_path, columns=columns)
    assert result['pair.jsonl'][0] == [{**TWO_CHATS[0], 'rejected_response': 'B'}]
    assert result['dialog.jsonl'][0] == TWO_CHATS[:1]
    assert result['passage.jsonl'][0] == TWO_CHATS[:1]


def test_single_messages_that_upstream_reads_are_kept_with_a_warning(tmp_path):
    rows, log = load_files({'messages.jsonl': lines(Q, A)}, tmp_path)['messages.jsonl']
    assert rows == [{'messages': [say('assistant', text)]} for text in 'QA']
    assert 'Each row is a single message' in log


def cache_files_of_three_readings(path):
    """Return the names of upstream's cache files for a Parquet file, before and after the reader's code changes."""
    from swift.dataset import load_dataset

    from swift_guard.datasets import cache

    def cache_files():
        return load_dataset(str(path), use_hf=True, load_from_cache_file=True)[0].cache_files

    readings = [cache_files(), cache_files()]
    cache.code_digest = lambda: 'another reader'
    return [*readings, cache_files()]


@pytest.mark.long
def test_rows_that_upstream_cached_through_another_reader_are_not_reused(tmp_path):
    import pandas

    pandas.DataFrame(TURNS).to_parquet(tmp_path / 'rows.parquet')
    first, again, changed = in_process(cache_files_of_three_readings, tmp_path / 'rows.parquet')
    assert again == first
    assert changed != first
