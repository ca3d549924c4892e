"""The wrong results in DPO, KTO, reward models, evaluation and datasets, for jobs that are described by small files."""

import json
import math
import os
from pathlib import Path

import pytest

from scripts.doc_wrong_results import in_chinese
from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs
from swift_guard.datasets.file_sample import SAMPLE_BYTES
from swift_guard.patches import PATCHES

NAMES = (
    'reference-model',
    'reference-eval-mode',
    'reference-placement',
    'loss-type',
    'score-head',
    'whole-evaluation',
    'epoch-ends',
    'best-checkpoint',
    'dataset-reader',
    'message-fields',
    'ignored-flags',
)
SFT = {
    'model': 'base',
    'tuner_type': 'full',
    'finetune': True,
    'global_batch_size': 4,
    'micro_batch_size': 2,
    'train_iters': 10,
    'eval_iters': -1,
    'eval_steps': 2,
}
DPO = {**SFT, 'rlhf_type': 'dpo', 'loss_type': 'sigmoid', 'beta': 0.1}
LORA = {'tuner_type': 'lora'}
RESUME = {'finetune': False}
SFT_CHECKPOINT = 'sft/checkpoint-2'
DPO_CHECKPOINT = 'dpo/checkpoint-5'


def step(number, loss, reward):
    return {'loss': loss, 'rewards/chosen': reward, 'rewards/rejected': reward, 'iteration': f'{number}/10'}


EQUAL = step(1, math.log(2), 0.0)
CLOSE = step(1, 0.6925, 0.002)
FAR = step(1, 1.3, 3.0)


def summary(**values):
    return {'last_model_checkpoint': None, **values}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Work in a folder that has a base model, an SFT checkpoint and some conversions."""
    monkeypatch.chdir(tmp_path)
    write('base/config.json', {'architectures': ['Qwen3ForCausalLM']})
    write('noisy/config.json', {'attention_dropout': 0.1})
    write(f'{SFT_CHECKPOINT}/args.json', SFT)
    write('converted/args.json', {'model': 'base', 'to_mcore': True})
    write('merged/args.json', {'model': 'base', 'to_mcore': True, 'adapters': ['adapter']})


def write(path, *lines):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    with open(path, 'w') as file:
        file.writelines(json.dumps(line) + '\n' for line in lines)


def examine(flags, log=None, on=(), ms_swift='4.6.0'):
    """Return the findings of these patches. Without `log`, the job has not trained yet."""
    folder = None
    if log is not None:
        folder = Path('run')
        write('run/logging.jsonl', *log)
    releases = Releases({'ms-swift': ms_swift, 'mcore-bridge': '1.6.5'})
    record = {'patches': list(on)} if on else {}
    audit = findings.examine(JobFacts(flags, releases, Outputs(folder), record))
    assert not [reason for reason, patches in audit.unchecked.items() if not patches.isdisjoint(NAMES)]
    return [finding for finding in audit.findings if finding.patch in NAMES]


def found(*args, **options):
    """Return the findings' names as one text, with a question mark after each one that is not certain."""
    return ' '.join(each.name + ('' if each.is_certain else '?') for each in examine(*args, **options))


BEFORE_SFT = 'reference-is-the-model-before-sft'
CHANGED = 'resume-changes-the-reference'
DIFFERS = 'reference-differs-in-the-first-step'
SIGMOID = 'dpo-trains-with-the-sigmoid-loss'


