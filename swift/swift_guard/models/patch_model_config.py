"""model-config: warn of each key of the model's config that Megatron does not follow.

Upstream: `get_mcore_model` builds a model from the keys that mcore-bridge knows, and passes over the others.

Problem: the job trains another model than the one that transformers builds from the same config, and its loss curve
looks healthy.

Fix: once the model is built, log one warning for each difference that config_differences.py finds. The job is not
changed.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.models import config_differences, described
from swift_guard.models.evidence import config_keys, heads, jobs
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.upstream import Arguments, Config, Model, Original

PATCH = Patch(
    group='convenience',
    fault="Megatron ignores some keys of a model's config, or reads them differently from transformers, with no "
    'message. This patch warns of each such key that matters in the job.',
    retire_when='mcore-bridge follows or refuses every key that changes the model in transformers.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('swift.megatron.model.utils:get_mcore_model')
def check_built_model(original: Original[list[Model]], args: Arguments, hf_config: object) -> list[Model]:
    models = original(args, hf_config)
    if is_rank_zero():
        _warn_of_differences(args, models[0].config)
    return models


@PATCH.observer
def _warn_of_differences(args: Arguments, config: Config) -> None:
    for difference in config_differences.find(config, described.longest_sample(args)):
        warn_once(difference.message)  # a reference model has the same config


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A multimodal checkpoint without `lm_head`, with `tie_word_embeddings: true` only in `text_config`',
        consequence='Megatron uses the embedding as `lm_head`, but transformers initialises that weight at random.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='If an earlier job lost the `lm_head`, train again from the original model. If the model is meant '
        'to be tied, only set `tie_word_embeddings` to true in the outer config too.',
        corrects=None,
    )
)
def head_tied_only_in_megatron(job: JobFacts) -> str | None:
    return heads.tied_only_in_megatron(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='`attention_bias: true` in a Llama, Qwen3 or DeepSeek config, `attention_bias: false` in a Qwen2 or '
        'GLM-4V config, or `use_bias: true` in ERNIE-4.5',
        consequence='Biases are not used or saved: that of `o_proj`, in DeepSeek and ERNIE others too, and in Qwen2 '
        'and GLM-4V those of `q_proj`, `k_proj` and `v_proj`.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Remove `attention_bias: false` from `config.json` and train again. In the other cases, train with '
        '`swift sft` or `swift rlhf`, unless the biases are 0.',
        corrects=None,
    )
)
def biases_dropped(job: JobFacts) -> str | None:
    return config_keys.biases(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when="Samples longer than a sliding window with CP or on an NPU, or longer than Llama 4's chunks with CP",
        consequence="Every layer attends to all earlier tokens, and Llama 4's attention has no temperature.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Train again with swift-guard on GPUs without CP, or keep `--max_length` within the window or the '
        'chunk.',
        corrects=None,
    )
)
def attention_limit_not_applied(job: JobFacts) -> jobs.Answer:
    if job.cp > 1 and jobs.has_model(job, 'llama4'):
        return config_keys.llama4_long_samples(job)
    if not config_keys.can_use_windows(job):
        return config_keys.windows(job)
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='Another config key that Megatron cannot follow, such as `clip_qkv`, `rope_interleave: false` or a '
        'rare `hidden_act`',
        consequence='Megatron trains another model than the one that transformers builds from the config.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Remove a key that transformers ignores, and train again. For any other key, train with `swift sft` '
        'or `swift rlhf`. `swift-guard plan` says what Megatron does with each key.',
        corrects=None,
    )
)
def config_key_not_followed(job: JobFacts) -> str | None:
    return config_keys.without_a_fix(job)
