"""The wrong results of the patches in swift_guard/models/, on small folders and without any job."""

import json
from dataclasses import dataclass, field

import pytest

from scripts.doc_wrong_results import in_chinese
from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs
from swift_guard.patches import PATCHES

OWN_PATCHES = {
    'config-keys',
    'deepstack-features',
    'expert-layout',
    'llama4-attention',
    'missing-head',
    'mlp-names',
    'model-config',
    'moe-routing',
    'muse-lora',
    'ngram-gradients',
    'speech-weights',
    'weight-names',
}
DECLARED = [declared for patch in PATCHES if patch.name in OWN_PATCHES for declared in patch.wrong_results]
RELEASES = {'ms-swift': '4.6.0', 'mcore-bridge': '1.6.5'}


@dataclass
class Case:
    """A job, and the names of its wrong results. A name that ends in `?` is only possible."""

    expected: str
    config: dict
    flags: dict = field(default_factory=dict)
    base: list | dict | None = None  # the base model's tensor names, or their shapes by name
    saved: list | dict | None = None  # the same for checkpoint-1
    adapter: list | None = None  # the tensor names of an adapter in checkpoint-1
    loaded_adapter: list | None = None  # the tensor names of --adapters
    has_base: bool = True  # False if the base model's folder is gone
    first_loss: float | None = None
    rows: list | None = None
    releases: dict = field(default_factory=dict)
    patched: bool = False


def write_tensors(path, tensors):
    """Write only the header of a safetensors file."""
    if isinstance(tensors, list):
        tensors = dict.fromkeys(tensors, (1,))
    header = json.dumps({name: {'dtype': 'F32', 'shape': shape} for name, shape in tensors.items()}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, 'little') + header)


def job_of(case, folder):
    base = folder / 'base'
    run = folder / 'run'
    flags = {'model': str(base), 'model_type': case.config['model_type'], 'max_length': 4096, **case.flags}
    flags.setdefault('is_multimodal', bool({'text_config', 'thinker_config'} & case.config.keys()))
    if case.has_base:
        base.mkdir()
        (base / 'config.json').write_text(json.dumps(case.config))
    if case.base is not None:
        write_tensors(base / 'model.safetensors', case.base)
    if case.saved is not None:
        write_tensors(run / 'checkpoint-1/model.safetensors', case.saved)
        (run / 'checkpoint-1/config.json').write_text(json.dumps(case.config))
    if case.adapter is not None:
        write_tensors(run / 'checkpoint-1/adapter_model.safetensors', case.adapter)
    if case.loaded_adapter is not None:
        write_tensors(folder / 'adapter/adapter_model.safetensors', case.loaded_adapter)
        flags['adapters'] = [str(folder / 'adapter')]
    if case.first_loss is not None:
        (run / 'logging.jsonl').write_text(json.dumps({'loss': case.first_loss, 'iteration': '1/2'}) + '\n')
    if case.rows is not None:
        (folder / 'rows.jsonl').write_text(''.join(json.dumps(row) + '\n' for row in case.rows))
        flags['dataset'] = [f'{folder}/rows.jsonl#100']

    record = {'patches': sorted(OWN_PATCHES)} if case.patched else {}
    return JobFacts(flags, Releases({**RELEASES, **case.releases}), Outputs(run if run.exists() else None), record)


def model(model_type, **keys):
    return {'model_type': model_type, 'num_hidden_layers': 4, **keys}


def multimodal(model_type, outer=None, **keys):
    return {'model_type': model_type, **(outer or {}), 'text_config': model(f'{model_type}_text', **keys)}


def moe(model_type, **keys):
    return model(model_type, n_routed_experts=64, **keys)


def experts(hidden, size, is_published):
    shapes = {'gate_up_proj': [2 * size, hidden], 'down_proj': [hidden, size]}
    step = -1 if is_published else 1
    return {HEAD: [1], **{f'{MLP}.experts.{name}': [4, *shape[::step]] for name, shape in shapes.items()}}


def extra(**values):
    return {'megatron_extra_kwargs': values}