@pytest.mark.parametrize(
    'changes, log, expected',
    [
        ({}, None, ''),
        ({}, [EQUAL], ''),
        ({'mcore_model': SFT_CHECKPOINT}, None, BEFORE_SFT),
        ({'mcore_model': SFT_CHECKPOINT, 'rlhf_type': 'kto', 'loss_type': 'kto'}, None, BEFORE_SFT),
        ({'mcore_model': SFT_CHECKPOINT, **RESUME}, None, BEFORE_SFT),
        ({'mcore_model': SFT_CHECKPOINT}, [FAR], BEFORE_SFT),
        ({'mcore_model': SFT_CHECKPOINT}, [CLOSE], f'{BEFORE_SFT}?'),
        ({'mcore_model': SFT_CHECKPOINT}, [EQUAL], ''),
        ({'mcore_model': SFT_CHECKPOINT, 'model': SFT_CHECKPOINT}, None, ''),
        ({'mcore_model': SFT_CHECKPOINT, 'ref_model': 'base'}, [FAR], ''),
        ({'mcore_model': SFT_CHECKPOINT, 'mcore_ref_model': SFT_CHECKPOINT}, None, ''),
        ({'mcore_model': SFT_CHECKPOINT, 'reference_free': True}, None, ''),
        ({'mcore_model': SFT_CHECKPOINT, **LORA}, None, ''),
        ({'mcore_model': 'converted'}, None, ''),
        ({'mcore_model': 'merged'}, None, BEFORE_SFT),
        ({'mcore_model': 'gone/checkpoint-7'}, None, BEFORE_SFT),
        ({'mcore_model': 'gone'}, None, f'{BEFORE_SFT}?'),
        ({'mcore_model': 'gone'}, [CLOSE], ''),
        ({'mcore_model': 'gone'}, [FAR], BEFORE_SFT),
        ({'adapters': ['gone'], **LORA}, None, BEFORE_SFT),
        ({'mcore_adapter': 'gone', **LORA}, None, BEFORE_SFT),
        ({'adapters': ['gone'], 'ref_model': 'base', **LORA}, [FAR], ''),
        ({'adapters': ['gone'], 'ref_adapters': ['gone'], **LORA}, [EQUAL], ''),
        # The log alone
        ({}, [FAR], DIFFERS),
        ({}, [step(1, 0.9, 0.0)], DIFFERS),
        ({'rpo_alpha': 1.0}, [step(1, 0.9, 0.0)], ''),
        ({}, [FAR, step(2, 1.0, 3.0), EQUAL], ''),  # The first line is from an earlier launch.
        ({}, [EQUAL, step(2, 0.5, 1.0), FAR, {'eval_loss': 0.6, 'iteration': '1/10'}], DIFFERS),
        ({}, [step(5, 0.4, 3.0)], ''),
        ({}, [{**step(1, 7.0, -150.0), 'logps/chosen': -150.0}], ''),  # These values cannot be DPO's rewards.
        ({'ref_model': 'other'}, [FAR], ''),
        ({'model': 'noisy'}, [FAR], ''),
        ({'new_special_tokens': ['<a>']}, [FAR], ''),
        ({'external_plugins': ['plugin.py']}, [FAR], f'{DIFFERS}?'),
        # The other patches
        ({'ref_model': 'other', **LORA}, None, 'lora-ignores-ref-model'),
        ({'ref_model': 'copy/base', **LORA}, None, 'lora-ignores-ref-model?'),
        ({'mtp_num_layers': 1, **LORA}, None, 'logged-mtp-loss-is-doubled'),
        ({'mtp_num_layers': 1}, None, ''),
        ({'ref_adapters': ['a'], 'lora_dropout': 0.05, **LORA}, None, 'reference-adapter-gets-dropout'),
        ({'lora_dropout': 0.05, **LORA}, None, ''),
        ({'bf16': True, 'use_flash_attn': True}, None, 'reference-keeps-fp32-tensors'),
        ({'bf16': True, 'use_flash_attn': True}, [EQUAL], ''),
        ({'bf16': True, 'use_flash_attn': True, **LORA}, None, ''),
        ({'bf16': True}, [CLOSE], 'reference-keeps-fp32-tensors?'),
        ({'bf16': True}, None, ''),
        ({'loss_type': 'hinge'}, None, SIGMOID),
        ({'loss_type': 'hinge'}, [EQUAL], SIGMOID),
        ({'loss_type': 'hinge'}, [step(1, 1.0, 0.0)], ''),
        ({'loss_type': 'robust', 'label_smoothing': 0.1}, None, SIGMOID),
        ({'loss_type': 'robust', 'label_smoothing': 0.0}, None, ''),
        ({'loss_type': 'aot'}, None, SIGMOID),
        ({'loss_type': 'aot', 'micro_batch_size': 1}, None, ''),
        ({'loss_type': 'mine', 'external_plugins': ['plugin.py']}, None, f'{SIGMOID}?'),
        ({'loss_type': 'apo_zero_unpaired', 'rlhf_type': 'kto'}, None, ''),
        ({'f_divergence_type': 'forward_kl'}, None, 'unknown-divergence-acts-as-the-default'),
        ({'f_divergence_type': 'js_divergence'}, None, ''),
    ],
)
def test_a_first_launch_of_dpo(changes, log, expected):
    assert found({**DPO, **changes}, log) == expected


