"""replicated-grad-norm: count a matrix that every tensor-parallel rank holds only once in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks. Megatron counts a parameter on every tensor-parallel rank
if it has the attribute `tensor_model_parallel`, and otherwise on the first rank only. Transformer Engine sets that
attribute on the weight of every linear layer, and `TELinear.__init__` keeps it on a layer that is not split.

Problem: a replicated matrix, such as one of LoRA's two matrices or a classifier's head, adds its squared norm TP times.
The norm is too high, so clipping is too strong. The gradients themselves are right.

Fix: clear the attribute on those weights before the optimizer is built.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import clipping, model_traits, trained_parts

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts a replicated matrix, such as one of LoRA's two matrices "
    "or a classifier's head, once per rank. So clipping is too strong.",
    retire_when='megatron-core 0.17 is the oldest supported release.',
    changes_numbers='The gradient norm under tensor parallelism, and therefore clipping.',
    versions=Versions('megatron-core', '0.15', '0.17'),
    fault_in={'megatron.core.extensions.transformer_engine:TELinear': '__init__'},
    needs={
        'megatron.core.extensions.transformer_engine': 'TELinear',
        'mcore_bridge.model.gpt_model': 'OutputLayerLinear',
    },
)


@PATCH.acts(events.BUILD.before)
def mark_weights_as_replicated(build: events.Build) -> None:
    """Clear `tensor_model_parallel` on the weight of each linear layer that is not split."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear
    from megatron.core.extensions.transformer_engine import TELinear

    for model in build.models:
        for name, module in model.named_modules():
            # Compare the exact type, because the row- and column-parallel layers are subclasses of TELinear.
            # OutputLayerLinear is a classifier's head.
            if type(module) not in (TELinear, OutputLayerLinear):
                continue
            is_expert = '.experts.' in name  # Experts are distributed over the ranks in their own way.
            if module.parallel_mode in (None, 'duplicated') and not is_expert:
                module.weight.tensor_model_parallel = False


_DOWN_PROJECTIONS = ('self_attention.linear_kv_down_proj', 'self_attention.linear_q_down_proj')
_ATTENTION_LAYERS = (
    *_DOWN_PROJECTIONS,
    'self_attention.linear_qkv',
    'self_attention.linear_proj',
    'self_attention.linear_q_proj',
    'self_attention.linear_q_up_proj',
    'self_attention.linear_kv_up_proj',
    'self_attention.in_proj',
    'self_attention.out_proj',
)
_DENSE_MLPS = ('mlp.linear_fc1', 'mlp.linear_fc2', 'mlp.shared_experts.linear_fc1', 'mlp.shared_experts.linear_fc2')
# These models have neither a dense layer nor a shared expert.
_ONLY_ROUTED_EXPERTS = {'gpt_oss', 'minimax_m2', 'olmoe', 'qwen3_moe', 'qwen3_omni_moe', 'qwen3_vl_moe'}


def _find_cause(job: JobFacts) -> str | None:
    if job.tp == 1 or job.is_export:
        return None
    if job.is_lora and _has_lora_outside_the_experts(job):
        return f'The job trains LoRA with TP {job.tp}.'

    is_classifier = job['task_type'] == 'seq_cls' or job['rlhf_type'] == 'rm'
    # Under LoRA, ms-swift adds the head to --modules_to_save after it has saved the flags.
    if is_classifier and (job.is_lora or trained_parts.trains_weights(job, trained_parts.output_layer(job))):
        return f"The job trains a classifier's head with TP {job.tp}."

    if not model_traits.has_latent_attention(job):
        return None
    if trained_parts.trains_weights(job, trained_parts.in_layers(job, *_DOWN_PROJECTIONS)):
        return f'The job trains the down projections of latent attention with TP {job.tp}.'
    return None


def _has_lora_outside_the_experts(job: JobFacts) -> bool:
    modules = [*_ATTENTION_LAYERS, 'mlp.router']
    if job.model.family not in _ONLY_ROUTED_EXPERTS:
        modules += _DENSE_MLPS
    return trained_parts.trains_lora(job, trained_parts.in_layers(job, *modules))


_WRONG_NORM = clipping.WrongNorm('replicated-grad-norm', _find_cause, is_too_low=False)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='TP with LoRA, with `--task_type seq_cls` or `--rlhf_type rm`, or in full training of a model with '
        'multi-head latent attention',
        consequence="The gradient norm counts a replicated matrix, such as one of LoRA's or a classifier's head, once "
        'per rank. So clipping is too strong.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's gradient norm and clipping",
    )
)
def copies_overcounted_in_clipping(job: JobFacts) -> str | None:
    return _WRONG_NORM.in_clipping(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='TP with LoRA, a classifier or latent attention, and `--clip_grad 0` or norms far below that threshold',
        consequence='The logged gradient norm is too high. The weights are not affected.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="this job's logged gradient norm",
    )
)
def copies_overcounted_in_log(job: JobFacts) -> str | None:
    return _WRONG_NORM.only_in_log(job)
