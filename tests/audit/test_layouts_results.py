"""Each declaration about layouts, routers and offloading finds the jobs that it affects, and no others."""

import json
import struct

import pytest

from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs
from swift_guard.patches import PATCHES

RELEASES = {
    'ms-swift': '4.6.0',
    'mcore-bridge': '1.6.5',
    'megatron-core': '0.16.1',
    'transformer-engine': '2.13.0',
    'mindspeed': None,
}
DEFAULTS = {
    'task_type': 'causal_lm',
    'tuner_type': 'full',
    'target_modules': ['all-linear'],
    'clip_grad': 1.0,
    'micro_batch_size': 1,
    'global_batch_size': 16,
    'padding_free': True,
    'calculate_per_token_loss': True,
    'loss_scale': 'default',
    'expert_tensor_parallel_size': 1,
    'data_parallel_sharding_strategy': 'optim_grads_params',
    'gradient_accumulation_fusion': True,
    'bf16': True,
}


def model(family, **config):
    """Return the part of a case that describes its model. In a case, `config` and `releases` are not flags."""
    return {'model_type': family, 'config': {'model_type': family, 'num_hidden_layers': 4, 'vocab_size': 384, **config}}


def gone(family):
    """Return the part of a case for a MoE model whose config.json is nowhere."""
    return {'model_type': family, 'config': None, 'model_info': 'ModelInfo(is_moe_model=True)'}


def on(**releases):
    return {'releases': {name.replace('_', '-'): version for name, version in releases.items()}}


DENSE = model('qwen3')
TIED = model('llama', tie_word_embeddings=True)
MOE = model('qwen3_moe', num_experts=8)
GLM = model('glm4_moe', n_routed_experts=8)
DEEPSEEK = model('deepseek_v3', n_routed_experts=8, kv_lora_rank=16, scoring_func='sigmoid', first_k_dense_replace=1)
HYBRID = model('qwen3_5') | {'is_multimodal': True}
HYBRID_MOE = model('qwen3_5_moe', num_experts=8) | {'is_multimodal': True}

TP = {'tensor_model_parallel_size': 2}
SP = TP | {'sequence_parallel': True}
EP = {'expert_model_parallel_size': 2}
CP = {'context_parallel_size': 2}
DP = {'data_parallel_size': 2, 'world_size': 2}
LORA = {'tuner_type': 'lora'}
ATTENTION_LORA = LORA | {'target_modules': ['linear_qkv', 'linear_proj']}
ROUTER_LORA = LORA | {'target_modules': ['all-linear', 'all-router']}
NO_CLIPPING = {'clip_grad': 0}
PADDED = {'padding_free': False}
PER_BATCH = {'calculate_per_token_loss': False}
DPO = {'rlhf_type': 'dpo'} | PER_BATCH
FSDP = {'use_megatron_fsdp': True}
ONE_MICRO_BATCH = {'micro_batch_size': 16}
OPTIM = {'data_parallel_sharding_strategy': 'optim'}
MTP = {'mtp_num_layers': 1} | CP
UNCOMPRESSED_QUERIES = model('deepseek_v2', kv_lora_rank=16, q_lora_rank=None)
NEWEST = on(mcore_bridge='1.8.0', megatron_core='0.21.0')
OLD_NPU = on(mindspeed='0.12.1', transformer_engine=None)
OFFLOAD = {'optimizer_cpu_offload': True, 'use_precision_aware_optimizer': True, 'optimizer_offload_fraction': 0.5}
FP32 = {'bf16': False}
GKD = {'rlhf_type': 'gkd', 'teacher_size': 392} | TP
AUX = MOE | {'moe_aux_loss_coeff': 1e-3}
Z_LOSS = MOE | {'moe_z_loss_coeff': 1e-3}
GLOBAL_AUX = AUX | {'moe_router_load_balancing_type': 'global_aux_loss'}
SEQUENCE_AUX = AUX | DEEPSEEK | PADDED | {'micro_batch_size': 2}
BLOCK = PADDED | {
    'recompute_granularity': 'full',
    'recompute_method': 'block',
    'recompute_num_layers': 2,
    'micro_batch_size': 2,
}
FIRST_LAYER_FROZEN = {'freeze_parameters': ['decoder.layers.0']}

