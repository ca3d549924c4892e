"""aux-loss: warn that the strength of a MoE model's auxiliary losses depends on the layout, or fix that on request.

Upstream: each router attaches its share of the load-balancing loss and of the z-loss to the backward pass. The step's
gradient should contain the mean of these losses over all micro-batches, times their coefficients.

Problem: (1) With `--calculate_per_token_loss true`, the gradient is divided by the step's supervised tokens. To undo
that, a router multiplies its share by the number of tokens that it has routed. That number includes the prompts, and
before megatron-core 0.19 it covers only one of the TP x CP shards. (2) The shares of `global_aux_loss` add up to one
loss over all data-parallel ranks, but they are averaged. (3) The routers assume that every rank has the same number of
tokens. (4) A padding-free batch is padded for TP and CP, and the routers count those pad tokens.

Fix: warn by default, because users have tuned their coefficients to these strengths. With SWIFT_GUARD_AUX_LOSS=apply:
(1) Count the step's supervised tokens before the step, and scale the losses by that count. (2) Multiply
`global_aux_loss` by the data-parallel size. (3) Use the true token counts. (4) Give the routers a padding mask.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger, warn_once
from swift_guard.patching import Overlay, Patch, Versions, events, swapped
from swift_guard.training import aux_loss_results, aux_losses, packed_padding
from swift_guard.upstream import (
    IGNORE_INDEX,
    Batch,
    Model,
    Original,
    T,
    Tensor,
    Trainer,
    dist,
    mcore,
    mpu,
    swift,
    torch,
)

_ROUTER_MODULE = 'megatron.core.transformer.moe.router'
_ROUTER = f'{_ROUTER_MODULE}:TopKRouter'

PATCH = Patch(
    group='results',
    fault="The strength of a MoE model's load-balancing loss and z-loss depends on the layout. In SFT's default mode, "
    'both are divided by the TP and CP sizes before megatron-core 0.19, and grow with the share of tokens that are not '
    'supervised. This patch warns, and gives both their stated strength with `SWIFT_GUARD_AUX_LOSS=apply`.',
    retire_when='Megatron gives these losses the same strength in every layout.',
    changes_numbers="With `SWIFT_GUARD_AUX_LOSS=apply`, the strength of a MoE model's load-balancing loss and z-loss.",
    contract={
        'train_step': 'With `SWIFT_GUARD_AUX_LOSS=apply`, an auxiliary loss and a per-token loss, all micro-batches of '
        'a step are loaded before its first forward pass.'
    },
    tuned_by=(settings.AUX_LOSS,),
    fault_in={_ROUTER: 'attach_and_log_load_balancing_loss'},
    swaps={
        'swift.megatron.trainers.base': 'get_forward_backward_func',
        f'{_ROUTER_MODULE}:Router': 'calculate_per_token_loss',
        _ROUTER_MODULE: 'MoEAuxLossAutoScaler',
        'megatron.core.transformer.moe.moe_utils:MoEAuxLossAutoScaler': 'set_loss_scale',
    },
)

_ROUTERS_TAKE_A_PADDING_MASK = Versions('megatron-core', '0.16')


@PATCH.observes(events.CONSTRUCT.after)
def warn_of_wrong_strength(construct: events.TrainerCall) -> None:
    if is_rank_zero():
        for warning in aux_losses.warnings(construct.trainer.args, construct.trainer.config):
            logger.warning(warning)


# Part 1: the scale of all auxiliary losses in a step.


@PATCH.acts(events.STEP.during)
def scale_losses_of_step(step: events.Step) -> Iterator[None]:
    """Let the step's pipeline schedule run through `_run_schedule`, which sees the final data iterator."""
    if not aux_losses.is_fix_requested() or not aux_losses.coefficients(step.trainer.config):
        yield
        return

    module = swift.megatron.trainers.base
    get_schedule = module.get_forward_backward_func

    def get_scaling_schedule(*args: object, **kwargs: object) -> Original[object]:
        return partial(_run_schedule, step.trainer, get_schedule(*args, **kwargs))

    with swapped(module, get_forward_backward_func=get_scaling_schedule):
        yield


