"""message-fields: a message's reasoning is trained, and a masked last response is not."""

import pytest

from tests.harness import datasets
from tests.harness.auditing import flagged
from tests.harness.supervised import say, taught
from tests.harness.training import train, without

OFF = without('message-fields')
ASK = say('user', 'Q')
CALL = {'type': 'function', 'function': {'name': 'tide', 'arguments': '{}'}}
BLOCK = '<think>\nHm.\n</think>\n\n'
WITH_REASONING = {
    'field': {'messages': [ASK, say('assistant', 'A', reasoning_content='Hm.')]},
    'other-name': {'messages': [ASK, say('assistant', 'A', thinking='Hm.')]},
    'part': {
        'messages': [ASK, say('assistant', [{'type': 'thinking', 'thinking': 'Hm.'}, {'type': 'text', 'text': 'A'}])]
    },
    'twice': {'messages': [ASK, say('assistant', f'{BLOCK}A', reasoning_content='Hm.')]},
}


def test_reasoning_is_trained_in_the_think_block(tiny, tmp_path):
    rows = {
        **WITH_REASONING,
        'call': {'messages': [ASK, say('assistant', reasoning_content='Hm.', tool_calls=[CALL])]},
        'pair': {'prompt': [ASK], 'chosen': 'A', 'rejected': [say('assistant', 'B', reasoning_content='Hm.')]},
    }
    assert 'Hm.' not in taught(tiny('qwen3'), rows, tmp_path, OFF, template='qwen3')['field'][0][0]
    result = taught(tiny('qwen3'), rows, tmp_path, template='qwen3')
    for name in WITH_REASONING:
        assert result[name] == ([f'user\nQ|assistant\n[[{BLOCK}A|]]'], ''), name
    assert f'[[{BLOCK}<tool_call>' in result['call'][0][0]
    assert f'[[{BLOCK}B|]]' in result['pair'][0][1]
    from_parquet = taught(tiny('qwen3'), {'field': rows['field']}, tmp_path, parquet=True, template='qwen3')
    assert from_parquet == {'field': result['field']}


def test_a_job_trains_as_if_the_reasoning_were_in_the_answer(sft, tmp_path):
    def losses(name, answer, **flags):
        path = datasets.write_jsonl(tmp_path / f'{name}.jsonl', [{'messages': [ASK, answer]}] * 4)
        return train({**sft, 'template': 'qwen3', 'dataset': path, 'train_iters': 1, **flags}, tmp_path / name).losses

    assert losses('field', WITH_REASONING['field']['messages'][1]) == losses('inline', say('assistant', f'{BLOCK}A'))
    assert 'message-fields' not in flagged(tmp_path / 'field')


def test_what_the_template_cannot_use_is_named(tiny, tmp_path):
    rows = {'field': WITH_REASONING['field'], 'weight': {'messages': [ASK, say('assistant', 'A', weight=0.5)]}}
    result = taught(tiny('qwen3'), rows, tmp_path)
    assert result['field'][0] == ['user\nQ|assistant\n[[A|]]']
    assert 'the template chatml has no think block' in result['field'][1]
    assert 'add --is_binary_loss_scale false' in result['weight'][1]


def test_a_masked_last_answer_is_not_trained_at_all(tiny, tmp_path):
    rows = {'row': {'messages': [ASK, say('assistant', 'A'), ASK, say('assistant', 'B', loss=False)]}}
    assert taught(tiny('qwen3'), rows, tmp_path, OFF)['row'][0][0].endswith('assistant\nB[[|]]')
    assert taught(tiny('qwen3'), rows, tmp_path)['row'][0][0].endswith('[[A|]]user\nQ|assistant\nB|')


@pytest.mark.long
def test_the_audit_flags_a_run_that_lost_its_reasoning(sft, tmp_path):
    masked_end = {'messages': [ASK, say('assistant', 'A'), ASK, say('assistant', 'B', loss=False)]}
    path = datasets.write_jsonl(tmp_path / 'rows.jsonl', [WITH_REASONING['field'], masked_end] * 2)
    flags = {**sft, 'template': 'qwen3', 'dataset': path, 'train_iters': 1}
    unpatched = train(flags, tmp_path / 'unpatched', env=OFF)
    patched = train(flags, tmp_path / 'patched')
    assert unpatched.losses != patched.losses
    evidence = flagged(unpatched)['message-fields']
    assert 'row 1 has reasoning' in evidence
    assert 'row 2 has "loss": false' in evidence
    assert 'message-fields' not in flagged(patched)
