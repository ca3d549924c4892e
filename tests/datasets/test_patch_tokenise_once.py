"""tokenise-once: stored tokens equal unpatched ms-swift's, and rows that cannot be trained on are listed."""

import json
import pickle

import pytest

from swift_guard.run import file_names
from tests.harness import datasets
from tests.harness.preparing import caches, new_pipeline, prepare
from tests.harness.ranks import in_process
from tests.harness.reading import chats
from tests.harness.training import OFFLINE, without

OFF = without('tokenise-once')
TOOLS = [{'type': 'function', 'function': {'name': 'add', 'description': 'Adds', 'parameters': {'type': 'object'}}}]


def turns(*pairs):
    return [{'role': role, 'content': content} for role, content in pairs]


CALL = [('user', '1+1?'), ('tool_call', '{"name": "add", "arguments": {"a": 1}}'), ('tool_response', '2')]
ROWS = [
    {
        'messages': turns(
            ('system', 'Be brief '), ('user', ' 你好'), ('assistant', 'Hi\n'), ('user', 'b'), ('assistant', 'c')
        )
    },
    {
        'messages': turns(
            ('user', 'a'), ('assistant', '<think>x</think>y'), ('user', 'b'), ('assistant', '<think>\nz\n</think>\n\nw')
        )
    },
    {'messages': turns(*CALL, ('assistant', 'It is 2<|im_end|>')), 'tools': TOOLS},
    {'messages': turns(('user', 'long ' * 60), ('assistant', 'é' * 150)), 'channel': 'maths'},
] * 2


def fetch_all(flags):
    """Prepare the data and fetch every sample. Return the samples, and how many were encoded during their fetch."""
    from swift.template import Template

    dataset = pickle.loads(pickle.dumps(new_pipeline(flags)._prepare_dataset()[0]))  # as a spawned worker gets it
    encode = Template._encode_truncated
    calls = 0

    def counting_encode(*args):
        nonlocal calls
        calls += 1
        return encode(*args)

    Template._encode_truncated = counting_encode
    samples = [with_lists_for_tensors(dataset[index]) for index in range(len(dataset))]
    return samples, calls


def with_lists_for_tensors(sample):
    return {key: value.tolist() if hasattr(value, 'tolist') else value for key, value in sample.items()}


@pytest.fixture
def fetch(tmp_path):
    common = {**OFFLINE, 'output_dir': tmp_path / 'out', 'add_version': False, 'max_length': 2000}
    return lambda flags, env=None: in_process(fetch_all, {**common, **flags}, env={**caches(tmp_path), **(env or {})})


@pytest.mark.parametrize('method', ['sft', 'dpo'])
@pytest.mark.parametrize('template', ['chatml', 'qwen3', 'qwen3_5', 'llama3'])
def test_stored_tokens_equal_the_unpatched_ones(tiny, vision_sft, tmp_path, fetch, template, method):
    model = {name: vision_sft[name] for name in ('model', 'model_type', 'external_plugins')}
    flags = {**(model if template == 'qwen3_5' else tiny('qwen3')), 'template': template, 'agent_template': 'hermes'}
    flags.update({'rlhf_type': 'dpo'} if method == 'dpo' else {'loss_scale': 'hermes'})
    rows = [{**row, 'rejected_response': 'No'} for row in ROWS] if method == 'dpo' else ROWS
    flags['dataset'] = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    expected, encoded_again = fetch(flags, without('all'))
    assert encoded_again >= len(expected) == len(ROWS)
    if method == 'sft':
        assert any(2 in sample['loss_scale'] for sample in expected)
    assert fetch(flags) == (expected, 0)


def test_rows_with_media_keep_upstreams_path(vision_sft, tmp_path, fetch):
    rows = [*datasets.image_rows(4, tmp_path), *ROWS]
    flags = {name: vision_sft[name] for name in ('model', 'model_type', 'template', 'external_plugins')}
    flags['dataset'] = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    assert fetch(flags) == (fetch(flags, OFF)[0], sum(bool(row.get('images')) for row in rows))


