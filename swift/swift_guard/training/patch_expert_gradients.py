"""expert-gradients: sum each expert's gradient over all ranks that hold a copy of that expert.

Upstream: without expert parallelism, `TEGroupedLinear.__init__` marks the experts' parameters like dense ones. Megatron
then sums their gradients over the dense layers' data-parallel group.

Problem: a weight's true gradient is the sum over all copies of that weight, because each copy sees other tokens. The
dense group holds exactly those copies only if the experts are split like the dense layers, that is, if ETP equals TP.
By default ETP is 1, so each tensor-parallel rank has a full copy of the experts, and these copies are never summed.
Each copy learns from a part of the data, and the copies drift apart. With ETP above TP, different slices of an expert
are added together. There is no error or warning.

Fix: with ETP 1, add the missing sum over the tensor-parallel ranks. With another ETP, or under FSDP, move the
parameters to the experts' own data-parallel group. That would be right for ETP 1 too, but it changes the layout of the
saved optimizer state, which unpatched ms-swift could then not load.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import expert_parameters, trained_parts
from swift_guard.upstream import Config, Model, Original, ProcessGroup, dist, later_flag, mpu

PATCH = Patch(
    group='results',
    fault="Without expert parallelism, the experts' gradients are summed over the wrong ranks if the expert "
    "tensor-parallel size differs from the model's, as it does by default under TP. Each copy of an expert learns "
    'from only a part of the data.',
    retire_when='megatron-core 0.19 is the oldest supported release.',
    contract={
        'finalize_model_grads': 'The function also sums the gradients of replicated experts over the tensor-parallel '
        'ranks.'
    },
    changes_numbers="The experts' gradients under tensor parallelism.",
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.extensions.transformer_engine:TEGroupedLinear': '__init__'},
)


@PATCH.acts(events.BUILD.before)
def choose_reduction_group(build: events.Build) -> None:
    """Mark the expert parameters whose gradients Megatron would sum over the wrong ranks."""
    config = build.models[0].config
    if config.expert_tensor_parallel_size == config.tensor_model_parallel_size:
        return

    keep_optimizer_layout = config.expert_tensor_parallel_size == 1 and not later_flag(build.args, 'use_megatron_fsdp')
    for parameter in expert_parameters.of_routed_experts(build.models):
        if not expert_parameters.is_reduced_as_dense(parameter):
            continue
        if keep_optimizer_layout:
            expert_parameters.mark_replicated(parameter)
        else:
            # For Megatron, `allreduce=False` means "sum over the experts' data-parallel group".
            vars(parameter).update(allreduce=False)


@PATCH.wraps('megatron.core.distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads')
def sum_replicated_experts(
    original: Original[None], model: Model, config: Config, tp_group: ProcessGroup | None = None
) -> None:
    """After the backward passes, sum the replicated experts' gradients over the tensor-parallel ranks."""
    original(model, config, tp_group)
    if config.num_moe_experts and config.tensor_model_parallel_size > 1 and config.expert_model_parallel_size == 1:
        for chunk in model:
            for gradients in expert_parameters.replicated_gradients(chunk):
                dist.all_reduce(gradients, group=tp_group or mpu.get_tensor_model_parallel_group())


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='Trained experts or LoRA on experts, with EP 1 and an `--expert_tensor_parallel_size` (default 1) that '
        'differs from the TP size',
        consequence="The experts' gradients are summed over the wrong ranks. Each copy of an expert learns from "
        "only a part of the data, or gets the gradient of another of the expert's slices.",
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's expert gradients",
    )
)
def experts_summed_over_wrong_ranks(job: JobFacts) -> str | None:
    if job.ep > 1 or job.etp == job.tp or not trained_parts.trains_experts(job):
        return None
    return f'The job trains experts with TP {job.tp}, EP 1 and ETP {job.etp}.'