@pytest.mark.parametrize(
    'first_launch, changes, expected',
    [
        ({}, {'mcore_model': DPO_CHECKPOINT}, ''),
        ({}, {'model': DPO_CHECKPOINT}, CHANGED),
        ({}, {'model': DPO_CHECKPOINT, 'ref_model': 'base'}, ''),
        ({}, {'model': 'gone/checkpoint-5'}, CHANGED),
        ({}, {'mcore_model': 'gone/checkpoint-5'}, f'{CHANGED}?'),
        ({}, {'mcore_model': 'dpo/checkpoint-3'}, ''),  # Rotation has deleted it, but its run's flags remain.
        ({}, {}, ''),  # `--finetune false` with a plain model
        ({'mcore_model': 'converted'}, {'mcore_model': DPO_CHECKPOINT}, ''),
        ({'mcore_model': SFT_CHECKPOINT}, {'mcore_model': DPO_CHECKPOINT}, BEFORE_SFT),
        ({'mcore_ref_model': SFT_CHECKPOINT}, {'mcore_model': DPO_CHECKPOINT}, CHANGED),
        ({'ref_model': 'base'}, {'mcore_model': DPO_CHECKPOINT}, ''),
        ({'ref_model': 'other'}, {'mcore_model': DPO_CHECKPOINT}, CHANGED),
        (LORA, {'mcore_adapter': DPO_CHECKPOINT, **LORA}, ''),
        (LORA, {'model': f'{DPO_CHECKPOINT}-merged', **LORA}, CHANGED),
        ({'adapters': ['a'], 'ref_adapters': ['a'], **LORA}, {'adapters': [DPO_CHECKPOINT], **LORA}, CHANGED),
        ({'mcore_model': DPO_CHECKPOINT, **RESUME}, {'mcore_model': DPO_CHECKPOINT}, f'{CHANGED}?'),  # a circle
    ],
)
def test_a_resume_of_dpo(first_launch, changes, expected):
    write('dpo/args.json', {**DPO, **first_launch})
    write(f'{DPO_CHECKPOINT}/args.json', {**DPO, **first_launch})
    assert found({**DPO, **RESUME, **changes}) == expected


def test_the_patch_is_credited_although_it_names_the_reference():
    flags = {**DPO, 'mcore_model': SFT_CHECKPOINT, 'mcore_ref_model': SFT_CHECKPOINT}
    (finding,) = examine(flags, [EQUAL], on=['reference-model'])
    assert finding.name == BEFORE_SFT
    assert finding.is_corrected
    assert found({**DPO, 'ref_model': 'base'}, [EQUAL], on=['reference-model']) == ''
    assert found({**DPO, 'mcore_model': SFT_CHECKPOINT, 'ref_model': 'base'}, [FAR], on=['reference-model']) == ''


def test_a_wrong_first_step_is_a_fault_with_the_patch_on_too():
    (finding,) = examine({**DPO, 'ref_model': 'base'}, [FAR], on=['reference-model'])
    assert finding.is_serious
    assert 'the first loss is 1.3000' in finding.evidence


def test_older_releases_do_not_load_a_reference_adapter():
    flags = {**DPO, **LORA, 'adapters': ['a'], 'ref_adapters': ['a']}
    assert found(flags, ms_swift='4.4.2') == 'reference-adapter-is-not-loaded'
    assert found(flags, [FAR], ms_swift='4.4.2') == 'reference-adapter-is-not-loaded'
    assert found(flags, [EQUAL], ms_swift='4.4.2') == ''
    assert found(flags, ms_swift='4.5.3') == ''
    assert found({**DPO, **LORA, 'mcore_ref_adapter': 'a'}, ms_swift='4.4.2') == ''


NO_HEAD = 'head-is-not-initialised'


