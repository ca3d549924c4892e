"""Say which parts of the language model a job trains. A fault in the gradient of a frozen part does no harm.

ms-swift and PEFT match the flags for freezing and for LoRA against Megatron's names. No file of a run lists those
names, so this module builds them, and matches the same flags against them.
"""

import re
from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.training import model_traits

_USUAL_LAYERS = 48  # assumed where the model's config is gone
_MAX_LAYERS = 256  # a larger number is damaged
_MAX_EMBEDDING_SHARE = 0.3  # of a model's parameters, as in Qwen2.5-0.5B


class Part(NamedTuple):
    """One module of the language model."""

    name: str  # as in `named_modules`
    position: float  # `--freeze_parameters_ratio` freezes the part if it exceeds this, which is only an estimate


def _prefix(job: JobFacts) -> str:
    return 'language_model.' if job.model.is_multimodal else ''


def embedding(job: JobFacts) -> list[Part]:
    return [Part(f'{_prefix(job)}embedding.word_embeddings', _MAX_EMBEDDING_SHARE)]


def output_layer(job: JobFacts) -> list[Part]:
    return [Part(f'{_prefix(job)}output_layer', 1)]


def in_layers(job: JobFacts, *modules: str, first_layer: int = 0) -> list[Part]:
    """Return these modules of each layer. Each stage of a pipeline counts its layers from 0."""
    count = min(model_traits.layers_per_chunk(job) or _USUAL_LAYERS, _MAX_LAYERS)
    parts = []
    for index in range(first_layer, count):
        layer = f'{_prefix(job)}decoder.layers.{index}'
        parts += [Part(f'{layer}.{module}', index / count) for module in modules]
    return parts


def in_moe_layers(job: JobFacts, *modules: str) -> list[Part]:
    """Return these modules of each layer that has experts, including the layer of multi-token prediction."""
    first_layer = 0
    if job.pp == 1:
        first_layer = model_traits.config_value(job, 'first_k_dense_replace', 0)
    parts = in_layers(job, *modules, first_layer=first_layer)
    if job['mtp_num_layers']:
        parts += [Part(f'{_prefix(job)}mtp.layers.0.transformer_layer.{module}', 1) for module in modules]
    return parts


def routers(job: JobFacts) -> list[Part]:
    return in_moe_layers(job, 'mlp.router')


def experts(job: JobFacts) -> list[Part]:
    module = 'mlp.experts.local_experts.0' if job['moe_grouped_gemm'] is False else 'mlp.experts'
    return in_moe_layers(job, f'{module}.linear_fc1', f'{module}.linear_fc2')


def trains_experts(job: JobFacts) -> bool:
    """Return whether the model has routed experts, and the job trains them or their LoRA."""
    if not job.model.is_moe:
        return False
    parts = experts(job)
    return trains_weights(job, parts) or trains_lora(job, parts)


def trains_weights(job: JobFacts, parts: list[Part]) -> bool:
    """Return whether the job trains the own weight of any of these parts."""
    return any(has_trained_weight(job, part) for part in parts)


def trains_lora(job: JobFacts, parts: list[Part]) -> bool:
    """Return whether the job trains LoRA on any of these linear layers or routers."""
    return job.is_lora and not job.is_export and any(_is_lora_target(job, part.name) for part in parts)


def has_trained_weight(job: JobFacts, part: Part) -> bool:
    if job.is_export:
        return False
    if job.is_lora:
        return _is_in_modules_to_save(job, part.name)

    weight = f'{part.name}.weight'
    if _is_named(weight, job['trainable_parameters'], job['trainable_parameters_regex']):
        return True
    if job['freeze_llm'] and _can_freeze_llm(job):
        return False
    ratio = job['freeze_parameters_ratio'] or 0
    if ratio >= 1 or ratio > part.position:
        return False
    return not _is_named(weight, job['freeze_parameters'], job['freeze_parameters_regex'])


def _can_freeze_llm(job: JobFacts) -> bool:
    """Return whether `--freeze_llm` has an effect in this job."""
    return job.model.is_multimodal and not job['language_model_only'] and job['tuner_type'] != 'lora_llm'


def _is_named(parameter: str, prefixes: list[str] | None, pattern: str | None) -> bool:
    if parameter.startswith(tuple(prefixes or ())):
        return True
    try:
        return pattern is not None and re.search(pattern, parameter) is not None
    except re.error:  # upstream ignores an invalid pattern too
        return False


def _is_in_modules_to_save(job: JobFacts, name: str) -> bool:
    """Return whether `--modules_to_save` names this module or one that contains it."""
    # `all-embedding` stands for the module `embedding`.
    targets = [target.removeprefix('all-') for target in job['modules_to_save'] or ()]
    return any(f'{target}.' in f'{name}.' for target in targets)


def _is_lora_target(job: JobFacts, name: str) -> bool:
    targets = job['target_regex'] or job['target_modules'] or ['all-linear']
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    if 'all-linear' in targets and job['freeze_llm'] and _can_freeze_llm(job):
        return False
    group = 'all-router' if name.endswith('.router') else 'all-linear'
    return group in targets or any(f'.{name}'.endswith(f'.{target}') for target in targets)
