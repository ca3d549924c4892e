"""The wrong results of LoRA jobs are found from flags, configs and headers, and are not found where they are absent."""

import json

import pytest

from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs
from swift_guard.patches import PATCHES

NAMES = {
    'adapter-names',
    'adapter-reload',
    'adapter-targets',
    'expert-adapter',
    'lora-flags',
    'lora-merge',
    'lora-reshard',
    'lora-targets',
    'whole-adapter',
}
RELEASES = {'ms-swift': '4.6.0', 'mcore-bridge': '1.6.5', 'peft': '0.20.0', 'transformers': '5.19.0'}
LORA = {
    'tuner_type': 'lora',
    'target_modules': ['all-linear'],
    'lora_rank': 8,
    'lora_dropout': 0,
    'lora_bias': 'none',
    'freeze_vit': True,
    'freeze_aligner': True,
    'save_safetensors': True,
    'merge_lora': True,
    'save_steps': 500,
    'train_iters': 100,
    'finetune': True,
}
CONFIGS = {
    'qwen3': {},
    'qwen2': {},
    'llama': {'tie_word_embeddings': True},
    'qwen3_emb': {'model_type': 'qwen3'},
    'qwen3_moe': {'num_experts': 4},
    'qwen2_moe': {'num_experts': 4, 'shared_expert_intermediate_size': 8},
    'glm4_moe': {'n_routed_experts': 4, 'n_shared_experts': 1, 'first_k_dense_replace': 1},
    'gpt_oss': {'num_local_experts': 4},
    'qwen3_omni_moe': {'thinker_config': {'text_config': {'num_experts': 4}}},
    'qwen3_5_moe': {'text_config': {'num_experts': 4, 'shared_expert_intermediate_size': 8}},
    'qwen4_exp': {'text_config': {'num_experts': 4}},
    'qwen3_5': {'text_config': {}},
    'qwen3_vl': {'text_config': {}},
    'qwen2_vl': {'text_config': {}},
    'internvl': {'text_config': {}},
}
ATTENTION = ['model.layers.0.self_attn.q_proj', 'model.layers.0.self_attn.o_proj']
DENSE = ['model.layers.0.mlp.gate_proj', 'model.layers.0.mlp.down_proj']
EXPERTS = ['model.layers.1.mlp.experts.0.gate_proj', 'model.layers.1.mlp.experts.0.down_proj']
TP2 = {'tensor_model_parallel_size': 2}
BIASES = {'lora_bias': 'all'}
MINDSPEED = {'mindspeed': '0.15.3', 'torch-npu': '2.7.1'}