HEAD = 'lm_head.weight'
EMBEDDING = 'model.embed_tokens.weight'
MLP = 'model.layers.0.mlp'
JOINED = [f'{MLP}.gate_up_proj.weight']
SEPARATE = [f'{MLP}.gate_proj.weight', f'{MLP}.up_proj.weight']
FUSED_EXPERTS = [f'{MLP}.experts.gate_up_proj']
SEPARATE_EXPERTS = [f'{MLP}.experts.0.gate_proj.weight']
JOINED_LORA = [f'{MLP}.gate_up_proj.lora_B.weight']
EXPERT_LORA = [f'{MLP}.experts.0.gate_up_proj.lora_B.weight']

LORA = {'tuner_type': 'lora', 'target_modules': ['all-linear']}
EXPORT = {'to_hf': True}
NO_SAVE = {'save_safetensors': False}
COPYING = {'save_missing_weights': True}
MCORE = {'mcore_model': '/gone'}
TP_2 = {'tensor_model_parallel_size': 2, 'expert_tensor_parallel_size': 1}
SP = {**TP_2, 'sequence_parallel': True}
CP_2 = {'context_parallel_size': 2}
LONG = {'max_length': 16384}
PADDED = {'padding_free': False, 'micro_batch_size': 2}
TIED = {'tie_word_embeddings': True}
UNTIED = {'tie_word_embeddings': False}
OWN_CODE = {'auto_map': {'AutoConfig': 'own.Config'}}
SWIFT_4_0 = {'ms-swift': '4.0.2'}

QWEN3 = model('qwen3', **UNTIED)
GLM = model('glm4')
VL = multimodal('qwen3_vl')
VL_MOE = multimodal('qwen3_vl_moe', UNTIED, hidden_size=32, moe_intermediate_size=24)
SQUARE = multimodal('qwen3_vl_moe', UNTIED, hidden_size=32, moe_intermediate_size=16)
RESAVED = multimodal('qwen3_vl_moe', UNTIED, **TIED)
HUB = {'model': 'Qwen/Qwen3-VL-30B-A3B-Instruct'}
INTERNVL = {'model_type': 'internvl', 'text_config': model('qwen3', vocab_size=1000, **UNTIED)}
OMNI = {'model_type': 'qwen2_5_omni', 'thinker_config': multimodal('qwen2_5_omni')}
TALKER = ['talker.head.weight']
WINDOWED = model('qwen3', use_sliding_window=True, sliding_window=1024, max_window_layers=2)
LLAMA4 = multimodal('llama4')
YARN = {'rope_type': 'yarn', 'factor': 4.0}
LONGROPE = {'rope_type': 'longrope', 'original_max_position_embeddings': 2048}
MROPE = {'mrope_section': [2, 1, 1]}
ERNIE = moe('ernie4_5_moe')
V2_GROUPS = {'topk_method': 'group_limited_greedy', 'n_group': 8, 'topk_group': 3, 'num_experts_per_tok': 6}
MUSE = multimodal('muse_glimmer')
QWEN4 = multimodal('qwen4_exp')

GLM_NAMES = 'glm-saved-with-separate-names'
SCRAMBLED_LORA = 'joined-lora-loaded-scrambled'
SCRAMBLED = 'experts-loaded-scrambled'
NO_SPEECH = 'speech-generator-not-saved'
NO_CHUNKS = 'chunks-and-temperature-ignored'
NO_FIX = 'config-key-not-followed'
LOST = 'saved-model-lacks-weights'
WRONG_TOKENS = 'features-added-to-wrong-tokens'

