"""query-norm-refusal: refuse to train a model to which Megatron has added a norm in front of the query projection.

Upstream: mcore-bridge sets `qk_layernorm` for multi-head latent attention (MLA), to get the norms of the compressed
queries and keys. Some models, such as DeepSeek-V2-Lite, do not compress their queries and have `q_lora_rank: null`.
For those, megatron-core 0.19's `QKNormConfigResolver` builds `linear_q_proj` with a norm of its input.

Problem: the checkpoint's model has no such norm, and the bridge neither loads nor exports its weight. So the job trains
another model than the one that it saves.

Fix: stop such a job before its first step. Removing the norm would also remove its weight from mcore checkpoints, which
unpatched ms-swift could then not load.
"""

from swift_guard import SwiftGuardError
from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.upstream import Model

# ms-swift's model types of DeepSeek-V2-Lite, Moonlight and Kimi-VL.
_AFFECTED_TYPES = ('deepseek_v2', 'deepseek_v3', 'kimi_vl')
_INSTALL_COMMAND = "pip install 'mcore-bridge==1.6.5' 'megatron-core<0.19'"

PATCH = Patch(
    group='results',
    fault='From megatron-core 0.19, a model with latent attention and `q_lora_rank: null`, such as DeepSeek-V2-Lite, '
    'is trained with an extra norm in front of its query projection. This patch refuses such a job.',
    retire_when='Megatron builds the query projection of such a model without a norm.',
    stops_job='Megatron has added a norm to the query projection, which the saved model would not have.',
    versions=Versions('megatron-core', '0.19'),
)


@PATCH.acts(events.BUILD.before)
def refuse_extra_query_norm(build: events.Build) -> None:
    """Raise if the built model has the extra norm. A release that no longer adds the norm is not refused."""
    if any(_has_extra_query_norm(model) for model in build.models):
        raise SwiftGuardError(
            "The installed megatron-core adds a norm to this model's query projection, because its config has "
            'q_lora_rank=null. transformers has no such norm, so the job would train another model than it saves. '
            f'Run `{_INSTALL_COMMAND}`.'
        )


def _has_extra_query_norm(model: Model) -> bool:
    for name, _ in model.named_parameters():
        # LoRA puts `base_layer` between the two parts of the name.
        if '.linear_q_proj.' in name and name.endswith('.layer_norm_weight'):
            return True
    return False


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A model with latent attention and `q_lora_rank: null`, such as DeepSeek-V2-Lite',
        consequence='The queries are computed with an extra norm, which the saved model does not have.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice=f'The patch refuses such a job. Run `{_INSTALL_COMMAND}`, and start from the original model.',
        corrects="this job's query projection, by refusing the job",
    )
)
def queries_get_extra_norm(job: JobFacts) -> str | None:
    if job.is_export:
        return None
    # A missing config matters only if both the model type and the releases allow the fault.
    if not job.model.has_config and not (job.model.type in _AFFECTED_TYPES and job.releases.within(PATCH.versions)):
        return None
    if not job.model.value('kv_lora_rank'):  # only latent attention has this key
        return None
    # A config without the key gets its class's default, which compresses the queries.
    if job.model.value('q_lora_rank', default='missing') is not None:
        return None
    return "The model's config has latent attention and q_lora_rank=null."