def _run_schedule(trainer: Trainer, schedule: Original[T], **options: Any) -> T:
    """Run the forward and backward passes, such that the auxiliary losses are averaged over all micro-batches."""
    args = trainer.args
    if not args.calculate_per_token_loss and aux_losses.AVERAGES_OVER_CP.match():
        with _backward_scale_multiplied(args.context_parallel_size):
            return schedule(**options)

    routers = _find_routers(trainer.unwrapped_models)
    if not routers or not aux_losses.divides_by_supervised_tokens(args):
        return schedule(**options)

    batches, options['data_iterator'] = _look_ahead(options['data_iterator'], options['num_microbatches'])
    if not batches:  # as in the trial step of `swift-guard plan`
        return schedule(**options)
    if not all(isinstance(batch, dict) and torch.is_tensor(batch.get('labels')) for batch in batches):
        warn_once(
            f'{settings.AUX_LOSS.name}=apply cannot count the supervised tokens, because the batches have no `labels`. '
            'Add --calculate_per_token_loss false to give the auxiliary losses their stated strength.'
        )
        return schedule(**options)

    # Megatron sums over all micro-batches and divides by all supervised tokens. This factor makes that a mean.
    factor = _mean_supervised_tokens(batches, routers[0].weight.device)
    with ExitStack() as stack:
        stack.enter_context(_backward_scale_multiplied(factor))
        for router in routers:
            stack.enter_context(swapped(router, calculate_per_token_loss=False))
        return schedule(**options)


def _find_routers(models: list[Model]) -> list[Model]:
    routers = []
    for model in models:
        routers += [each for each in model.modules() if isinstance(each, mcore.transformer.moe.router.TopKRouter)]
    return routers


def _look_ahead(data_iterator: Any, count: int) -> tuple[list[Batch], Any]:
    """Return the next `count` micro-batches, and a replacement for the iterator that still yields them."""
    if isinstance(data_iterator, list):  # each virtual pipeline stage has an iterator over the same batches
        batches, first = _look_ahead(data_iterator[0], count)
        return batches, [first, *data_iterator[1:]]
    # Megatron's RerunDataIterator has `__next__`, but no `__iter__`.
    rest = map(next, itertools.repeat(data_iterator))
    batches = list(itertools.islice(rest, count))
    return batches, itertools.chain(batches, rest)


def _mean_supervised_tokens(batches: list[Batch], device: Any) -> Tensor:
    """Return the mean number of supervised tokens per micro-batch, over all data-parallel ranks."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for batch in batches:
        total += (batch['labels'] != IGNORE_INDEX).sum()
    dist.all_reduce(total, group=mpu.get_data_parallel_group())
    # Megatron does not divide the gradient of a step that has no supervised token.
    return total.clamp(min=1) / (len(batches) * mpu.get_data_parallel_world_size())


def _backward_scale_multiplied(factor: Tensor | int) -> AbstractContextManager[None]:
    """Multiply the scale that the schedule sets for the gradients of all auxiliary losses."""
    scaler = mcore.transformer.moe.moe_utils.MoEAuxLossAutoScaler
    set_loss_scale = scaler.set_loss_scale
    return swapped(scaler, set_loss_scale=staticmethod(lambda scale: set_loss_scale(scale * factor)))


# Part 2: each rank's share of a loss.


def _attached_loss_multiplied(factor: Tensor | int) -> AbstractContextManager[None]:
    """Multiply the loss that a router attaches to the backward pass, but not the value that the router logs."""
    module = mcore.transformer.moe.router
    scaler = module.MoEAuxLossAutoScaler

    def attach(activation: Tensor, loss: Tensor) -> Tensor:
        return scaler.apply(activation, loss * factor)

    return swapped(module, MoEAuxLossAutoScaler=Overlay(scaler, apply=attach))


def _with_true_token_count(options: dict[str, object]) -> dict[str, object]:
    """Return the options with which a router sums the ranks' tokens, instead of multiplying its own by the ranks."""
    if 'with_padding_mask' in options:
        return {**options, 'with_padding_mask': True}
    return options


