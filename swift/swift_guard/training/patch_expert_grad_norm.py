"""expert-grad-norm: count the experts of every tensor-parallel rank in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks, in which each parameter must appear once. Megatron's
`param_is_not_tensor_parallel_duplicate` assumes that a parameter without the attribute `tensor_model_parallel` is the
same on all tensor-parallel ranks, and counts it on the first one only.

Problem: with expert or expert-tensor parallelism, those ranks hold different experts, or different slices of them. But
Transformer Engine from 2.13 on and MindSpeed do not set the attribute on the experts' weights, and no backend sets it
on their biases. The other ranks' experts are left out, so the norm is too low and clipping is too weak.

Fix: set the attribute on those parameters before the optimizer is built.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import RECORDED, Release
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import clipping, expert_parameters, model_traits, trained_parts

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's experts, so clipping is too weak. "
    'Transformer Engine from 2.13 on and MindSpeed do not mark their weights as split, and no backend marks their '
    'biases.',
    retire_when='megatron-core 0.19 is the oldest supported release.',
    changes_numbers='The gradient norm of a MoE model under tensor parallelism, and therefore clipping.',
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.tensor_parallel.layers': 'param_is_not_tensor_parallel_duplicate'},
)


@PATCH.acts(events.BUILD.before)
def mark_experts_as_split(build: events.Build) -> None:
    """Mark the expert parameters that differ between tensor-parallel ranks, unless they are marked already."""
    experts_are_sliced = build.models[0].config.expert_tensor_parallel_size > 1
    for parameter in expert_parameters.of_routed_experts(build.models):
        if experts_are_sliced or not expert_parameters.is_reduced_as_dense(parameter):
            vars(parameter).setdefault('tensor_model_parallel', True)


def _find_cause(job: JobFacts) -> str | None:
    if job.tp == 1 or job.ep * job.etp == 1 or not trained_parts.trains_experts(job):
        return None
    if not job.releases.within(PATCH.versions):  # asked first, so that the backend is assumed only where it matters
        return None
    trains_biases = job.model.family == 'gpt_oss' and not job.is_lora
    if not trains_biases and not _leaves_weights_unmarked(job):
        return None
    return f'The job trains experts with TP {job.tp}, EP {job.ep} and ETP {job.etp}.'


def _leaves_weights_unmarked(job: JobFacts) -> bool:
    """Return whether the job's kernels do not set `tensor_model_parallel` on the experts' weights."""
    if job['moe_grouped_gemm'] is False:  # each expert is then an ordinary linear layer
        return False
    # A job without Transformer Engine ran on MindSpeed or on the portable kernels.
    has_no_engine = job.releases.of('transformer-engine') == Release(None, RECORDED)
    if has_no_engine or model_traits.runs_on_mindspeed(job):
        return True
    return job.releases.within(Versions('transformer-engine', '2.13'))


_WRONG_NORM = clipping.WrongNorm('expert-grad-norm', _find_cause, is_too_low=True)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='A MoE model under TP with EP or ETP above 1, on Transformer Engine 2.13 or newer or on MindSpeed. With '
        'trained expert biases, as in gpt-oss, on any backend',
        consequence="The gradient norm counts only the first TP rank's experts, so clipping is too weak.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's gradient norm and clipping",
    )
)
def experts_undercounted_in_clipping(job: JobFacts) -> str | None:
    return _WRONG_NORM.in_clipping(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='A MoE model under TP with EP or ETP above 1, and `--clip_grad 0` or norms far below that threshold',
        consequence='The logged gradient norm is too low. The weights are not affected.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="this job's logged gradient norm",
    )
)
def experts_undercounted_in_log(job: JobFacts) -> str | None:
    return _WRONG_NORM.only_in_log(job)
