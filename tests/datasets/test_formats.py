"""Rows in other tools' formats train the tokens that their authors meant, from JSON and from Parquet."""

import pytest

from tests.harness.ranks import in_process
from tests.harness.reading import chats, load_files
from tests.harness.supervised import say, taught
from tests.harness.training import without

Q = say('user', 'Q')
A = say('assistant', 'A')
B = say('assistant', 'B')
# In the expected texts, [[...]] encloses the supervised tokens, and | stands for the end of a turn.
ASKED = 'user\nQ|assistant\n'
ANSWER = [f'{ASKED}[[A|]]']
PAIR = [f'{ASKED}[[A|]]', f'{ASKED}[[B|]]']
SECOND_ONLY = [f'{ASKED}B|{ASKED}[[A|]]']
TIDE = {'name': 'tide', 'description': 'High water', 'parameters': {'type': 'object', 'required': ['port']}}
CALL = {'name': 'tide', 'arguments': '{"port": "Quay"}'}
CALLED = '<tool_call>\n{"name": "tide", "arguments": {"port": "Quay"}}\n</tool_call>'


def chat(*messages, **others):
    return {'messages': list(messages), **others}


def text(words, **fields):
    return {'type': 'text', 'text': words, **fields}


def gpt(speaker, value, **fields):
    return {'from': speaker, 'value': value, **fields}


# A name -> (a row, the texts that the model is trained on).
CASES = {
    'weight': (chat(Q, {**B, 'weight': 0}, Q, {**A, 'weight': 1}), SECOND_ONLY),
    'missing-weight': (chat(Q, {**B, 'weight': 0}, Q, {**A, 'weight': float('nan')}), SECOND_ONLY),
    'train': (chat(Q, {**B, 'train': False}, Q, A), SECOND_ONLY),
    'masked': (chat(Q, {**B, 'masked': True}, Q, {**A, 'masked': False}), SECOND_ONLY),
    'sharegpt-weight': (
        {'conversations': [gpt('human', 'Q'), gpt('gpt', 'B', weight=0.0), gpt('human', 'Q'), gpt('gpt', 'A')]},
        SECOND_ONLY,
    ),
    'masked-part': (
        chat(say('user', [text('Q')]), say('assistant', [text('B', train=False), text('A')])),
        [f'{ASKED}B[[A|]]'],
    ),
    'spans': (
        chat(Q, say('assistant', 'BA', train_detail=[{'begin_offset': 1, 'end_offset': 1, 'train': True}])),
        [f'{ASKED}B[[A|]]'],
    ),
    'other-parts': (
        chat(say('user', [{'type': 'input_text', 'text': 'Q'}]), say('assistant', [{'type': 'text', 'value': 'A'}])),
        ANSWER,
    ),
    'refusal': (chat(Q, say('assistant', refusal='A')), ANSWER),
    'developer': (chat(say('developer', 'Be brief.'), Q, A), [f'system\nBe brief.|{ASKED}[[A|]]']),
    'two-systems': (chat(say('system', 'S'), say('developer', 'D'), Q, A), [f'system\nS\n\nD|{ASKED}[[A|]]']),
    'openai-pair': ({'input': chat(Q), 'preferred_output': [A], 'non_preferred_output': [B]}, PAIR),
    'llama-factory-pair': (
        {'conversations': [gpt('human', 'Q')], 'chosen': gpt('gpt', 'A'), 'rejected': gpt('gpt', 'B')},
        PAIR,
    ),
    'trl-pair': ({'prompt': [Q], 'chosen': [A], 'rejected': [B]}, PAIR),
    'trl-implicit': ({'chosen': 'Q A', 'rejected': 'Q B'}, [f'{ASKED}[[ A|]]', f'{ASKED}[[ B|]]']),
    'ultrafeedback': ({'prompt': 'Q', 'chosen': [Q, A], 'rejected': [Q, B], 'messages': [Q, A]}, PAIR),
    'hh-rlhf': (
        {side: f'\n\nHuman: Q\n\nAssistant: {said}' for side, said in (('chosen', 'A'), ('rejected', 'B'))},
        PAIR,
    ),
    'stack-exchange': ({'question': 'Q', 'response_j': 'A', 'response_k': 'B'}, PAIR),
    'argilla': ({'instruction': 'Q', 'chosen_response': 'A', 'rejected_response': 'B'}, PAIR),
    'safe-rlhf': ({'prompt': 'Q', 'response_0': 'B', 'response_1': 'A', 'better_response_id': 1}, PAIR),
    'shp': ({'history': 'Q', 'human_ref_A': 'B', 'human_ref_B': 'A', 'labels': 0}, PAIR),
    'helpsteer': ({'context': [Q], 'response1': 'A', 'response2': 'B', 'overall_preference': -2}, PAIR),
    'arena': ({'conversation_a': [Q, B], 'conversation_b': [Q, A], 'winner': 'model_b'}, PAIR),
    'completion': ({'prompt': 'Q', 'completion': [A]}, ANSWER),
    'object-column': ({'query': 'Q', 'response': {'risk': 'low'}}, [f'{ASKED}[[{{"risk": "low"}}|]]']),
}
NOT_IN_A_TABLE = {
    'object': (chat(Q, say('assistant', {'risk': 'low'})), [f'{ASKED}[[{{"risk": "low"}}|]]']),
    'list': (chat(Q, say('assistant', [{'type': 'oak'}])), [f'{ASKED}[[[{{"type": "oak"}}]|]]']),
}