@pytest.mark.parametrize(
    'changes, expected',
    [
        ({}, NO_HEAD),
        ({'task_type': 'causal_lm'}, ''),
        ({'perform_initialization': True}, ''),
        ({'model': 'classifier'}, ''),
        ({'model': 'org/Qwen3-8B'}, NO_HEAD),
        ({'model': 'org/Qwen2.5-Math-RM-72B'}, f'{NO_HEAD}?'),
        ({'mcore_model': SFT_CHECKPOINT}, NO_HEAD),
        ({'mcore_model': 'rm/checkpoint-2'}, ''),
        ({'mcore_model': 'converted-with-new-head'}, NO_HEAD),
        ({'mcore_model': 'gone'}, f'{NO_HEAD}?'),
        ({'mcore_model': 'gone/checkpoint-2', **RESUME}, NO_HEAD),
    ],
)
def test_a_classification_head(changes, expected):
    write('classifier/config.json', {'model_type': 'qwen3'})
    write('classifier/model.safetensors.index.json', {'weight_map': {'score.weight': 'a.safetensors'}})
    write('rm/checkpoint-2/args.json', {'task_type': 'seq_cls'})
    write('converted-with-new-head/args.json', {'task_type': 'seq_cls', 'to_mcore': True, 'model': 'base'})
    assert found({**SFT, 'task_type': 'seq_cls', **changes}) == expected


VARIES = 'evaluations-score-different-samples'
MISSES = 'evaluation-misses-samples'


@pytest.mark.parametrize(
    'size, changes, expected',
    [
        (8, {}, ''),
        (10, {}, VARIES),
        (9, {}, MISSES),  # The sampler always drops the last sample.
        (1, {}, MISSES),
        (2, {}, ''),  # Both samples count twice.
        (10, {'eval_steps': 500}, MISSES),
        (10, {'eval_iters': 0}, ''),
        (10, {'rlhf_type': 'grpo'}, ''),
        (8, {'eval_iters': 1}, VARIES),
        (8, {'eval_iters': 2}, ''),
        (8, {'eval_iters': 1, 'eval_steps': 500}, ''),
        (8, {'packing': True}, VARIES),  # The number of packs is not known before the job has run.
        (8, {'val_dataset': ['val.jsonl#6']}, VARIES),
        (8, {'val_dataset': [], 'split_dataset_ratio': 0.1}, VARIES),
        (10, {'val_dataset': [], 'split_dataset_ratio': 0.0}, ''),
    ],
)
def test_evaluation(size, changes, expected):
    write('val.jsonl', *[{}] * size)
    assert found({**SFT, 'val_dataset': ['val.jsonl'], **changes}) == expected


def test_the_log_states_the_size_of_a_validation_set_that_is_gone():
    flags = {**SFT, 'val_dataset': ['gone.jsonl']}
    assert found(flags, [summary(val_dataset='5.0±1.0, min=4.0, max=6.0, size=12')]) == ''
    assert found(flags, [summary(val_dataset='5.0±1.0, min=4.0, max=6.0, size=14')]) == VARIES


@pytest.mark.parametrize(
    'size, changes, drifts',
    [
        (7, {}, True),
        (8, {}, False),
        (7, {'num_train_epochs': 1}, False),
        (9, {}, False),  # The leftover samples add up to a step only in the fourth epoch.
        (9, {'num_train_epochs': 4}, True),
        (7, {'micro_batch_size': 4}, False),
        (7, {'save_strategy': 'steps'}, False),
        (8, {'dataset': ['org/on-a-hub']}, True),
    ],
)
def test_saving_by_epoch(size, changes, drifts):
    write('rows.jsonl', *[{}] * size)
    flags = {**SFT, 'dataset': ['rows.jsonl'], 'save_strategy': 'epoch', 'num_train_epochs': 3, 'micro_batch_size': 1}
    assert found({**flags, **changes}) == ('saves-drift-from-epoch-ends' if drifts else '')


DELETED = 'best-checkpoint-is-deleted'
NO_BEST = 'no-best-checkpoint-is-chosen'


