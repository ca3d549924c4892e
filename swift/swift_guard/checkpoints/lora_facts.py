"""What a LoRA job has trained and saved, for the detectors of wrong results.

An adapter's header answers where there is one. Otherwise the flags and the model's config do.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.checkpoints import merged_exports
from swift_guard.patching import Versions
from swift_guard.run import completion

DENSE = 'dense layers'
SHARED = 'shared experts'
ROUTED = 'routed experts'
GATE_AND_UP = 'linear_fc1'
DOWN = 'linear_fc2'

USES_OF_AN_ADAPTER = 'This affects the adapter in PEFT, `swift infer` and `swift export --merge_lora true`.'

_MEGATRON_MODULES = {DENSE: 'mlp', SHARED: 'mlp.shared_experts', ROUTED: 'mlp.experts'}
_SHARED_EXPERT_KEYS = (
    'n_shared_experts',
    'num_shared_experts',
    'moe_num_shared_experts',
    'shared_expert_intermediate_size',
    'moe_shared_expert_intermediate_size',
)
_DENSE_LAYER_KEYS = ('first_k_dense_replace', 'mlp_only_layers', 'moe_layer_start_index')
_BIAS_KEYS = ('attention_bias', 'qkv_bias', 'use_bias', 'mlp_bias', 'linear_num_key_heads')
_ALWAYS_BIASED = ('qwen2', 'qwen3_next', 'qwen3_5', 'gpt_oss')  # the beginnings of model types
# ms-swift's model types that differ from transformers'. They matter only if the model's config is gone.
_FAMILIES = {'internvl_hf': 'internvl', 'internvl_gpt_hf': 'internvl', 'qwen2_gme': 'qwen2_vl'}

# Earlier releases save either a merged copy or an adapter.
_SAVES_BOTH_FORMATS = Versions('ms-swift', '4.2')

_MLP_TENSOR = re.compile(
    r'layers\.(?P<layer>\d+)\.(mlp|ffn|feed_forward|block_sparse_moe)\.'
    r'((?P<routed>experts)\.(?P<expert>\d+\.)?|(?P<shared>shared_\w+)\.)?'
    r'(?P<projection>gate_proj|gate_up_proj|down_proj|w1|w2)(\.lora_A)?(\.weight)?$'
)
_TOWER = re.compile(r'(^|\.)(visual|vision_\w+|audio_tower|\w*projector|mlp1|embed_vision|embed_audio)\.')


class Part(NamedTuple):
    """One kind of matrix in the language model's MLPs."""

    owner: str  # DENSE, SHARED or ROUTED
    layer: str  # GATE_AND_UP or DOWN


def family(job: JobFacts) -> str:
    """Return transformers' type of the job's model."""
    return _FAMILIES.get(job.model.family, job.model.family)


# What has LoRA


def uses_all_linear(job: JobFacts) -> bool:
    return isinstance(job['target_modules'], list) and 'all-linear' in job['target_modules']


def has_towers(job: JobFacts) -> bool:
    return job.model.is_multimodal and not job['language_model_only']


def is_in_tower(name: str) -> bool:
    """Return whether a tensor belongs to a vision tower, an audio tower or an aligner."""
    return _TOWER.search(name) is not None


def targets(job: JobFacts, module: str) -> bool:
    """Return whether the flags put LoRA on a module of a decoder layer, such as `mlp.linear_fc1`."""
    if uses_all_linear(job):
        return not (job['freeze_llm'] and has_towers(job) and job['tuner_type'] == 'lora')
    names = job['target_modules'] or []
    if isinstance(names, str):
        # This is `--target_regex`. A pattern from a file could take very long to match, so only look for the words.
        layer = module.rpartition('.')[2]
        return layer[:-1] in names or (module.partition('.')[0] in names and 'linear_' not in names)
    return any(f'.{module}'.endswith(f'.{name}') or name.endswith(f'.{module}') for name in names)


def mlp_tensors(names: Iterable[str]) -> dict[tuple[Part, int], str]:
    """Return one tensor's name for each part and index of a layer. The first expert stands for all routed experts."""
    found = {}
    for name in names:
        match = _MLP_TENSOR.search(name)
        if match is None or match['expert'] not in (None, '0.') or 'mtp.' in name or is_in_tower(name):
            continue
        owner = DENSE
        if match['routed']:
            owner = ROUTED
        elif match['shared']:
            owner = SHARED
        layer = DOWN if match['projection'] in ('down_proj', 'w2') else GATE_AND_UP
        found[Part(owner, layer), int(match['layer'])] = name
    return found