CASES = {
    'a plain run': Case('', QWEN3, base=[EMBEDDING, HEAD], saved=[EMBEDDING, HEAD]),
    'another backend': Case('', GLM, {'bridge_backend': 'megatron-bridge'}),
    # mlp-names
    'GLM before training': Case(GLM_NAMES, GLM),
    'GLM saved wrongly': Case(GLM_NAMES, GLM, base=JOINED, saved=SEPARATE),
    'GLM saved rightly': Case('', GLM, base=JOINED, saved=JOINED),
    'GLM with the patch': Case(GLM_NAMES, GLM, base=JOINED, saved=JOINED, patched=True),
    'GLM with the patch, exported without': Case(f'{GLM_NAMES} {LOST}', GLM, base=JOINED, saved=SEPARATE, patched=True),
    'GLM on 4.0': Case('', GLM, releases=SWIFT_4_0),
    'GLM from 4.0, exported later': Case(GLM_NAMES, GLM, saved=SEPARATE, releases=SWIFT_4_0),
    'GLM without safetensors': Case('', GLM, NO_SAVE),
    'GLM adapter': Case(GLM_NAMES, GLM, LORA),
    'GLM adapter for attention': Case('', GLM, {**LORA, 'target_modules': ['linear_qkv']}),
    'GLM merged': Case(GLM_NAMES, GLM, {**LORA, 'target_modules': ['linear_qkv'], 'merge_lora': True}),
    'GLM tower': Case('', multimodal('glm4v'), saved=[*JOINED, 'model.visual.blocks.0.mlp.gate_proj.weight']),
    'copies planned': Case('untrained-copies-saved', moe('qwen3_moe'), COPYING, base=FUSED_EXPERTS),
    'copies of separate experts': Case('untrained-copies-saved', moe('qwen3_5_moe'), COPYING, base=SEPARATE_EXPERTS),
    'copies saved': Case('untrained-copies-saved', moe('qwen3_moe'), COPYING, saved=FUSED_EXPERTS + SEPARATE_EXPERTS),
    'copies in the same format': Case('', moe('qwen3_moe'), COPYING, base=SEPARATE_EXPERTS),
    'no copies': Case('', moe('qwen3_moe'), base=FUSED_EXPERTS),
    'copies loaded': Case('untrained-copies-loaded', GLM, NO_SAVE, base=JOINED + SEPARATE),
    'only trained names loaded': Case('', GLM, NO_SAVE, base=SEPARATE),
    'joined LoRA with TP': Case(SCRAMBLED_LORA, GLM, {**NO_SAVE, **TP_2}, loaded_adapter=JOINED_LORA),
    'joined LoRA on one rank': Case('', GLM, NO_SAVE, loaded_adapter=JOINED_LORA),
    'joined LoRA replaced': Case('', GLM, {**NO_SAVE, **TP_2, 'mcore_adapter': '/a'}, loaded_adapter=JOINED_LORA),
    'joined LoRA of whole experts': Case('', moe('gpt_oss'), TP_2, loaded_adapter=EXPERT_LORA),
    'a deleted GLM adapter': Case(f'{SCRAMBLED_LORA}?', GLM, {**NO_SAVE, **TP_2, 'adapters': ['/gone']}),
    'a deleted Qwen adapter': Case('', QWEN3, {**TP_2, 'adapters': ['/gone']}),
    # expert-layout
    'experts of transformers 5': Case(SCRAMBLED, VL_MOE, base=experts(32, 24, False)),
    'published experts': Case('', VL_MOE, base=experts(32, 24, True)),
    'experts converted earlier': Case(SCRAMBLED, VL_MOE, MCORE, base=experts(32, 24, False)),
    'experts that the patch does not load': Case('', VL_MOE, MCORE, base=experts(32, 24, False), patched=True),
    'deleted experts': Case(f'{SCRAMBLED}?', VL_MOE, has_base=False, saved=experts(32, 24, True)),
    'a config of transformers 4': Case('', {**VL_MOE, 'transformers_version': '4.57.0.dev0'}),
    'a config of transformers 5': Case(f'{SCRAMBLED}?', {**VL_MOE, 'transformers_version': '5.19.0'}),
    'square experts': Case('square-experts-saved-transposed', SQUARE, base=experts(32, 16, True)),
    'square experts saved rightly': Case('', SQUARE, base=experts(32, 16, True), saved=experts(32, 16, False)),
    'square experts in an adapter': Case('', SQUARE, LORA, base=experts(32, 16, True)),
    # missing-head
    'no head': Case('tied-head-not-loaded', INTERNVL, base=[EMBEDDING]),
    'InternVL with a head': Case('', INTERNVL, base=[EMBEDDING, HEAD]),
    'no head for a classifier': Case('', INTERNVL, {'task_type': 'seq_cls'}, base=[EMBEDDING]),
    'no head, and the outer config wins': Case('', INTERNVL, base=[EMBEDDING], releases={'mcore-bridge': '1.5.2'}),
    'a random loss': Case('tied-head-not-loaded', INTERNVL, has_base=False, saved=[HEAD], first_loss=6.9),
    'a NaN loss': Case('tied-head-not-loaded', INTERNVL, has_base=False, saved=[HEAD], first_loss=float('nan')),
    'a healthy loss': Case('', INTERNVL, has_base=False, saved=[HEAD], first_loss=2.0),
    'neither base nor log': Case('tied-head-not-loaded?', INTERNVL, has_base=False, saved=[HEAD]),
    'an untied model without a head': Case('untied-head-not-loaded', QWEN3, base=[EMBEDDING]),
    'a tied model without a head': Case('', model('qwen3', **TIED), base=[EMBEDDING]),
    # speech-weights
    'speech after mcore': Case(NO_SPEECH, OMNI, MCORE, base=TALKER),
    'speech after safetensors': Case('', OMNI, base=TALKER),
    'speech on 4.0': Case(NO_SPEECH, OMNI, base=TALKER, releases=SWIFT_4_0),
    'speech copied': Case('', OMNI, {**MCORE, **COPYING}, base=TALKER),
    'speech lost in an export': Case(NO_SPEECH, OMNI, has_base=False, saved=[HEAD]),
    'speech with the patch': Case(NO_SPEECH, OMNI, MCORE, base=TALKER, saved=TALKER, patched=True),
    'no speech in the base': Case('', {**OMNI, 'enable_audio_output': False}, MCORE),
    # config-keys
    'a resaved config': Case('head-replaced-by-embedding', RESAVED, base=[HEAD]),
    'a resaved config, and the outer one wins': Case('', RESAVED, base=[HEAD], releases={'mcore-bridge': '1.4.3'}),
    'a head that was not saved': Case('head-replaced-by-embedding', RESAVED, HUB, has_base=False, saved=[EMBEDDING]),
    'only the saved copy is tied': Case('', RESAVED, HUB, has_base=False, saved=[HEAD]),
    'a tie that transformers copies': Case('', multimodal('qwen2_5_vl', UNTIED, **TIED), base=[EMBEDDING]),
    'no use_qk_norm': Case('query-key-norms-dropped', moe('minimax_m2', scoring_func='sigmoid')),
    'use_qk_norm': Case('', moe('minimax_m2', scoring_func='sigmoid', use_qk_norm=True)),
    'qk_layernorm by hand': Case('', moe('minimax_m2', scoring_func='sigmoid'), extra(qk_layernorm=True)),
    'windows': Case('sliding-windows-ignored', WINDOWED),
    'windows and short samples': Case('', WINDOWED, {'max_length': 1024}),
    'windows and responses': Case(
        'sliding-windows-ignored', WINDOWED, {'max_length': 1024, 'rlhf_type': 'grpo', 'max_completion_length': 8}
    ),
    'windows in an export': Case('', WINDOWED, EXPORT),
    'windows that are off': Case('', {**WINDOWED, 'use_sliding_window': False}),
    'windows in no layer': Case('', {**WINDOWED, 'max_window_layers': 4}),
    'windows of gpt-oss': Case('', moe('gpt_oss', sliding_window=128, layer_types=['sliding_attention'] * 4)),
    'GELU': Case('activation-ignored', model('llama', hidden_act='gelu')),
    'GELU in Gemma': Case('', multimodal('gemma4', hidden_activation='gelu_pytorch_tanh')),
    'another swiglu_limit': Case('activation-ignored', moe('gpt_oss', swiglu_limit=5.0)),
    'the usual swiglu_limit': Case('', moe('gpt_oss', swiglu_limit=7.0)),
    'other no_rope_layers': Case('rope-skipped-in-wrong-layers', multimodal('llama4', no_rope_layers=[0, 1, 1, 1])),
    'empty no_rope_layers': Case('', multimodal('llama4', no_rope_layers=[])),
    'a nested factor': Case('rotary-factor-ignored', moe('qwen3_next', rope_parameters={'partial_rotary_factor': 1})),
    'the default factor': Case('', moe('qwen3_next', rope_parameters={'partial_rotary_factor': 0.25})),
    'LongRoPE': Case('longrope-length-ignored', model('llama', rope_scaling=LONGROPE)),
    'LongRoPE at the top': Case('', model('llama', rope_scaling=LONGROPE, original_max_position_embeddings=2048)),
    'no interleaving': Case('image-positions-not-interleaved', multimodal('qwen3_vl', rope_scaling=MROPE)),
    'no interleaving, and no images': Case('', multimodal('qwen3_vl', rope_scaling=MROPE), rows=[{'images': []}]),
    'interleaving': Case('', multimodal('qwen3_vl', rope_scaling={**MROPE, 'mrope_interleaved': True})),
    # moe-routing
    'ERNIE': Case('ernie-bias-dropped', ERNIE),
    'ERNIE in an export': Case('ernie-bias-dropped', {**ERNIE, **OWN_CODE, 'moe_use_aux_free': True}, EXPORT),
    'ERNIE without a bias': Case('', ERNIE, base=SEPARATE_EXPERTS),
    'no scoring_func': Case('softmax-in-place-of-sigmoid', moe('deepseek_v3')),
    'scoring_func': Case('', moe('deepseek_v3', scoring_func='sigmoid')),
    'scoring_func in own code': Case('', moe('deepseek_v3', **OWN_CODE)),
    'sigmoid by hand': Case(
        '', moe('deepseek_v3'), extra(moe_router_score_function='sigmoid', moe_router_enable_expert_bias=True)
    ),
    'groups of DeepSeek-V2': Case('groups-scored-differently', moe('deepseek_v2', **V2_GROUPS)),
    'groups in an export': Case('', moe('deepseek_v2', **V2_GROUPS), EXPORT),
    'one expert per group': Case('', moe('deepseek_v2', **{**V2_GROUPS, 'num_experts_per_tok': 3})),
    'four experts per group': Case('groups-scored-differently', moe('glm4_moe', n_group=4, topk_group=2)),
    'no norm_topk_prob': Case('expert-weights-normalised', moe('glm4_moe', norm_topk_prob=False)),
    'no norm_topk_prob with softmax': Case('', moe('qwen3_moe', norm_topk_prob=False)),
    # llama4-attention
    'Llama 4 with long samples': Case(NO_CHUNKS, LLAMA4, LONG),
    'Llama 4 with one chunk': Case('', LLAMA4, {'max_length': 8192}),
    'Llama 4 without --max_length': Case(f'{NO_CHUNKS}?', LLAMA4, {**LONG, 'model_info': '(max_model_len=16384)'}),
    'Llama 4 with YaRN': Case('attention-scores-too-large', LLAMA4, {'rope_scaling': YARN}),
    'YaRN without the norm': Case('', multimodal('llama4', rope_scaling=YARN, use_qk_norm=False)),
    'YaRN without scaling': Case('', multimodal('llama4', rope_scaling={**YARN, 'attention_factor': 1.0})),
    # model-config
    'a head that was lost earlier': Case('head-tied-only-in-megatron', RESAVED, base=[EMBEDDING]),
    'attention_bias': Case('biases-dropped', model('llama', attention_bias=True)),
    'attention_bias with mlp_bias': Case('', model('llama', attention_bias=True, mlp_bias=True)),
    'attention_bias in GLM-4.5': Case('', moe('glm4_moe', attention_bias=True)),
    'windows with CP': Case('attention-limit-not-applied', WINDOWED, CP_2),
    'chunks with CP': Case('attention-limit-not-applied', LLAMA4, {**LONG, **CP_2}),
    'CP alone': Case('', LLAMA4, CP_2),
    'clip_qkv': Case(NO_FIX, moe('olmoe', clip_qkv=8.0)),
    'a rare activation': Case(NO_FIX, model('llama', hidden_act='relu2')),
    'GELU with linear attention': Case(NO_FIX, moe('qwen3_next', hidden_act='gelu')),
    'a factor that transformers ignores': Case(NO_FIX, model('llama', partial_rotary_factor=0.5)),
    'a factor of 1': Case('', model('llama', partial_rotary_factor=1.0)),
    # muse-lora
    'Muse with LoRA': Case('lora-trained-without-gate', MUSE, LORA),
    'Muse with a regex': Case('lora-trained-without-gate', MUSE, {**LORA, 'target_regex': '.*linear_proj'}),
    'Muse in full': Case('', MUSE),
    'Muse with a frozen language model': Case('', MUSE, {**LORA, 'freeze_llm': True}),
    'Muse with another adapter': Case('', MUSE, LORA, adapter=[f'{MLP}.down_proj.lora_A.weight']),
    # ngram-gradients
    'n-grams with SP': Case('ngram-gradients-multiplied', QWEN4, SP),
    'n-grams with LoRA': Case('ngram-gradients-multiplied', QWEN4, {**SP, **LORA}),
    'n-grams without SP': Case('', QWEN4, TP_2),
    'n-grams without their LoRA': Case('', QWEN4, {**SP, **LORA, 'target_modules': ['linear_qkv']}),
    'n-grams on 1.8': Case('', QWEN4, SP, releases={'mcore-bridge': '1.8.0'}),
    # weight-names
    'a lost weight': Case(LOST, QWEN3, base=SEPARATE, saved=SEPARATE[:1]),
    'a lost head': Case(LOST, QWEN3, base=[EMBEDDING, HEAD], saved=[EMBEDDING]),
    'a lost weight of an unknown model': Case(f'{LOST}?', model('new'), base=SEPARATE, saved=SEPARATE[:1]),
    'a lost tensor that is no weight': Case(f'{LOST}?', QWEN3, base=[HEAD, f'{MLP}.leftover'], saved=[HEAD]),
    'a tied head': Case('', model('qwen3', **TIED), base=[EMBEDDING, HEAD], saved=[EMBEDDING]),
    'the head of a reward model': Case('', QWEN3, {'task_type': 'seq_cls'}, base=[HEAD], saved=['score.weight']),
    'MTP layers': Case('', QWEN3, base=[HEAD, 'mtp.fc.weight', 'model.layers.4.mlp.up_proj.weight'], saved=[HEAD]),
    'scales': Case('', QWEN3, base=[*SEPARATE, f'{MLP}.up_proj.weight_scale_inv'], saved=SEPARATE),
    'fused experts': Case('', moe('qwen3_5_moe'), base=SEPARATE_EXPERTS, saved=FUSED_EXPERTS),
    'other wrappers': Case('', VL, base=['visual.norm.weight'], saved=['model.visual.norm.weight']),
    'a dropped tower': Case('', VL, {'language_model_only': True}, base=[HEAD, 'visual.norm.weight'], saved=[HEAD]),
    # deepstack-features
    'padded images': Case(WRONG_TOKENS, VL, PADDED, rows=[{'images': ['a.png']}]),
    'padded rows from the hub': Case(WRONG_TOKENS, VL, {**PADDED, 'dataset': ['owner/name']}),
    'padded text': Case('', VL, PADDED, rows=[{'text': 'An image.', 'images': [], 'videos': None}]),
    'much padded text': Case(f'{WRONG_TOKENS}?', VL, PADDED, rows=[{'text': 'x' * 100}] * 1000),
    'one padded sample': Case('', VL, {**PADDED, 'micro_batch_size': 1}),
    'one padded pair': Case(WRONG_TOKENS, VL, {**PADDED, 'micro_batch_size': 1, 'rlhf_type': 'dpo'}),
    'padding-free': Case('', VL, {**PADDED, 'padding_free': True}),
    'no deepstack': Case('', {**VL, 'vision_config': {'deepstack_visual_indexes': []}}, PADDED),
    'a trained aligner': Case('tower-gradient-divided', VL, {**SP, 'freeze_vit': True, 'freeze_aligner': False}),
    'a frozen tower': Case('', VL, {**SP, 'freeze_vit': True, 'freeze_aligner': True}),
    'a tower that LoRA reaches': Case('tower-gradient-divided', VL, {**SP, **LORA, 'target_modules': ['linear_fc1']}),
    'a trained tower without SP': Case('', VL, {**TP_2, 'freeze_vit': False}),
}


@pytest.mark.parametrize('name', CASES)
def test_the_wrong_results_of_a_job(name, tmp_path):
    audit = findings.examine(job_of(CASES[name], tmp_path))
    own = [finding for finding in audit.findings if finding.patch in OWN_PATCHES]
    assert ' '.join(finding.name + ('' if finding.is_certain else '?') for finding in own) == CASES[name].expected
    assert not [reason for reason, patches in audit.unchecked.items() if patches & OWN_PATCHES]


def test_each_declaration_has_an_affected_case():
    affected = {name for case in CASES.values() for name in case.expected.split() if not name.endswith('?')}
    assert affected == {declared.name for declared in DECLARED}


def test_without_a_config_only_the_faults_of_any_model_are_unchecked(tmp_path):
    audit = findings.examine(job_of(Case('', QWEN3, has_base=False), tmp_path))
    assert set().union(*audit.unchecked.values()) & OWN_PATCHES == {'config-keys', 'model-config'}


def test_each_text_has_a_translation():
    for declared in DECLARED:
        for text in filter(None, [declared.result.when, declared.result.consequence, declared.result.advice]):
            assert in_chinese(text) != text