@pytest.mark.parametrize(
    'changes, best, ms_swift, expected',
    [
        ({}, None, '4.6.0', ''),
        ({}, None, '4.0.2', DELETED),
        ({'world_size': 1}, None, '4.0.2', ''),
        ({'use_flash_attn': True}, None, '4.6.0', DELETED),
        ({'use_flash_attn': True}, 'elsewhere/checkpoint-4', '4.6.0', ''),
        ({}, 'elsewhere/checkpoint-2', '4.6.0', DELETED),
        ({'save_total_limit': 3}, 'elsewhere/checkpoint-2', '4.6.0', ''),  # The user has deleted it.
        ({'metric_for_best_model': 'eval_loss'}, None, '4.6.0', f'{DELETED} {NO_BEST}'),
        ({'metric_for_best_model': 'eval_loss', 'save_total_limit': None}, None, '4.6.0', NO_BEST),
        ({'metric_for_best_model': 'eval_loss', 'val_dataset': []}, None, '4.6.0', ''),
    ],
)
def test_the_best_checkpoint(changes, best, ms_swift, expected):
    os.makedirs('run/checkpoint-4')
    os.makedirs('run/checkpoint-6')
    flags = {**SFT, 'val_dataset': ['val.jsonl'], 'save_total_limit': 2, 'world_size': 2, **changes}
    log = [summary(best_model_checkpoint=best, val_dataset='size=8')]
    assert found(flags, log, ms_swift=ms_swift) == expected


ASK = {'role': 'user', 'content': 'Q'}
IGNORED = 'column-is-ignored'
MASKED = 'masked-responses-are-trained'
LOST = 'rows-of-other-formats-are-lost'
NUMBER = 'text-is-read-as-a-number'
NO_THINK_BLOCK = "TemplateMeta(thinking_prefix='', non_thinking_prefix='', history_thinking_prefix='')"
THINK_BLOCK = r"TemplateMeta(thinking_prefix='<think>\n', non_thinking_prefix='', history_thinking_prefix='')"


def chat(*responses):
    """Return a dialogue whose responses have these extra keys."""
    messages = []
    for fields in responses:
        messages += [ASK, {'role': 'assistant', 'content': 'A', **fields}]
    return {'messages': messages}


@pytest.mark.parametrize(
    'rows, changes, expected',
    [
        ([chat({})], {}, ''),
        ([{'Query': 'Q', 'response': '007'}], {}, ''),
        ([{'instruction': 'Q', 'input': '', 'output': 'A', 'text': 'both'}], {}, ''),
        ([{'instruction': 'Q', 'output': 'A', 'text': 'both'}], {}, IGNORED),
        ([{'query': 'Q', ' response': 'A'}], {}, IGNORED),
        ([{'query': 'Q', ' response': 'A'}], {'columns': {' response': 'response'}}, ''),
        ([{'query': 'Q', ' response': 'A'}], {'rlhf_type': 'grpo'}, ''),
        ([{'query': 'Q', ' response': 'A'}], {'external_plugins': ['plugin.py']}, f'{IGNORED}?'),
        ([{'prompt': 'Q', 'question': 'Q', 'response': 'A'}], {}, IGNORED),
        ([{'query': 'Q', 'response': 7}], {}, NUMBER),
        ([{'query': 'Q', 'response': '2024-01-01'}], {}, NUMBER),
        ([{'query': 'Q', 'response': '2024-01-01'}, {'query': 'Q', 'response': 'Never'}], {}, ''),
        ([chat({'content': 4})], {}, NUMBER),
        ([chat({}), chat({'weight': 0}, {})], {}, MASKED),
        ([chat({'train': False}, {})], {'loss_scale': 'last_round'}, ''),
        ([chat({}, {'train': False})], {'loss_scale': 'last_round'}, MASKED),
        ([chat({'weight': 0, 'loss': False}, {})], {}, ''),
        ([chat({'weight': 1})], {}, ''),
        ([chat({'weight': 0})], {'task_type': 'embedding'}, ''),
        ([chat({'weight': 0.5})], {'is_binary_loss_scale': False}, MASKED),
        ([chat({'content': None, 'function_call': {'name': 'f'}})], {}, LOST),
        ([{'messages': [{'role': 'developer', 'content': 'S'}, *chat({})['messages']]}], {}, LOST),
        ([chat({}), {'query': 'Q', 'response': 'A'}], {}, LOST),
        ([{'conversations': [{'from': 'human', 'value': 'Q'}, {'from': 'gpt', 'value': 'A'}]}], {}, ''),
        ([chat({'reasoning_content': 'Hm.'})], {'template_meta': THINK_BLOCK}, 'reasoning-is-left-out'),
        ([chat({'reasoning_content': 'Hm.'})], {'template_meta': NO_THINK_BLOCK}, 'template-has-no-think-block'),
        ([chat({'reasoning_content': 'Hm.', 'content': '<think>Hm.</think>A'})], {}, ''),
        ([chat({'reasoning_content': ''})], {'template_meta': NO_THINK_BLOCK}, ''),
        ([chat({'loss_scale': 0.5})], {'loss_scale': 'default+ignore_empty_think'}, 'weights-count-as-one'),
        ([chat({'loss_scale': 0.5})], {'is_binary_loss_scale': False}, ''),
        ([chat({'loss_scale': 0.5})], {'loss_scale': 'hermes'}, ''),
        ([chat({'loss_scale': 0}, {})], {}, ''),
        ([chat({}, {'loss': False})], {}, 'end-of-masked-response-is-trained'),
        ([chat({'loss': False}, {})], {}, ''),
        ([{'messages': [None, 3, {'role': ['x']}, {'role': 'assistant', 'content': 'A', 'tool_calls': '['}]}], {}, ''),
    ],
)
def test_rows(tmp_path, rows, changes, expected):
    write(tmp_path / 'rows.jsonl', *rows)
    write(tmp_path / 'array.json', rows)
    assert found({**SFT, 'dataset': [f'{tmp_path}/rows.jsonl#500'], **changes}) == expected
    assert found({**SFT, 'dataset': ['org/on-a-hub', f'{tmp_path}/array.json'], **changes}) == expected