@pytest.mark.parametrize('generator', ['random', 'random.Random()'])
def test_a_random_template_keeps_upstreams_path(chat, tmp_path, fetch, generator):
    (tmp_path / 'plugin.py').write_text(
        'import random\nfrom swift.template import Template\n'
        f'Template._get_system = lambda self, inputs: str({generator}.random())\n'
    )
    samples, encoded_again = fetch({**chat, 'external_plugins': tmp_path / 'plugin.py'})
    assert encoded_again == len(samples) == 40


def test_rows_that_cannot_train_are_listed(chat, tmp_path):
    rows = [
        *chats([('a', 'b'), ('c', 'd' * 300)]),
        {'query': 'e'},
        {'query': None, 'response': 'f'},
        *chats([('g', 'h')]),
    ]
    flags = {**chat, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows), 'dataset_num_proc': 2}
    assert len(prepare(flags, tmp_path, env=OFF).succeeded().results[0]['rows'][0]) == 3
    for _ in ('tokenised', 'cached'):
        assert len(prepare(flags, tmp_path, nodes=2).succeeded().results[1]['rows'][0]) == 2
        listed = [json.loads(line) for line in (tmp_path / 'out' / file_names.DROPPED_ROWS).read_text().splitlines()]
        assert [(row['file'], row['line'], row['reason']) for row in listed] == [
            (str(flags['dataset']), 2, 'It is longer than --max_length'),
            (str(flags['dataset']), 3, 'It has no supervised token'),
            (str(flags['dataset']), 4, 'It has no question'),
        ]
    assert 'rows.jsonl, line 4: It has no question' in prepare({**flags, 'strict': True}, tmp_path).errors[0]


@pytest.mark.parametrize(
    'changes, reason', [({'max_length': 5}, 'It is longer than'), ({'rlhf_type': 'dpo'}, 'It has no rejected answer')]
)
def test_no_usable_row_says_why(chat, tmp_path, changes, reason):
    error = prepare({**chat, **changes}, tmp_path).errors[0]
    assert 'has no usable row' in error
    assert f'40 in {chat["dataset"]}: {reason}' in error


WRAPPER = """
import functools
from swift.template import Template
encode = Template.encode
Template.encode = functools.wraps(encode)(lambda *args, **kwargs: encode(*args, **kwargs))
"""


def kind_of_dataset(flags):
    dataset = new_pipeline(flags)._prepare_dataset()[0]
    return type(dataset).__name__


@pytest.mark.parametrize('setting, kind', [('known', 'LazyLLMDataset'), ('always', 'StoredTokens')])
def test_a_plugins_encode_is_trusted_only_on_request(chat, tmp_path, setting, kind):
    (tmp_path / 'plugin.py').write_text(WRAPPER)
    flags = {**OFFLINE, **chat, 'output_dir': tmp_path / 'out', 'external_plugins': tmp_path / 'plugin.py'}
    assert in_process(kind_of_dataset, flags, env={**caches(tmp_path), 'SWIFT_GUARD_STORE_TOKENS': setting}) == kind


def suffixes_unmasked_differently():
    """Return a few random inputs on which the shortcut and upstream's `_add_dynamic_eos` disagree."""
    import copy
    import random

    from swift.template import Template

    from swift_guard.datasets.encoding_shortcuts import _unmask_only_near_suffixes

    rng = random.Random(0)
    upstream = Template._add_dynamic_eos
    shortcut = _unmask_only_near_suffixes(upstream)
    differing = []
    for _ in range(20_000):
        tokens = rng.choices((1, 2), k=rng.randint(0, 12))
        labels = [rng.choice((token, -100)) for token in tokens]
        scales = rng.choice((None, [rng.choice((0, 0, 2)) for _ in tokens]))
        suffix = rng.choices((1, 2), k=rng.randint(0, 3))
        expected = [tokens, labels, scales, suffix]
        actual = copy.deepcopy(expected)
        upstream(*expected)  # both change their arguments in place
        shortcut(*actual)
        if actual != expected:
            differing.append(expected)
    return differing[:3]


def test_the_shortcut_unmasks_the_same_suffixes():
    assert in_process(suffixes_unmasked_differently) == []