# A patch and its declaration -> the jobs that are affected, possibly affected, and not affected.
CASES = {
    ('sharded-grad-norm', 'embedding-undercounted-in-clipping'): {
        'yes': [
            TP,
            TP | on(megatron_core='0.17.1'),
            TP | {'freeze_parameters': ['embedding']},
            TP | LORA | {'modules_to_save': ['word_embeddings']},
            TP | LORA | {'modules_to_save': ['all-embedding']},
            TP | LORA | {'modules_to_save': ['output_layer']},
            TP | {'freeze_llm': True},  # a text model ignores this flag
        ],
        'no': [
            {},
            TP | LORA,
            TP | NO_CLIPPING,
            TP | FSDP,
            TP | {'perform_initialization': True},
            TP | on(megatron_core='0.18.0'),
            TP | TIED | {'freeze_parameters': ['embedding']},
            TP | HYBRID | {'freeze_llm': True},
            TP | LORA | {'task_type': 'seq_cls', 'modules_to_save': ['output_layer']},
        ],
    },
    ('sharded-grad-norm', 'embedding-undercounted-in-log'): {'yes': [TP | NO_CLIPPING], 'no': [TP, NO_CLIPPING]},
    ('replicated-grad-norm', 'copies-overcounted-in-clipping'): {
        'yes': [
            TP | LORA,
            TP | LORA | {'target_modules': ['linear_fc1']},
            TP | LORA | {'target_regex': r'.*layers\.3\..*linear_qkv'},
            TP | {'task_type': 'seq_cls'},
            SP | DEEPSEEK,
            TP | HYBRID | {'tuner_type': 'lora_llm', 'freeze_llm': True},
        ],
        'no': [
            TP,
            LORA,
            TP | LORA | NO_CLIPPING,
            TP | LORA | on(megatron_core='0.17.0'),
            SP | MOE | LORA | {'target_modules': ['linear_fc1']},
            TP | HYBRID | LORA | {'freeze_llm': True},
        ],
    },
    ('replicated-grad-norm', 'copies-overcounted-in-log'): {'yes': [TP | LORA | NO_CLIPPING], 'no': [TP | LORA]},
    ('expert-grad-norm', 'experts-undercounted-in-clipping'): {
        'yes': [
            MOE | SP | EP,
            MOE | SP | EP | LORA,
            MOE | SP | {'expert_tensor_parallel_size': 2},
            MOE | SP | EP | OLD_NPU,
            SP | EP | model('gpt_oss', num_local_experts=8) | on(transformer_engine='2.12.0'),
        ],
        'no': [
            MOE | SP,
            MOE | EP,
            SP | EP,
            MOE | SP | EP | ATTENTION_LORA,
            MOE | SP | EP | {'moe_grouped_gemm': False},
            MOE | SP | EP | on(transformer_engine='2.12.0'),
            MOE | SP | EP | on(megatron_core='0.19.0'),
        ],
    },
    ('expert-grad-norm', 'experts-undercounted-in-log'): {'yes': [MOE | SP | EP | NO_CLIPPING], 'no': [MOE | SP | EP]},
    ('expert-gradients', 'experts-summed-over-wrong-ranks'): {
        'yes': [
            MOE | SP,
            MOE | SP | LORA,
            MOE | DP | {'expert_tensor_parallel_size': 2},
            gone('qwen3_moe') | SP,
            MOE | SP | {'freeze_parameters_ratio': 0.5},
            MOE | SP | {'freeze_parameters_regex': '('},
            MOE | SP | {'freeze_parameters_ratio': 1, 'trainable_parameters_regex': 'experts'},
            MOE | SP | {'freeze_parameters_ratio': 1, 'trainable_parameters': ['mtp'], 'mtp_num_layers': 1},
        ],
        'no': [
            SP,
            MOE,
            MOE | SP | EP,
            MOE | SP | {'expert_tensor_parallel_size': 2},
            MOE | SP | ATTENTION_LORA,
            MOE | SP | {'freeze_parameters_regex': r'\.experts\.'},
            MOE | SP | {'freeze_parameters_ratio': 1, 'trainable_parameters_regex': 'router'},
            HYBRID_MOE | SP | {'freeze_parameters': ['language_model']},
            MOE | SP | on(megatron_core='0.19.0'),
        ],
    },
    ('gated-delta-gradients', 'projections-summed-twice'): {
        'yes': [
            HYBRID | SP,
            HYBRID | SP | LORA,
            HYBRID | SP | LORA | {'linear_decoupled_in_proj': True},
            gone('qwen3_next') | SP,
        ],
        'no': [
            SP,
            HYBRID | TP,
            HYBRID | SP | ATTENTION_LORA,
            HYBRID | SP | {'linear_decoupled_in_proj': True},
            HYBRID | SP | {'freeze_llm': True},
            HYBRID | SP | on(mcore_bridge='1.6.1'),
            HYBRID | SP | NEWEST,
        ],
    },
    ('gated-delta-gradients', 'output-norm-not-summed'): {
        'yes': [HYBRID | TP, HYBRID | TP | on(mcore_bridge='1.8.0')],
        'possibly': [HYBRID | TP | on(ms_swift='4.0.2')],
        'no': [TP, HYBRID, HYBRID | SP, HYBRID | TP | LORA, HYBRID | TP | NEWEST],
    },
    ('fsdp-lone-shard', 'lone-shard-not-accumulated'): {
        'yes': [FSDP, FSDP | TP, FSDP | MOE | DP | EP],
        'no': [
            {},
            FSDP | DP,
            FSDP | CP,
            FSDP | OPTIM,
            FSDP | ONE_MICRO_BATCH,
            FSDP | MOE | EP | {'data_parallel_size': 4},
            FSDP | MOE | DP | EP | ATTENTION_LORA,
        ],
    },
    ('fsdp-lone-shard', 'lone-shard-doubled'): {'yes': [FSDP | ONE_MICRO_BATCH], 'no': [FSDP, ONE_MICRO_BATCH]},
    ('fsdp-lone-shard', 'unsharded-gradients-overwritten'): {
        'yes': [FSDP | OPTIM, FSDP | OPTIM | DP],
        'possibly': [FSDP | OPTIM | {'gradient_accumulation_fusion': False}],
        'no': [FSDP, OPTIM, FSDP | OPTIM | ONE_MICRO_BATCH],
    },
    ('mtp-context-parallel', 'mtp-depends-on-the-cut'): {
        'yes': [MTP, MTP | DPO, MTP | LORA, MTP | on(ms_swift='4.0.2')],
        'no': [
            CP,
            {'mtp_num_layers': 1},
            MTP | {'rlhf_type': 'grpo'},
            MTP | {'mtp_loss_scaling_factor': 0},
            MTP | NEWEST,
        ],
    },
    ('mtp-refusal', 'mtp-shifted-within-shards'): {
        'yes': [MTP | NEWEST | PADDED, MTP | NEWEST | HYBRID, MTP | on(mcore_bridge='1.8.0')],
        'no': [MTP | PADDED, MTP | NEWEST, CP | NEWEST | PADDED],
    },
    ('query-norm-refusal', 'queries-get-extra-norm'): {
        'yes': [UNCOMPRESSED_QUERIES | NEWEST, UNCOMPRESSED_QUERIES | LORA | on(megatron_core='0.19.0')],
        'no': [
            UNCOMPRESSED_QUERIES | on(megatron_core='0.18.2'),
            model('deepseek_v2', kv_lora_rank=16, q_lora_rank=24) | NEWEST,
            model('deepseek_v2', kv_lora_rank=16) | NEWEST,
            model('qwen3', q_lora_rank=None) | NEWEST,
        ],
    },
    ('loss-normalisation', 'gradient-grows-with-ranks'): {
        'yes': [DP | {'rlhf_type': 'dpo'}, CP | {'task_type': 'embedding'}],
        'no': [DP, DP | DPO, TP | {'rlhf_type': 'dpo'}, DP | {'rlhf_type': 'gkd'}],
    },
    ('loss-normalisation', 'tokens-weighted-by-shard'): {
        'yes': [CP | PER_BATCH, CP | PER_BATCH | PADDED | {'loss_scale': 'all'}],
        'possibly': [CP | PER_BATCH | {'loss_scale': 'all'}],
        'no': [CP, PER_BATCH, CP | DPO, CP | PER_BATCH | {'task_type': 'seq_cls'}],
    },
    ('lora-gradients', 'latent-attention-lora-not-summed'): {
        'yes': [
            DEEPSEEK | SP | LORA,
            gone('deepseek_v3') | SP | LORA,
            DEEPSEEK | SP | LORA | on(megatron_core='0.19.0', mcore_bridge='1.6.4'),
        ],
        'no': [
            DEEPSEEK | SP,
            DEEPSEEK | LORA,
            GLM | SP | LORA,
            DEEPSEEK | SP | ATTENTION_LORA,
            DEEPSEEK | SP | LORA | on(megatron_core='0.17.0'),
            DEEPSEEK | SP | LORA | on(mindspeed='0.16.0'),
        ],
    },
    ('lora-gradients', 'router-lora-not-summed'): {
        'yes': [MOE | SP | ROUTER_LORA | OLD_NPU],
        'no': [
            MOE | SP | ROUTER_LORA,
            MOE | SP | LORA | OLD_NPU,
            MOE | ROUTER_LORA | OLD_NPU,
            MOE | SP | ROUTER_LORA | on(mindspeed='0.15.0'),
        ],
    },
    ('offload-fp32-gradients', 'device-weights-never-updated'): {
        'yes': [OFFLOAD | FP32, OFFLOAD | FP32 | {'optimizer_offload_fraction': 0}],
        'no': [
            OFFLOAD,
            OFFLOAD | FP32 | {'optimizer_offload_fraction': 1},
            OFFLOAD | FP32 | {'optimizer_cpu_offload': False},
            OFFLOAD | FP32 | {'use_precision_aware_optimizer': False},
        ],
    },
    ('offload-fp32-gradients', 'fp32-weights-never-updated'): {
        'possibly': [OFFLOAD | gone('deepseek_v4')],
        'no': [OFFLOAD, gone('deepseek_v4'), OFFLOAD | gone('deepseek_v4') | LORA],
    },
    ('teacher-vocabulary', 'unlike-tokens-compared'): {
        'yes': [GKD, GKD | {'teacher_size': 376}],
        'possibly': [GKD | {'teacher_size': 383}],
        'no': [
            GKD | {'teacher_size': 384},
            GKD | {'tensor_model_parallel_size': 1},
            GKD | {'gkd_logits_topk': 16},
            GKD | {'rlhf_type': 'grpo'},
            TP | {'rlhf_type': 'gkd'},
        ],
    },
    ('aux-loss', 'aux-loss-divided-by-shards'): {
        'yes': [AUX | SP, Z_LOSS | CP, MOE | CP | {'megatron_extra_kwargs': {'moe_aux_loss_coeff': 1e-3}}],
        'no': [
            AUX,
            MOE | SP,
            AUX | SP | DENSE,
            AUX | SP | DPO,
            AUX | SP | {'moe_router_load_balancing_type': 'none'},
            AUX | SP | on(megatron_core='0.19.0'),
        ],
    },
    ('aux-loss', 'aux-loss-divided-by-cp'): {
        'yes': [AUX | CP | DPO | on(megatron_core='0.15.3')],
        'no': [AUX | CP | DPO, AUX | CP | on(megatron_core='0.15.3')],
    },
    ('aux-loss', 'aux-loss-grows-with-prompts'): {
        'yes': [AUX, AUX | {'rlhf_type': 'gkd'}, AUX | NEWEST],
        'no': [MOE, AUX | PER_BATCH, AUX | {'loss_scale': 'all'}],
    },
    ('aux-loss', 'seq-aux-loss-divided-by-micro-batch'): {
        'yes': [SEQUENCE_AUX, SEQUENCE_AUX | {'padding_free': True, 'attention_backend': '<AttnBackend.unfused: 3>'}],
        'no': [
            SEQUENCE_AUX | MOE,
            SEQUENCE_AUX | {'padding_free': True},
            SEQUENCE_AUX | {'micro_batch_size': 1},
            SEQUENCE_AUX | on(megatron_core='0.15.3'),
        ],
    },
    ('aux-loss', 'global-aux-loss-divided-by-dp'): {
        'yes': [
            GLOBAL_AUX | DP,
            MOE
            | DP
            | {'moe_router_load_balancing_type': ['aux_loss', 'global_aux_loss'], 'moe_aux_loss_coeff': [0, 1]},
        ],
        'no': [GLOBAL_AUX, AUX | DP],
    },
    ('aux-loss', 'aux-loss-counts-pad-tokens'): {'yes': [AUX | CP | DPO], 'no': [AUX, AUX | CP | PADDED]},
    ('aux-loss', 'z-loss-weighted-by-shard'): {
        'yes': [Z_LOSS | CP | PADDED | DPO],
        'no': [Z_LOSS | CP | PADDED, Z_LOSS | PADDED | DPO, AUX | CP | PADDED | DPO],
    },
    ('recompute-padding', 'pad-tokens-counted'): {
        'yes': [AUX | BLOCK, GLM | BLOCK, AUX | BLOCK | DPO | {'micro_batch_size': 1}],
        'no': [
            MOE | BLOCK,
            GLM | BLOCK | LORA,
            AUX | BLOCK | {'padding_free': True},
            AUX | BLOCK | {'micro_batch_size': 1},
            AUX | BLOCK | {'recompute_method': 'uniform'},
            AUX | BLOCK | {'pipeline_model_parallel_size': 2},  # every layer of a stage is recomputed
            AUX | BLOCK | on(megatron_core='0.15.3'),
            AUX | BLOCK | on(mcore_bridge='1.3.2'),
        ],
    },
    ('frozen-router-bias', 'frozen-bias-moves'): {
        'yes': [
            GLM | FIRST_LAYER_FROZEN,
            GLM | {'freeze_parameters_regex': 'router'},
            GLM | {'freeze_parameters_ratio': 0.5},
            GLM | LORA | on(mcore_bridge='1.6.4'),
            gone('glm4v_moe') | {'is_multimodal': True, 'freeze_llm': True},
        ],
        'no': [
            GLM,
            GLM | LORA,
            MOE | FIRST_LAYER_FROZEN,
            DEEPSEEK | FIRST_LAYER_FROZEN,  # that layer is dense
            GLM | {'freeze_parameters_regex': 'self_attention'},
            GLM | FIRST_LAYER_FROZEN | {'megatron_extra_kwargs': {'moe_router_bias_update_rate': 0}},
        ],
    },
    ('router-bias-precision', 'bias-rounded'): {
        'yes': [GLM, DEEPSEEK | LORA, gone('deepseek_v3'), GLM | {'stored_bias': 'F32'}],
        'no': [
            MOE,
            gone('qwen3_moe'),
            GLM | FP32,
            GLM | {'mcore_model': 'converted'},
            GLM | {'stored_bias': 'BF16'},
            model('deepseek_v3', n_routed_experts=8),  # unpatched ms-swift gives this model no bias
        ],
    },
}
ROWS = [
    pytest.param(key, case, expected, id=f'{key[1]}-{expected}-{index}')
    for key, groups in CASES.items()
    for expected, cases in groups.items()
    for index, case in enumerate(cases)
]
OWN_PATCHES = {patch for patch, _ in CASES}