def parts_with_lora(job: JobFacts, adapter: SavedFolder | None) -> set[Part]:
    """Return the parts that have LoRA in this adapter, or else in an adapter that this job would save."""
    if adapter and adapter.is_adapter:
        return {part for part, _ in mlp_tensors(name for name in adapter.tensor_names if '.lora_A.' in name)}

    parts = set()
    for owner, module in _MEGATRON_MODULES.items():
        for layer in (GATE_AND_UP, DOWN):
            if targets(job, f'{module}.{layer}') and _model_has(job, owner):
                parts.add(Part(owner, layer))
    return parts


def _model_has(job: JobFacts, owner: str) -> bool:
    model = job.model
    if not model.is_moe:
        return owner == DENSE
    if owner == SHARED:
        return family(job) == 'llama4' or any(model.value(key) for key in _SHARED_EXPERT_KEYS)
    if owner == DENSE:
        alternates = (model.value('decoder_sparse_step') or model.value('interleave_moe_layer_step') or 1) > 1
        is_listed = 'dense' in (model.value('mlp_layer_types') or [])
        return alternates or is_listed or any(model.value(key) for key in _DENSE_LAYER_KEYS)
    return True


# Biases


def biases_among(names: Iterable[str]) -> list[str]:
    """Return the tensors that `--lora_bias all` trains. gpt-oss adapters have empty biases of LoRA matrices too."""
    return sorted(name for name in names if name.endswith(('.bias', '.dt_bias')) and '.lora_' not in name)


def model_has_biases(job: JobFacts, *, count_towers: bool) -> bool:
    """Return whether `--lora_bias all` has anything to train in this model."""
    count_towers = count_towers and has_towers(job)
    for folder in (job.model.base, job.outputs.model):
        if folder and folder.is_model:
            return any(count_towers or not is_in_tower(name) for name in biases_among(folder.tensor_names))
    if count_towers or family(job).startswith(_ALWAYS_BIASED):
        return True
    return any(job.model.value(key) for key in _BIAS_KEYS)


# What is saved


def has_safetensors(job: JobFacts) -> bool:
    """Return whether the folder holds any weights in safetensors. If not, only the flags tell what the job saves."""
    return bool(job.outputs.adapter or job.outputs.model)


def has_adapter(job: JobFacts) -> bool:
    """Return whether the folder holds an adapter in safetensors, or the job is to save one."""
    if job['tuner_type'] != 'lora':
        return False
    if has_safetensors(job):
        return job.outputs.adapter is not None
    if not job['save_safetensors'] or job['to_mcore']:
        return False
    return not job['merge_lora'] or job.releases.within(_SAVES_BOTH_FORMATS)


def merges_at_each_save(job: JobFacts) -> bool:
    return job.is_lora and bool(job['merge_lora'] and job['save_safetensors']) and not job.is_export


def is_merged_copy(save: SavedFolder) -> bool:
    """Return whether the trainer saved this model. `swift export` uses the same name, but writes no tracker."""
    if not save.is_model:
        return False
    if save.has(completion.TRACKER):
        return True
    return save.step is not None and not merged_exports.is_from_transformers(save)


def swift_export(job: JobFacts) -> SavedFolder | None:
    """Return the newest model in the folder that `swift export --merge_lora true` has written."""
    if job['tuner_type'] != 'lora':
        return None
    for save in job.outputs.saves:
        # A quantised model is written by transformers too, but from a model that was already merged.
        if save.is_model and merged_exports.is_from_transformers(save) and 'quantization_config' not in save.config:
            return save
    return None


def is_megatron_export(job: JobFacts) -> bool:
    """Return whether the folder is an export to safetensors. Such a folder has the args.json of its training."""
    for save in job.outputs.saves:
        if save.step is None and (save.is_model or save.is_adapter) and not save.has(completion.TRACKER):
            return not merged_exports.is_from_transformers(save)
    return False


def affected_files(job: JobFacts) -> str | None:
    """Say which of the job's files a fault of its adapter concerns. Return None if the folder has no such file."""
    sentences = []
    if has_adapter(job):
        sentences.append(USES_OF_AN_ADAPTER)
    export = swift_export(job)
    if export:
        sentences.append(f'`swift export` has merged the model in {export.path.resolve().name:.60} from the adapter.')
    if not sentences:
        return None
    if merges_at_each_save(job):
        sentences.append('The merged copy that training saves is not affected.')
    return ' '.join(sentences)