def write_tensors(path, tensors, by_transformers=False):
    """Write a safetensors file. `tensors` maps each name to its bytes."""
    header = {'__metadata__': {'format': 'pt'}} if by_transformers else {}
    offset = 0
    for name, data in tensors.items():
        header[name] = {'dtype': 'U8', 'shape': [len(data) // 2, 2], 'data_offsets': [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, 'little') + text + b''.join(tensors.values()))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_adapter(folder, modules, others=(), **config):
    names = [f'{module}.lora_A.weight' for module in modules] + list(others)
    write_tensors(folder / 'adapter_model.safetensors', {f'base_model.model.{name}': b'ab' for name in names})
    write_json(folder / 'adapter_config.json', config)
    return folder


@pytest.fixture
def audit(tmp_path):
    """Return a function that audits a LoRA job. Without `folder`, the job has not trained yet."""

    def examine(model, flags=(), folder=None, releases=(), record=(), base_is_gone=False):
        base = tmp_path / ('gone' if base_is_gone else 'base')
        if not base_is_gone:
            write_json(base / 'config.json', {'model_type': model, **CONFIGS[model]})
        is_multimodal = bool({'text_config', 'thinker_config'} & CONFIGS[model].keys())
        info = f'ModelInfo(is_moe_model={"experts" in str(CONFIGS[model])}, is_multimodal={is_multimodal})'
        all_flags = {**LORA, 'model_type': model, 'model_dir': str(base), 'model_info': info, **dict(flags)}
        job = JobFacts(all_flags, Releases({**RELEASES, **dict(releases)}), Outputs(folder), dict(record))
        return findings.examine(job)

    return examine


def names(found):
    """Return the names of our findings. An uncertain one ends in a question mark."""
    return {each.name + ('' if each.is_certain else '?') for each in found if each.patch in NAMES}


def faults(result):
    assert not NAMES & set().union(*result.unchecked.values()), result.unchecked
    return names(result.faults)


FROM_FLAGS = [
    ('qwen3', {}, []),
    ('qwen3', {'tuner_type': 'full', 'use_rslora': True, 'lora_dropout': 0.1, **BIASES}, []),
    # lora-flags
    ('qwen3', {'lora_dropout': 0.05}, ['dropout-ignored']),
    ('qwen3', {'use_rslora': True}, ['adapter-has-wrong-scale', 'rslora-ignored']),
    ('qwen3', {'use_rslora': True, 'save_safetensors': False}, ['rslora-ignored']),
    ('qwen3', {'use_rslora': True, 'lora_rank': 1}, []),
    # lora-merge
    ('qwen3', {'bf16': True, 'save_steps': 99}, ['saves-round-base-weights']),
    ('qwen3', {'bf16': True, 'save_steps': 100}, []),
    ('qwen3', {'save_steps': 10}, []),
    ('qwen3', {'bf16': True, 'save_steps': 10, 'merge_lora': False}, []),
    ('qwen3', {'bf16': True, 'train_iters': None}, ['saves-round-base-weights?']),
    ('qwen3', {'bf16': True, 'save_strategy': 'epoch', 'num_train_epochs': 2}, ['saves-round-base-weights']),
    ('qwen3', {'bf16': True, 'save_strategy': 'epoch', 'num_train_epochs': 1}, []),
    ('qwen3', {'bf16': True, 'save_steps': 60, 'finetune': False, 'adapters': ['/gone/checkpoint-60']}, []),
    ('qwen3', {'bf16': True, 'save_steps': 10, 'fp8_param_gather': True}, ['saves-round-fp8-or-fsdp-weights']),
    ('qwen3_vl', {}, []),
    ('qwen3_vl', {'freeze_aligner': False}, ['merged-copy-lacks-towers']),
    ('qwen3_vl', {'target_modules': ['linear_fc1']}, ['merged-copy-lacks-towers']),
    ('qwen3_vl', {'freeze_vit': False, 'target_modules': ['linear_qkv']}, []),
    ('qwen3_vl', {'freeze_vit': False, 'merge_lora': False}, []),
    ('qwen3_vl', {'freeze_vit': False, 'tuner_type': 'lora_llm'}, []),
    ('qwen3_vl', {'freeze_vit': False, 'language_model_only': True}, []),
    # lora-reshard
    ('qwen3', TP2, []),
    ('qwen3', {**TP2, 'save_safetensors': False}, ['export-has-scrambled-adapter?']),
    ('qwen3_moe', {**TP2, 'save_safetensors': False}, []),
    # whole-adapter
    ('llama', {'modules_to_save': ['word_embeddings']}, ['adapter-lacks-tied-head']),
    ('llama', {'modules_to_save': ['all-embedding'], 'task_type': 'embedding'}, []),
    ('llama', {'modules_to_save': ['output_layer']}, ['tied-head-not-trained']),
    ('qwen3', {'modules_to_save': ['word_embeddings']}, []),
    ('qwen3', {'modules_to_save': ['output_layer']}, []),
    ('qwen2', BIASES, ['adapter-lacks-biases']),
    ('qwen2', {**BIASES, 'merge_lora': False}, ['trained-biases-lost']),
    ('qwen3', BIASES, []),
    ('qwen3_moe', {'lora_dropout': 0.1}, ['dropout-ignored', 'peft-refuses-dropout']),
    ('qwen3_moe', {'lora_dropout': 0.1, 'target_modules': ['linear_qkv']}, ['dropout-ignored']),
    # adapter-targets, adapter-names and expert-adapter
    ('qwen3_moe', {}, []),
    ('qwen3_moe', {'target_modules': ['linear_fc2']}, []),
    ('qwen3_moe', {'target_modules': ['linear_fc1']}, ['peft-skips-routed-experts', 'skipped-lora-left-out?']),
    ('qwen2_moe', {}, ['peft-skips-routed-experts', 'skipped-lora-left-out?']),
    ('qwen3_omni_moe', {}, ['peft-skips-routed-experts', 'skipped-lora-left-out?']),
    ('glm4_moe', {}, ['peft-skips-dense-layers', 'skipped-lora-left-out?']),
    ('glm4_moe', {'target_modules': ['linear_qkv', 'experts.linear_fc2']}, []),
    ('glm4_moe', {'save_safetensors': False}, []),
    ('qwen2_vl', {}, ['peft-skips-qwen2-vl-adapter', 'skipped-lora-left-out?']),
    ('qwen2_vl', {'tuner_type': 'lora_llm'}, []),
    ('internvl', {}, []),
    (
        'internvl',
        {'freeze_vit': False, 'merge_lora': False},
        ['peft-skips-parts-of-internvl-adapter', 'skipped-lora-left-out?'],
    ),
    ('qwen3_emb', {}, ['skipped-lora-left-out']),
    ('qwen3_5_moe', {}, ['fused-experts-left-out']),
    ('qwen3_5_moe', {'freeze_llm': True}, []),
    ('qwen4_exp', {}, ['fused-experts-left-out?']),
    ('gpt_oss', {}, ['transposed-experts-left-out']),
    ('gpt_oss', {'target_modules': ['linear_proj']}, []),
    # adapter-reload
    ('qwen2', {**BIASES, 'save_safetensors': False}, ['export-lacks-biases']),
    ('qwen3', {'adapters': ['/a'], 'mcore_model': '/m', 'modules_to_save': ['x']}, ['base-overwrites-saved-modules']),
    ('qwen3', {'adapters': ['/a'], 'mcore_model': '/m', 'task_type': 'seq_cls'}, ['base-overwrites-saved-modules']),
    ('qwen3', {'adapters': ['/a'], 'mcore_model': '/m'}, []),
    ('qwen3', {'adapters': ['/a'], 'modules_to_save': ['x']}, []),
]


@pytest.mark.parametrize('model, flags, expected', FROM_FLAGS)
def test_a_job_that_has_not_trained(audit, model, flags, expected):
    assert faults(audit(model, flags)) == set(expected)


@pytest.mark.parametrize(
    'model, flags, releases, expected',
    [
        ('qwen3', {'use_rslora': True, 'lora_dropout': 0.1}, {'peft': '0.18.1'}, []),
        ('qwen3', {'use_rslora': True, 'lora_dropout': 0.1}, {'mcore-bridge': '1.8.0'}, []),
        ('qwen3', {}, MINDSPEED, ['layers-without-lora']),
        ('qwen3', {'target_modules': ['linear_qkv']}, MINDSPEED, []),
        ('qwen3_moe', {}, {'peft': '0.18.1'}, ['fused-experts-left-out']),
        ('qwen3_moe', {}, {'peft': '0.18.1', 'transformers': '4.57.0'}, []),
        ('qwen2_vl', {}, {'transformers': '4.57.0'}, ['peft-skips-qwen2-vl-adapter?', 'skipped-lora-left-out?']),
        ('qwen2_vl', {}, {'ms-swift': '4.1.3'}, []),  # This release saves no adapter beside a merged copy.
    ],
)
def test_other_releases(audit, model, flags, releases, expected):
    assert faults(audit(model, flags, releases=releases)) == set(expected)


@pytest.mark.parametrize(
    'model, flags, modules, others, config, expected',
    [
        ('qwen3', {}, ATTENTION, [], {}, []),
        ('qwen3', {}, ATTENTION[:1], [], {}, ['layers-without-lora']),
        ('qwen3', {'use_rslora': True}, ATTENTION, [], {'use_rslora': False}, ['rslora-ignored']),
        ('qwen3', {}, ATTENTION, [], {'use_rslora': True}, ['adapter-has-wrong-scale']),
        ('qwen2', BIASES, ATTENTION, ['model.norm.bias'], {}, []),
        ('qwen2', BIASES, ATTENTION, ['o_proj.lora_A.bias'], {}, ['adapter-lacks-biases']),
        ('llama', {'modules_to_save': ['word_embeddings', 'output_layer']}, [], [], {}, ['adapter-lacks-tied-head']),
        ('llama', {'modules_to_save': ['word_embeddings']}, [], ['lm_head.weight'], {}, []),
        ('glm4_moe', {}, DENSE + EXPERTS, [], {}, ['peft-skips-dense-layers', 'skipped-lora-left-out?']),
        ('glm4_moe', {}, DENSE + EXPERTS, [], {'target_parameters': ['mlp.down_proj.weight']}, []),
        ('glm4_moe', {}, EXPERTS, [], {}, []),
        ('qwen2_vl', {}, DENSE, [], {}, ['peft-skips-qwen2-vl-adapter', 'skipped-lora-left-out?']),
        ('qwen2_vl', {}, ['model.language_model.layers.0.mlp.down_proj'], [], {}, []),
        ('internvl', {}, ['language_model.model.layers.0.mlp.down_proj'], [], {}, []),
        ('qwen3_vl', {'freeze_vit': False}, ['model.visual.blocks.0.attn.qkv'], [], {}, []),
    ],
)
def test_a_lone_adapter_whose_base_is_gone(audit, tmp_path, model, flags, modules, others, config, expected):
    folder = write_adapter(tmp_path / 'checkpoint-1', modules, others, **config)
    assert faults(audit(model, flags, folder, base_is_gone=True)) == set(expected)


def test_a_healthy_adapter_of_a_patched_run_still_shows_that_the_fix_mattered(audit, tmp_path):
    folder = write_adapter(tmp_path / 'checkpoint-1', DENSE + EXPERTS, target_parameters=['mlp.down_proj.weight'])
    result = audit('glm4_moe', {}, folder, record={'patches': ['adapter-targets']})
    assert faults(result) == set()
    assert names(result.corrected) == {'peft-skips-dense-layers'}


def test_the_default_dropout_is_not_reported_for_a_job_that_would_have_warned(audit):
    record = {'patches': ['lora-flags'], 'settings': {'SWIFT_GUARD_LORA_FLAGS': 'warn'}}
    assert faults(audit('qwen3', {'lora_dropout': 0.05}, record=record)) == set()
    assert faults(audit('qwen3', {'lora_dropout': 0.1}, record=record)) == {'dropout-ignored'}


@pytest.mark.parametrize('release, expected', [('0.1.0', {'adapter-lacks-dt-bias'}), ('0.2.0', set())])
def test_the_first_release_left_out_dt_bias(audit, release, expected):
    result = audit('qwen3_5', BIASES, releases={'swift-guard': release}, record={'patches': ['whole-adapter']})
    assert faults(result) == expected


@pytest.mark.parametrize('modules, expected', [(ATTENTION, {'loaded-adapter-loses-layers'}), (ATTENTION[:1], set())])
def test_loading_an_adapter_on_mindspeed(audit, tmp_path, modules, expected):
    flags = {'adapters': [str(write_adapter(tmp_path / 'source', modules))]}
    assert faults(audit('qwen3', flags, releases=MINDSPEED)) == {'layers-without-lora', *expected}
    assert faults(audit('qwen3', flags)) == set()


@pytest.mark.parametrize(
    'model, flag, flags, expected',
    [
        ('qwen3', 'mcore_adapter', {}, ['job-loads-scrambled-adapter']),
        ('qwen3', 'mcore_ref_adapter', {}, ['job-loads-scrambled-adapter']),
        ('qwen3', 'mcore_adapter', {'to_mcore': True}, ['export-has-scrambled-adapter']),
        ('qwen3', 'mcore_adapter', TP2, []),
        ('qwen3', 'mcore_adapter', {'target_modules': ['linear_fc2']}, []),
        ('qwen3_moe', 'mcore_adapter', {}, []),
    ],
)
@pytest.mark.parametrize('file', ['checkpoint-5/args.json', 'args.json'], ids=['kept', 'rotated'])
def test_loading_an_adapter_of_tp_2(audit, tmp_path, file, model, flag, flags, expected):
    write_json(tmp_path / 'first' / file, TP2)
    assert faults(audit(model, {flag: str(tmp_path / 'first/checkpoint-5'), **flags})) == set(expected)


def test_the_tp_size_of_a_deleted_adapter_is_unknown(audit):
    result = audit('qwen3', {'mcore_adapter': '/gone/adapter'})
    assert 'lora-reshard' in result.unchecked['the adapter that --mcore_adapter names is gone, or has no args.json']


@pytest.mark.parametrize(
    'flags, expected',
    [
        ({'finetune': False, 'bf16': True}, ['resume-starts-with-base-biases']),
        ({'finetune': False}, []),
        ({'finetune': False, 'no_load_optim': True}, ['trained-biases-not-loaded']),
        ({'finetune': False, 'bf16': True, 'use_precision_aware_optimizer': True}, ['trained-biases-not-loaded']),
        ({}, ['trained-biases-not-loaded']),
        ({'to_mcore': True}, ['export-lacks-biases']),
    ],
)
def test_loading_an_adapter_with_trained_biases(audit, tmp_path, flags, expected):
    write_json(tmp_path / 'source/args.json', BIASES)
    flags = {'mcore_adapter': str(tmp_path / 'source'), **flags}
    assert faults(audit('qwen2', flags)) == set(expected)
    assert faults(audit('qwen3', flags)) == set()


@pytest.mark.parametrize(
    'model, flags, writer, expected',
    [
        ('qwen3_vl', {'freeze_vit': False}, 'trainer', ['merged-copy-lacks-towers']),
        ('qwen3_vl', {'freeze_vit': False}, 'megatron export', []),
        ('qwen3_vl', {'freeze_vit': False}, 'swift export', []),
        ('qwen3_5_moe', {}, 'trainer', []),
        ('qwen3_5_moe', {}, 'megatron export', []),
        ('qwen3_5_moe', {}, 'swift export', ['export-lacks-lora']),
        ('qwen2_vl', {}, 'swift export', ['export-lacks-lora']),
        ('qwen3_moe', {}, 'swift export', []),
        ('qwen3', {}, 'swift export', []),
        ('qwen3', TP2, 'trainer', []),
        ('qwen3', TP2, 'megatron export', ['export-has-scrambled-adapter?']),
        ('qwen3', {**TP2, 'no_save_optim': True}, 'megatron export', []),
        ('qwen3', {'use_rslora': True}, 'megatron export', ['rslora-ignored']),
        ('qwen3', {'use_rslora': True}, 'swift export', ['rslora-ignored', 'adapter-has-wrong-scale']),
        ('qwen2', BIASES, 'trainer', []),
        ('qwen2', BIASES, 'megatron export', ['export-lacks-biases']),
        ('qwen2', BIASES, 'swift export', ['adapter-lacks-biases']),
    ],
)
def test_a_lone_merged_model(audit, tmp_path, model, flags, writer, expected):
    folder = tmp_path / 'merged'
    write_tensors(folder / 'model.safetensors', {'model.norm.bias': b'ab'}, by_transformers=writer == 'swift export')
    if writer == 'trainer':
        (folder / 'latest_checkpointed_iteration.txt').write_text('1')
    assert faults(audit(model, flags, folder)) == set(expected)


@pytest.mark.parametrize('values, is_flagged', [(b'abcd', True), (b'abXY', False)], ids=['unchanged', 'merged'])
@pytest.mark.parametrize('patches', [[], ['expert-adapter']], ids=['unpatched-training', 'patched-training'])
def test_an_exports_values_are_compared_with_the_base(audit, tmp_path, patches, values, is_flagged):
    # The base fuses its experts and is sharded. The export is neither, and lies in the run's folder.
    fused = ['model.layers.1.mlp.experts.gate_up_proj', 'model.layers.1.mlp.experts.down_proj']
    write_tensors(tmp_path / 'base/shard.safetensors', dict.fromkeys(fused, b'abcdefgh'))
    write_json(
        tmp_path / 'base/model.safetensors.index.json', {'weight_map': dict.fromkeys(fused, 'shard.safetensors')}
    )
    write_adapter(tmp_path / 'run/checkpoint-1', EXPERTS)
    separate = {f'{name}.weight': values for name in EXPERTS}
    write_tensors(tmp_path / 'run/checkpoint-1-merged/model.safetensors', separate, by_transformers=True)

    result = audit('qwen3_5_moe', {'merge_lora': False}, tmp_path / 'run', record={'patches': patches})
    assert ('export-lacks-lora' in faults(result)) == is_flagged


def test_a_default_dense_job_has_only_minor_faults(audit):
    result = audit('qwen3', {'lora_dropout': 0.05, 'bf16': True, 'train_iters': 2000})
    assert {fault.result.severity.value for fault in result.faults if fault.patch in NAMES} == {'minor'}


def test_each_of_these_patches_declares_a_wrong_result():
    assert {patch.name for patch in PATCHES if patch.wrong_results} >= NAMES