def write_config(folder, config):
    folder.mkdir()
    (folder / 'config.json').write_text(json.dumps(config))
    return str(folder)


def facts(case, folder, record=None):
    """Return the facts of a run in `folder`, and write the files that the case describes."""
    flags = DEFAULTS | DENSE | case
    if flags['config']:
        flags['model'] = write_config(folder / 'model', flags['config'])
    if 'teacher_size' in flags:
        flags['teacher_model'] = write_config(folder / 'teacher', {'vocab_size': flags['teacher_size']})
    if 'stored_bias' in flags:
        tensor = {'dtype': flags['stored_bias'], 'shape': [0], 'data_offsets': [0, 0]}
        header = json.dumps({'model.layers.0.mlp.gate.e_score_correction_bias': tensor}).encode()
        (folder / 'model/model.safetensors').write_bytes(struct.pack('<Q', len(header)) + header)
    return JobFacts(flags, Releases(RELEASES | flags.get('releases', {})), Outputs(folder), record or {})


def answers(job):
    """Return 'yes' or 'possibly' for each declaration of this file's patches that finds the job."""
    audit = findings.examine(job)
    assert not OWN_PATCHES & set().union(*audit.unchecked.values()), audit.unchecked
    found = {}
    for finding in audit.findings:
        if finding.patch in OWN_PATCHES:
            found[finding.patch, finding.name] = 'yes' if finding.is_certain else 'possibly'
    return found


