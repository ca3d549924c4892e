"""Read a trainer's gradients and weights as whole tensors under their checkpoint names, whatever the layout."""

import re
from collections.abc import Callable

from swift_guard.cluster.barrier import gathered
from swift_guard.upstream import Model, Parameter, Tensor, Tensors, Trainer, dist, torch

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


def weights(trainer: Trainer) -> Tensors:
    exported = trainer.bridge.export_weights(trainer.unwrapped_models, peft_format=trainer.args.tuner_type == 'lora')
    return {name: tensor.detach().to('cpu', torch.float32, copy=True) for name, tensor in exported}


def _in_place_of_the_weights(trainer: Trainer, tensors: Gradients) -> Tensors:
    own = {parameter: parameter.data for model in trainer.unwrapped_models for parameter in model.parameters()}
    for parameter, weight in own.items():
        parameter.data = tensors[parameter] if parameter in tensors else torch.zeros_like(weight)
    exported = weights(trainer)
    for parameter, weight in own.items():
        parameter.data = weight
    return exported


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
