"""config-keys: give Megatron the keys of a checkpoint's config that mcore-bridge does not pass on.

Upstream: `hf_to_mcore_config` translates a fixed list of keys, and assumes the published model's value for the rest.

Problem: with another value, Megatron builds another model than transformers does. Sliding windows, `hidden_act`,
`swiglu_limit`, Llama 4's `no_rope_layers` and the length at which LongRoPE switches are ignored with no message. Dense
layers among the MoE layers, and linear attention in other layers than usual, crash while the weights are loaded. A
Qwen3-VL-MoE or Qwen2.5-Omni whose config transformers has saved gets its embedding in place of its `lm_head`.

Fix: add the values that missed_keys.py derives, before ms-swift applies the job's flags to them.
"""

from swift_guard import device
from swift_guard.audit.facts import JobFacts
from swift_guard.models import described, missed_keys
from swift_guard.models.described import HfConfig
from swift_guard.models.evidence import config_keys, heads, jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import Arguments, Config, Json, Original, swift

_MODULE = 'swift.megatron.model.utils'

PATCH = Patch(
    group='results',
    fault="Megatron ignores a config's sliding windows, `hidden_act`, `swiglu_limit`, `no_rope_layers` and LongRoPE's "
    'original length. It cannot load a model whose config moves the MoE layers or the linear-attention layers. '
    'It drops the `lm_head` of a Qwen3-VL-MoE or Qwen2.5-Omni whose config transformers has saved.',
    retire_when='mcore-bridge passes these keys on to Megatron.',
    changes_numbers='The loss and the gradients of a model whose config sets one of the keys that Megatron ignores.',
    versions=MCORE_BRIDGE,
    fault_in={'mcore_bridge.config.parser': 'hf_to_mcore_config'},
    swaps={_MODULE: 'hf_to_mcore_config'},
    calls={f'{_MODULE}:get_mcore_model_config': 'hf_to_mcore_config'},
)


@PATCH.wraps(f'{_MODULE}:get_mcore_model_config')
def add_missed_keys(original: Original[Config], args: Arguments, hf_config: HfConfig) -> Config:
    module = swift.megatron.model.utils
    translate = module.hf_to_mcore_config

    def translate_all_keys(hf_config: HfConfig) -> Json:
        values: Json = translate(hf_config)
        missed_keys.complete(values, hf_config)
        missed_keys.untie_head(values, hf_config, args.mcore_model)
        if _can_use_windows(args):
            missed_keys.set_windows(values, hf_config, described.longest_sample(args))
        return values

    with swapped(module, hf_to_mcore_config=translate_all_keys):
        return original(args, hf_config)


def _can_use_windows(args: Arguments) -> bool:
    """Return whether the attention kernels are known to apply a window. If not, `model-config` warns."""
    # Transformer Engine refuses a window in its default form of context parallelism.
    return args.context_parallel_size == 1 and device.device_type() != 'npu'


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A Qwen3-VL-MoE or Qwen2.5-Omni as `--model`, whose `config.json` has `tie_word_embeddings: true` '
        'only in `text_config`. transformers 5.19 writes that into every saved config',
        consequence='The embedding replaces `lm_head`, and the saved model lacks that weight.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Start from a model that still has its `lm_head`.',
        corrects="this job's output layer",
    )
)
def head_replaced_by_embedding(job: JobFacts) -> str | None:
    return heads.replaced_by_embedding(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A MiniMax-M2 config without `use_qk_norm`, or a Hy3 config without `qk_norm`',
        consequence='The norms of queries and keys are not used, and the saved model lacks them.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='A MiniMax-M2 checkpoint that was saved without these norms loads if you set `"use_qk_norm": false` '
        'in its `config.json`.',
        corrects="this job's norms of queries and keys",
    )
)
def query_key_norms_dropped(job: JobFacts) -> str | None:
    return config_keys.qk_norm(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A Qwen2, Qwen3 or dots1 config with sliding windows, and samples longer than `sliding_window`',
        consequence='Every layer attends to all earlier tokens.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The patch applies no window with CP or on an NPU.',
        corrects="this job's sliding windows",
    )
)
def sliding_windows_ignored(job: JobFacts) -> jobs.Answer:
    if not config_keys.can_use_windows(job):  # model-config declares this case
        return None
    return config_keys.windows(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A `hidden_act` of GELU or ReLU, or gpt-oss with a `swiglu_limit` other than 7',
        consequence='The model trains with SiLU, or with a limit of 7.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's activation function",
    )
)
def activation_ignored(job: JobFacts) -> str | None:
    return config_keys.activation(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Llama 4 with other `no_rope_layers` than every fourth layer',
        consequence='RoPE is skipped in the wrong layers.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects='which layers of this job skip RoPE',
    )
)
def rope_skipped_in_wrong_layers(job: JobFacts) -> str | None:
    return config_keys.no_rope_layers(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='GLM, Qwen3-Next or Qwen3.5 with another `partial_rotary_factor` than the default, stated only in '
        '`rope_parameters`',
        consequence='The default is used, so RoPE rotates other channels than in transformers.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's partial_rotary_factor",
    )
)
def rotary_factor_ignored(job: JobFacts) -> str | None:
    return config_keys.rotary_factor(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='LongRoPE with `original_max_position_embeddings` only inside the RoPE parameters',
        consequence='Long samples get the short factors.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's LongRoPE factors",
    )
)
def longrope_length_ignored(job: JobFacts) -> jobs.Answer:
    return config_keys.longrope(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A Qwen3-VL or Qwen3.5 config without `mrope_interleaved`',
        consequence='Image positions are not interleaved.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's image positions",
    )
)
def image_positions_not_interleaved(job: JobFacts) -> jobs.Answer:
    return config_keys.mrope(job)