@PATCH.wraps(f'{_ROUTER}._apply_aux_loss', f'{_ROUTER}._apply_seq_aux_loss')
def count_tokens_of_all_shards(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    if aux_losses.is_fix_requested():
        kwargs = _with_true_token_count(kwargs)
    return original(self, *args, **kwargs)


@PATCH.wraps(f'{_ROUTER}._apply_global_aux_loss')
def sum_over_replicas(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    """Turn Megatron's mean of the data-parallel ranks' shares into their sum."""
    if not aux_losses.is_fix_requested():
        return original(self, *args, **kwargs)
    with _attached_loss_multiplied(mpu.get_data_parallel_world_size()):
        return original(self, *args, **_with_true_token_count(kwargs))


@PATCH.wraps(f'{_ROUTER}.apply_z_loss')
def weigh_shards_by_tokens(original: Original[T], self: Model, logits: Tensor, *args: object, **kwargs: Any) -> T:
    """Turn the mean of the shards' z-losses into the mean over all of their tokens."""
    adds_z_loss = self.config.moe_z_loss_coeff and self.training and torch.is_grad_enabled()
    if not adds_z_loss or not aux_losses.is_fix_requested() or self.tp_cp_group.size() == 1:
        return original(self, logits, *args, **kwargs)

    own_tokens = torch.full((), len(logits), device=logits.device)
    if kwargs.get('padding_mask') is not None:
        own_tokens -= kwargs['padding_mask'].sum()
    all_tokens = own_tokens.clone()
    dist.all_reduce(all_tokens, group=self.tp_cp_group)
    with _attached_loss_multiplied(self.tp_cp_group.size() * own_tokens / all_tokens.clamp(min=1)):
        return original(self, logits, *args, **kwargs)


# Part 3: the pad tokens of a padding-free batch.


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel.forward?')
def mask_pad_tokens(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    """Give the layers a padding mask for a padding-free batch, as upstream does for a padded one."""
    packed = kwargs.get('packed_seq_params')
    position_ids = kwargs.get('position_ids')
    is_needed = aux_losses.is_fix_requested() and self.training and aux_losses.coefficients(self.config)
    if is_needed and packed is not None and position_ids is not None and _ROUTERS_TAKE_A_PADDING_MASK.match():
        mask = packed_padding.mask_for_routers(packed, position_ids.shape[-1], self.config)
        if mask is not None:
            kwargs['extra_block_kwargs'] = {'padding_mask': mask, **(kwargs.get('extra_block_kwargs') or {})}
    return original(self, *args, **kwargs)


# Part 4: the wrong results.

PATCH.detects(aux_loss_results.DIVIDED_BY_SHARDS)(aux_loss_results.aux_loss_divided_by_shards)
PATCH.detects(aux_loss_results.DIVIDED_BY_CP)(aux_loss_results.aux_loss_divided_by_cp)
PATCH.detects(aux_loss_results.GROWS_WITH_PROMPTS)(aux_loss_results.aux_loss_grows_with_prompts)
PATCH.detects(aux_loss_results.DIVIDED_BY_MICRO_BATCH)(aux_loss_results.seq_aux_loss_divided_by_micro_batch)
PATCH.detects(aux_loss_results.DIVIDED_BY_DP)(aux_loss_results.global_aux_loss_divided_by_dp)
PATCH.detects(aux_loss_results.COUNTS_PAD_TOKENS)(aux_loss_results.aux_loss_counts_pad_tokens)
PATCH.detects(aux_loss_results.WEIGHTED_BY_SHARD)(aux_loss_results.z_loss_weighted_by_shard)
