"""Read a trainer's gradients and weights as whole tensors under their checkpoint names, whatever the layout."""

import re
from collections.abc import Callable

from swift_guard.cluster.barrier import gathered
from swift_guard.upstream import Model, Parameter, Tensor, Tensors, Trainer, dist, later_flag, mpu, torch

Gradients = dict[Parameter, Tensor]


def _of_a_chunk(chunk: Model) -> Gradients:
    """The distributed optimizer leaves each rank with only its own slice of the sum."""
    gradients = {}
    for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
        group, whole = buffer.data_parallel_group, buffer.grad_data.clone()
        if chunk.ddp_config.use_distributed_optimizer:
            for bucket in buffer.buckets:
                view = whole[bucket.offset : bucket.offset + bucket.grad_data.numel()]
                dist.all_gather_into_tensor(view, view.chunk(group.size())[group.rank()].clone(), group=group)
        for parameter, (start, _, _) in buffer.param_index_map.items():
            gradients[parameter] = whole[start : start + parameter.numel()].view_as(parameter)
    return gradients


def of(trainer: Trainer) -> Gradients:
    """Just before the optimizer's step."""
    return {parameter: each for chunk in trainer.wrapped_models for parameter, each in _of_a_chunk(chunk).items()}


def _exported(trainer: Trainer) -> Tensors:
    exported = trainer.bridge.export_weights(trainer.unwrapped_models, peft_format=trainer.args.tuner_type == 'lora')
    return {name: tensor.detach().to('cpu', torch.float32, copy=True) for name, tensor in exported}


def _in_place_of_the_weights(trainer: Trainer, tensors: Gradients) -> Tensors:
    own = {parameter: parameter.data for model in trainer.unwrapped_models for parameter in model.parameters()}
    for parameter, weight in own.items():
        parameter.data = tensors[parameter] if parameter in tensors else torch.zeros_like(weight)
    exported = _exported(trainer)
    for parameter, weight in own.items():
        parameter.data = weight
    return exported


def _joined(shard: Model) -> Tensor:
    """The whole weight, from each rank's run of its numbers."""
    raw, own = shard.orig_param, shard.to_local().detach().float().flatten()
    pair = torch.zeros(2, raw.numel(), device=own.device)  # the sum, and how many ranks gave to it
    place = slice(None) if len(own) == raw.numel() else shard.megatron_fsdp_slice
    pair[0, place], pair[1, place] = own, 1
    is_dense = getattr(raw, 'allreduce', True)
    group = (
        mpu.get_data_parallel_group(with_context_parallel=True) if is_dense else mpu.get_expert_data_parallel_group()
    )
    dist.all_reduce(pair, group=group)
    return (pair[0] / pair[1]).view(raw.shape)


def weights(trainer: Trainer) -> Tensors:
    if not later_flag(trainer.args, 'use_megatron_fsdp'):
        return _exported(trainer)
    wholes = {}
    for fsdp in (chunk.module for chunk in trainer.wrapped_models):
        shards = (shard for _, shard in fsdp.param_and_grad_buffer.optimizer_named_parameters)
        wholes.update({shard.orig_param: _joined(shard) for shard in shards})
        fsdp._replace_param_with_raw_if_needed()  # as its next forward pass would
    return _in_place_of_the_weights(trainer, wholes)


def exporter(trainer: Trainer) -> Callable[[Gradients], Tensors]:
    """The bridge only rearranges weights, so it can rearrange gradients. What it adds, as buffers, is taken off."""
    added = _in_place_of_the_weights(trainer, {})
    return lambda gradients: {
        name: each - added[name] for name, each in _in_place_of_the_weights(trainer, gradients).items()
    }


def norm(tensors: Tensors) -> float:
    """A tensor with several names counts once."""
    squares = {(float(each.double().square().sum()), float(each.double().sum())) for each in tensors.values()}
    return sum(square for square, _ in squares) ** 0.5


def miscounted(trainer: Trainer, gradients: Gradients, export: Callable[[Gradients], Tensors]) -> dict[str, float]:
    """How many times the optimizer's norm counts each kind of weight, where that is not once. It spoils the trainer."""
    named = (pair for model in trainer.unwrapped_models for pair in model.named_parameters())
    kinds = {parameter: re.sub(r'(?<=\.)\d+|\d+$', '*', name) for name, parameter in named if parameter in gradients}
    scale, found = float(trainer.optimizer.get_loss_scale()), {}
    for kind in sorted(set().union(*gathered(set(kinds.values())))):
        chosen = {parameter: each for parameter, each in gradients.items() if kinds[parameter] == kind}
        for parameter in gradients:
            vars(parameter)['main_grad'][...] = chosen.get(parameter, 0)
        trainer.optimizer.prepare_grads()
        counted, true = float(trainer.optimizer.get_grad_norm()), norm(export(chosen)) / scale
        if true and abs(counted / true - 1) > 1e-3:
            found[kind] = (counted / true) ** 2
    return found
