from swift_guard.patching import Patch, Versions, events
from swift_guard.training import experts
from swift_guard.upstream import Config, Model, Original, ProcessGroup, dist, later_flag, mpu

PATCH = Patch(
    group='results',
    fault="Without expert parallelism, and with an expert tensor-parallel size unlike the model's (as by default under "
    "TP), the experts' gradients are summed over the wrong ranks. Each copy of an expert learns from part of the data.",
    retire_when='megatron-core 0.19 is the oldest supported.',
    contract={
        'finalize_model_grads': 'The function also sums the gradients of replicated experts over the tensor-parallel '
        'ranks.'
    },
    changes_numbers="The experts' gradients under tensor parallelism.",
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.extensions.transformer_engine:TEGroupedLinear': '__init__'},
)


@PATCH.acts(events.BUILD.before)
def mark_experts(build: events.Build) -> None:
    config = build.models[0].config
    if config.expert_tensor_parallel_size != config.tensor_model_parallel_size:
        # Moving them to the experts' own group is general, but changes the layout of saved optimizer state.
        keep_layout = config.expert_tensor_parallel_size == 1 and not later_flag(build.args, 'use_megatron_fsdp')
        for parameter in (parameter for model in build.models for parameter in experts.treated_as_dense(model)):
            if keep_layout:
                experts.mark_replicated(parameter)
            else:
                vars(parameter).update(allreduce=False)


@PATCH.wraps('megatron.core.distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads')
def sum_copies(original: Original[None], model: Model, config: Config, tp_group: ProcessGroup | None = None) -> None:
    original(model, config, tp_group)
    if config.num_moe_experts and config.tensor_model_parallel_size > 1 and config.expert_model_parallel_size == 1:
        for gradients in (gradients for chunk in model for gradients in experts.replicated_gradients(chunk)):
            dist.all_reduce(gradients, group=tp_group or mpu.get_tensor_model_parallel_group())
