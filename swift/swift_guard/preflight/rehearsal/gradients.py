"""Read a trainer's gradients and weights as complete tensors, under the names that they have in a checkpoint.

The result is the same for every parallel layout, so runs with different layouts can be compared. mcore-bridge's export
does the gathering and the renaming. Every function here that takes a trainer is a collective: all ranks must call it.
"""

import inspect
import re

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.upstream import Model, Parameter, Tensor, Tensors, Trainer, dist, later_flag, mpu, torch

# For each of this rank's parameters, a tensor of the same shape.
ByParameter = dict[Parameter, Tensor]

NORM_TOLERANCE = 1e-3  # the relative difference from which the optimizer's gradient norm counts as wrong


def uses_fsdp(trainer: Trainer) -> bool:
    return later_flag(trainer.args, 'use_megatron_fsdp')


def read_gradients(trainer: Trainer) -> ByParameter:
    """Return a copy of the gradient of each of this rank's parameters. Call this just before the optimizer's step."""
    gradients = {}
    for chunk in trainer.wrapped_models:
        gradients.update(_read_chunk_gradients(chunk))
    return gradients


def _read_chunk_gradients(chunk: Model) -> ByParameter:
    """Return the gradients of one model chunk, summed over its data-parallel group."""
    gradients = {}
    for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
        group = buffer.data_parallel_group
        flat_gradients = buffer.grad_data.clone()
        if chunk.ddp_config.use_distributed_optimizer:
            # With this optimizer, each rank has only its own slice of each bucket's sum.
            for bucket in buffer.buckets:
                bucket_view = flat_gradients[bucket.offset : bucket.offset + bucket.grad_data.numel()]
                local_slice = bucket_view.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket_view, local_slice, group=group)
        for parameter, (start, _, _) in buffer.param_index_map.items():
            gradients[parameter] = flat_gradients[start : start + parameter.numel()].view_as(parameter)
    return gradients


def export_weights(trainer: Trainer) -> Tensors:
    """Return a copy of every complete weight, in fp32 on the CPU."""
    if not uses_fsdp(trainer):
        return _export_current_weights(trainer)

    unsharded = {}
    for chunk in trainer.wrapped_models:
        fsdp = chunk.module
        for _, shard in fsdp.param_and_grad_buffer.optimizer_named_parameters:
            unsharded[shard.orig_param] = _join_fsdp_shards(shard)
        fsdp._replace_param_with_raw_if_needed()  # the export needs the original parameters, as a forward pass does
    return _export_as_weights(trainer, unsharded)


def _export_current_weights(trainer: Trainer, *, as_saved: bool = False) -> Tensors:
    """Export the weights. For a few models, the bridge has other names in a save than in an export to vLLM."""
    export = trainer.bridge.export_weights
    options = {'peft_format': trainer.args.tuner_type == 'lora'}
    if as_saved and '_is_saving' in inspect.signature(export).parameters:  # older releases have one set of names
        options['_is_saving'] = True
    exported = export(trainer.unwrapped_models, **options)
    return {name: tensor.detach().to('cpu', torch.float32, copy=True) for name, tensor in exported}


def _export_as_weights(trainer: Trainer, tensors: ByParameter, *, as_saved: bool = False) -> Tensors:
    """Export these tensors as if they were the model's weights. A parameter that has no tensor is exported as zeros."""
    real_weights = {}
    for model in trainer.unwrapped_models:
        for parameter in model.parameters():
            real_weights[parameter] = parameter.data

    for parameter, weight in real_weights.items():
        parameter.data = tensors[parameter] if parameter in tensors else torch.zeros_like(weight)
    exported = _export_current_weights(trainer, as_saved=as_saved)
    for parameter, weight in real_weights.items():
        parameter.data = weight
    return exported


def _join_fsdp_shards(shard: Model) -> Tensor:
    """Return a complete weight. FSDP gives each rank either a slice of the flattened weight or all of it."""
    parameter = shard.orig_param
    local_values = shard.to_local().detach().float().flatten()
    position = slice(None) if len(local_values) == parameter.numel() else shard.megatron_fsdp_slice

    # For each element, row 0 sums the values of the ranks that hold it, and row 1 counts those ranks.
    sums_and_counts = torch.zeros(2, parameter.numel(), device=local_values.device)
    sums_and_counts[0, position] = local_values
    sums_and_counts[1, position] = 1
    if getattr(parameter, 'allreduce', True):  # Megatron sets this to False on the weights of parallel experts
        group = mpu.get_data_parallel_group(with_context_parallel=True)
    else:
        group = mpu.get_expert_data_parallel_group()
    dist.all_reduce(sums_and_counts, group=group)
    return (sums_and_counts[0] / sums_and_counts[1]).view(parameter.shape)


class GradientExporter:
    """Exports gradients under the names and in the shapes of the checkpoint's weights.

    The bridge only rearranges weights, so it can rearrange gradients in the same way. It also adds values of its own,
    such as buffers. Those are found by exporting zeros, and are subtracted.
    """

    def __init__(self, trainer: Trainer, *, as_saved: bool = False) -> None:
        self._trainer = trainer
        self._as_saved = as_saved
        self._export_of_zeros = _export_as_weights(trainer, {}, as_saved=as_saved)

    def export(self, gradients: ByParameter) -> Tensors:
        exported = _export_as_weights(self._trainer, gradients, as_saved=self._as_saved)
        return {name: tensor - self._export_of_zeros[name] for name, tensor in exported.items()}


def total_norm(tensors: Tensors) -> float:
    """Return the L2 norm of all tensors together. A tied weight, which appears under several names, counts once."""
    # Two tensors are taken to be the same if both their sums of squares and their sums are equal.
    distinct = {(float(tensor.double().square().sum()), float(tensor.double().sum())) for tensor in tensors.values()}
    return sum(sum_of_squares for sum_of_squares, _ in distinct) ** 0.5


def find_miscounted_weights(trainer: Trainer, gradients: ByParameter, exporter: GradientExporter) -> dict[str, float]:
    """Find the kinds of weight that the gradient norm does not count exactly once, and return each kind's count.

    The gradients of one kind at a time are given to the optimizer, with all others set to zero. This overwrites the
    trainer's gradients, so the trainer must not be used afterwards.
    """
    kind_by_parameter = {}
    for model in trainer.unwrapped_models:
        for name, parameter in model.named_parameters():
            if parameter in gradients:
                kind_by_parameter[parameter] = re.sub(r'(?<=\.)\d+|\d+$', '*', name)  # without layer and expert numbers
    loss_scale = float(trainer.optimizer.get_loss_scale())

    # All ranks must go through the same kinds, including those that only other stages hold.
    kinds_of_all_ranks = set().union(*all_gather_objects(set(kind_by_parameter.values())))
    times_counted = {}
    for kind in sorted(kinds_of_all_ranks):
        selected = {parameter: grad for parameter, grad in gradients.items() if kind_by_parameter[parameter] == kind}
        for parameter in gradients:
            vars(parameter)['main_grad'][...] = selected.get(parameter, 0)
        trainer.optimizer.prepare_grads()
        optimizer_norm = float(trainer.optimizer.get_grad_norm())
        true_norm = total_norm(exporter.export(selected)) / loss_scale
        if true_norm and abs(optimizer_norm / true_norm - 1) > NORM_TOLERANCE:
            times_counted[kind] = (optimizer_norm / true_norm) ** 2
    return times_counted