@pytest.mark.parametrize('key, case, expected', ROWS)
def test_the_declaration_finds_only_affected_jobs(key, case, expected, tmp_path):
    job = facts(case, tmp_path)
    assert answers(job).get(key, 'no') == expected
    job.flags['to_hf'] = True
    assert not answers(job)


def test_every_declaration_has_cases():
    own = [patch for patch in PATCHES if patch.name in OWN_PATCHES]
    assert {(patch.name, declared.name) for patch in own for declared in patch.wrong_results} == set(CASES)


@pytest.mark.parametrize('case', [{}, LORA, DPO, MOE, DP, gone('qwen3_moe')])
def test_a_plain_job_has_no_fault(case, tmp_path):
    assert not answers(facts(case, tmp_path))


def write_log(folder, norms):
    """Write a log with these gradient norms, which are given by step."""
    lines = [{'iteration': f'{step}/{max(norms)}', 'grad_norm': norm} for step, norm in norms.items()]
    (folder / 'logging.jsonl').write_text(''.join(f'{json.dumps(line)}\n' for line in lines))


@pytest.mark.parametrize(
    'case, norms, name',
    [
        (TP, {1: 0.2, 2: 0.7}, 'embedding-undercounted-in-log'),
        (TP, {1: 0.2, 2: 0.8}, 'embedding-undercounted-in-clipping'),  # the true norm may be above 1
        (TP, {1: 0.2, 5: 0.7}, 'embedding-undercounted-in-clipping'),  # so may that of a step that is not logged
        (TP, {1: 0.2, 5: 0.3}, 'embedding-undercounted-in-log'),
        (TP, dict.fromkeys(range(1, 100), 0.2), 'embedding-undercounted-in-log'),
        (TP, dict.fromkeys(range(1, 2000), 0.2), 'embedding-undercounted-in-clipping'),  # too long to be read in full
        (TP | {'clip_grad': 0.1}, {1: 0.2, 2: 0.2}, 'embedding-undercounted-in-clipping'),
        (TP | LORA, {1: 0.2, 2: 0.9}, 'copies-overcounted-in-log'),
        (TP | LORA, {1: 1.1, 2: 0.2}, 'copies-overcounted-in-clipping'),
    ],
)
def test_a_wrong_norm_that_stays_below_the_threshold_changes_only_the_log(case, norms, name, tmp_path):
    write_log(tmp_path, norms)
    assert [found for _, found in answers(facts(case, tmp_path))] == [name]


def test_the_norms_of_a_patched_run_do_not_hide_that_the_fix_mattered(tmp_path):
    write_log(tmp_path, {1: 0.9})
    job = facts(TP | LORA, tmp_path, record={'patches': ['replicated-grad-norm']})
    assert 'copies-overcounted-in-clipping' in [finding.name for finding in findings.examine(job).corrected]


def test_a_teacher_that_is_gone_is_reported_as_unchecked(tmp_path):
    job = facts(TP | {'rlhf_type': 'gkd', 'teacher_model': str(tmp_path / 'gone')}, tmp_path)
    reason = "the teacher's config.json is not where --teacher_model says"
    assert findings.examine(job).unchecked[reason] == {'teacher-vocabulary'}


def test_new_tokens_count_towards_the_students_vocabulary(tmp_path):
    write_config(tmp_path / 'checkpoint-1', {'vocab_size': 512})
    (tmp_path / 'checkpoint-1/model.safetensors').touch()
    job = facts(GKD | {'teacher_size': 384, 'new_special_tokens': ['<new>']}, tmp_path)
    assert answers(job)['teacher-vocabulary', 'unlike-tokens-compared'] == 'yes'
