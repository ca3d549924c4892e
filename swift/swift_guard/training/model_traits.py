"""Say what Megatron builds for a job, from the job's files. The declarations of wrong results ask this module.

Where the model's config.json is gone, the answers are those for the published models of its type.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Versions

_LATENT_ATTENTION = {
    'bailing_hybrid',
    'deepseek_v2',
    'deepseek_v3',
    'deepseek_v32',
    'deepseek_v4',
    'deepseek_v41',
    'glm4_moe_lite',
    'glm5_next',
    'glm_moe_dsa',
    'kimi_k2',
    'kimi_k25',
    'kimi_vl',
}
# mcore-bridge gives these models' routers a bias, whatever their config says.
_ALWAYS_A_ROUTER_BIAS = {
    'bailing_hybrid',
    'deepseek_v4',
    'deepseek_v41',
    'dots1',
    'glm4_moe',
    'glm4_moe_lite',
    'glm4v_moe',
    'glm5_next',
    'glm_moe_dsa',
    'nemotron_h',
}
# The published configs of these models ask for sigmoid scores, and therefore for a bias.
_PUBLISHED_WITH_A_ROUTER_BIAS = {
    'bailing_moe',
    'deepseek_v3',
    'deepseek_v32',
    'hy_v3',
    'kimi_k2',
    'kimi_k25',
    'kimi_vl',
    'minimax_m2',
}
_DEFAULT_BIAS_UPDATE_RATE = 1e-3  # Megatron's


def config_value(job: JobFacts, key: str, default: Any = None) -> Any:
    """Return a value of the model's config, or the default if that value is null or the config is gone."""
    if not job.model.has_config or job.model.value(key) is None:
        return default
    return job.model.value(key)


def megatron_option(job: JobFacts, name: str, default: Any = None) -> Any:
    """Return an option of Megatron's config. `--megatron_extra_kwargs` overrides the flag of the same name."""
    overrides = job['megatron_extra_kwargs']
    if isinstance(overrides, dict) and name in overrides:
        return overrides[name]
    if job[name] is None:
        return default
    return job[name]


def is_padded(job: JobFacts) -> bool:
    """Return whether the batches are padded. Unfused attention turns padding on after args.json has been saved."""
    return not job['padding_free'] or 'unfused' in str(job['attention_backend'])


def runs_on_mindspeed(job: JobFacts) -> bool:
    """Return whether MindSpeed is known to be installed. `within` alone would also be true where that is unknown."""
    return job.releases.of('mindspeed').version is not None and job.releases.within(Versions('mindspeed'))


def has_latent_attention(job: JobFacts) -> bool:
    if not job.model.has_config:
        return job.model.type in _LATENT_ATTENTION
    return bool(job.model.value('kv_lora_rank') or job.model.value('q_lora_rank'))


def has_router_bias(job: JobFacts) -> bool:
    """Return whether unpatched ms-swift adds a bias to the experts' scores."""
    if not job.model.is_moe:
        return False
    in_config = config_value(job, 'moe_router_enable_expert_bias')
    stated = megatron_option(job, 'moe_router_enable_expert_bias', in_config)
    if stated is not None:
        return bool(stated)
    if job.model.family in _ALWAYS_A_ROUTER_BIAS:
        return True
    if not job.model.has_config:
        return job.model.type in _PUBLISHED_WITH_A_ROUTER_BIAS
    score_function = job.model.value('scoring_func') or job.model.value('score_function')
    return score_function == 'sigmoid' or bool(job.model.value('moe_router_use_sigmoid'))


def bias_update_rate(job: JobFacts) -> float:
    """Return by how much a step moves a router's bias. mcore-bridge takes that from `aux_loss_alpha`."""
    in_config = config_value(job, 'aux_loss_alpha', _DEFAULT_BIAS_UPDATE_RATE)
    return megatron_option(job, 'moe_router_bias_update_rate', in_config)


def lora_freezes_router_bias(job: JobFacts) -> bool:
    """Return whether this is a LoRA job in which upstream itself keeps the routers' biases from moving."""
    return job.is_lora and job.releases.within(Versions('mcore-bridge', '1.6.5'))


def layers_per_chunk(job: JobFacts) -> int | None:
    """Return the largest number of layers in one stage of the pipeline, or None without the model's config."""
    layers = config_value(job, 'num_hidden_layers')
    is_uneven = (
        job['decoder_first_pipeline_num_layers']
        or job['decoder_last_pipeline_num_layers']
        or job['pipeline_model_parallel_layout']
    )
    if layers is None or is_uneven:
        return layers  # an upper bound
    chunks = job.pp * (job['virtual_pipeline_model_parallel_size'] or 1)
    return -(-layers // chunks)