@pytest.mark.parametrize('parquet', [False, True], ids=['json', 'parquet'])
def test_each_format(tiny, tmp_path, parquet):
    cases = CASES if parquet else CASES | NOT_IN_A_TABLE
    result = taught(tiny('qwen3'), {name: row for name, (row, _) in cases.items()}, tmp_path, parquet=parquet)
    assert result == {name: (texts, '') for name, (_, texts) in cases.items()}


def test_unpatched_ms_swift_trains_on_a_masked_answer(tiny, tmp_path):
    result = taught(tiny('qwen3'), {'row': CASES['weight'][0]}, tmp_path, without('dataset-reader'))
    assert result['row'] == ([f'{ASKED}[[B|]]{ASKED}[[A|]]'], '')


def test_tool_calls(tiny, tmp_path):
    both = '[{"name": "tide", "arguments": {"port": "Quay"}}, {"name": "tide", "arguments": {"port": "Quay"}}]'
    rows = {
        'legacy': chat(Q, say('assistant', function_call=CALL), say('function', '6:10'), A, functions=[TIDE]),
        'masked': chat(Q, say('assistant', tool_calls=[{'function': CALL}], weight=0), say('tool', [text('6:10')]), A),
        'parallel': {'conversations': [gpt('human', 'Q'), gpt('function_call', both)]},
    }
    texts_and_logs = taught(tiny('qwen3'), rows, tmp_path, agent_template='hermes')
    result = {name: texts[0] for name, (texts, _) in texts_and_logs.items()}
    assert 'High water' in result['legacy']
    assert f'[[{CALLED}|]]' in result['legacy']
    assert f'assistant\n{CALLED}|user\n<tool_response>\n6:10\n' in result['masked']
    assert result['parallel'] == f'{ASKED}[[{CALLED}\n{CALLED}|]]'


@pytest.mark.parametrize('parquet', [False, True], ids=['json', 'parquet'])
def test_what_is_left_out_is_named(tiny, tmp_path, parquet):
    rows = {
        'row': chat(say('user', [text('Q'), {'type': 'file'}], name='Ann', train=True), say('assistant', [text('A')]))
    }
    texts, log = taught(tiny('qwen3'), rows, tmp_path, parquet=parquet)['row']
    assert texts == ANSWER
    for what in ("the key 'name'", "part of type 'file'", 'to train on a user message'):
        assert what in log


def test_text_as_written_and_other_columns(tmp_path):
    files = {
        'spaced.csv': 'query, response\nName a tree., Birch.\n"One, two", "Three, four"\n',
        'tight.csv': 'query,response\nName a tree., Birch.\n',
        'zero.jsonl': '{"query": "Negate zero.", "response": -0}\n',
        'kto.jsonl': '{"instruction": "Q", "output": "A", "kto_tag": false}\n',
        'tie.jsonl': '{"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": -1}\n',
        'code.jsonl': '{"query": "Q", "response": "A", "functions": [{"name": "f"}], "segments": [{"text": "B"}]}\n',
        'image.jsonl': '{"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}\n',
    }
    rows = {name: rows for name, (rows, _) in load_files(files, tmp_path).items()}
    assert rows['spaced.csv'] == chats([('Name a tree.', 'Birch.'), ('One, two', 'Three, four')])
    assert rows['tight.csv'] == chats([('Name a tree.', ' Birch.')])
    assert rows['zero.jsonl'] == chats([('Negate zero.', '-0')])
    assert rows['kto.jsonl'] == [chat(Q, A, label=False)]
    assert 'Neither answer is preferred' in rows['tie.jsonl']
    assert rows['code.jsonl'] == [chat(Q, A)]
    assert rows['image.jsonl'] == [chat(say('user', [{'type': 'image', 'image': 'a.png'}]))]


def test_segments_need_no_template(tiny, tmp_path):
    rows = {'row': {'segments': [{'label': False, 'text': 'Q: '}, {'label': True, 'text': 'A'}]}}
    assert taught(tiny('qwen3'), rows, tmp_path, use_chat_template=False)['row'] == (['Q: [[A|]]'], '')


def think_blocks():
    from swift.template import TEMPLATE_MAPPING

    from swift_guard.datasets.reasoning import think_block

    return [think_block(TEMPLATE_MAPPING[name]) for name in ('qwen3_5', 'deepseek_r1', 'glm4_5', 'qwen2_5')]


def test_think_blocks_come_from_upstreams_templates():
    spaced = ('<think>\n', '\n</think>\n\n')
    assert in_process(think_blocks) == [spaced, spaced, ('<think>', '</think>\n'), None]