@pytest.mark.parametrize(
    'content, expected',
    [
        (b'query,response\na,007\nb,x\n', ''),
        (b'query,response\na,007\nb,1.50\n', NUMBER),
        (b'query, response\na, b\n', IGNORED),
        (b'query,response\na,b,\n', IGNORED),
        ('query,response\n问,答\n'.encode('utf-8-sig'), ''),
        ('query,response\n问题,答案\n'.encode('gbk'), 'encoding-is-not-utf8'),
        (('query,response\n' + '问题,答案\n' * SAMPLE_BYTES).encode(), ''),  # The sample ends within a character.
    ],
    ids=['text', 'numbers', 'space', 'extra-cell', 'bom', 'gbk', 'long'],
)
def test_tables(tmp_path, content, expected):
    (tmp_path / 'rows.csv').write_bytes(content)
    assert found({**SFT, 'dataset': [f'{tmp_path}/rows.csv']}) == expected


def test_old_releases_ignore_a_loss_scale_of_0(tmp_path):
    write(tmp_path / 'rows.jsonl', chat({'loss_scale': 0}, {}))
    assert found({**SFT, 'dataset': [f'{tmp_path}/rows.jsonl']}, ms_swift='4.1.3') == 'weights-count-as-one'


def test_a_file_that_is_newer_than_the_run_is_only_a_hint(tmp_path):
    write(tmp_path / 'rows.jsonl', chat({'weight': 0}, {}))
    write('run/args.json', {})
    flags = {**SFT, 'dataset': [f'{tmp_path}/rows.jsonl']}
    assert found(flags, []) == MASKED
    os.utime('run/args.json', (0, 0))
    assert found(flags, []) == f'{MASKED}?'


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / 'pipe.jsonl')  # Opening it would block.
    paths = [f'{tmp_path}/pipe.jsonl', str(tmp_path), f'{tmp_path}/gone.jsonl']
    assert found({**SFT, 'dataset': paths}) == ''


@pytest.mark.parametrize('name', NAMES)
def test_each_text_is_translated(name):
    patch = next(patch for patch in PATCHES if patch.name == name)
    assert patch.wrong_results
    for declared in patch.wrong_results:
        result = declared.result
        for text in filter(None, (result.when, result.consequence, result.advice)):
            assert in_chinese(text) != text
