"""Agree with all ranks on whether the job keeps activations, and create this rank's `Keeper`."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from swift_guard import get_device, settings
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.device import local_rank
from swift_guard.log import logger
from swift_guard.run.kept_activations import Spending
from swift_guard.run.report import FOLDER as REPORTS_FOLDER
from swift_guard.speed.keep_activations import allocator, budgets, limits, peers, restarts
from swift_guard.speed.keep_activations.keeper import Keeper, Recorder, most_in_flight
from swift_guard.speed.keep_activations.segments import Segment, segments_of
from swift_guard.speed.keep_activations.shapes import Shapes
from swift_guard.upstream import Model, Trainer

# A vision tower's memory follows the images, and the first step may have had none. Where passes overlap, images can
# arrive while activations are kept, so a stage with a tower spends only this part of the free memory.
_SHARE_BESIDE_A_TOWER = 0.5
_HOW_TO_START_AGAIN = f'To try again, set another size, or move {REPORTS_FOLDER}/ out of the output folder'


class _RankFacts(NamedTuple):
    """What each rank tells the others."""

    obstacle: str | None
    partners: list[int]
    host: str
    is_automatic_launch: bool
    reductions: int


def start(trainer: Trainer, blocks: Sequence[Model], record: Recorder) -> Keeper | str:
    """Return this rank's keeper, or the reason why no rank keeps activations. Every rank must call this."""
    setting = settings.KEEP_ACTIVATIONS
    reason = limits.obstacle(trainer.args, trainer.config)
    if reason:
        return reason

    device_allocator = allocator.find()
    all_facts = all_gather_objects(_own_facts(trainer, blocks, device_allocator))
    for facts in all_facts:
        if facts.obstacle:
            return facts.obstacle

    reductions = 0
    if any(facts.is_automatic_launch for facts in all_facts):
        reductions = max(facts.reductions for facts in all_facts)
    spending = Spending(setting.get(), setting.as_set(), reductions)
    if not spending.share:
        return f'{reductions} earlier launches ran out of memory with it. {_HOW_TO_START_AGAIN}'

    segments_by_block = {block: segments_of(block) for block in blocks}
    segments = [segment for of_block in segments_by_block.values() for segment in of_block]
    shapes = Shapes(trainer, blocks)
    ranks_on_host = sum(facts.host == socket.gethostname() for facts in all_facts)
    budget = _create_budget(trainer, segments, shapes, device_allocator, ranks_on_host)
    rank_peers = peers.Peers([facts.partners for facts in all_facts], trainer.args.ddp_timeout)
    if is_rank_zero():
        _log_budget(spending)
    return Keeper(trainer, segments_by_block, shapes, budget, spending, rank_peers, device_allocator, record)


def _own_facts(trainer: Trainer, blocks: Sequence[Model], device_allocator: allocator.Allocator | None) -> _RankFacts:
    obstacle = limits.model_obstacle(trainer, blocks)
    if not obstacle and settings.KEEP_ACTIVATIONS.get() == 'auto':
        obstacle = limits.obstacle_to_auto(trainer.args)
        if device_allocator is None and get_device() != 'cpu':
            obstacle = 'the device does not report its free memory. Give a size, such as 10GiB'

    reductions = 0
    if local_rank() == 0:  # each node looks, because the nodes may not share the output folder
        reductions = restarts.reductions_after_failures(trainer.args.output_dir)
    partners = peers.partners(trainer.args, trainer.config)
    return _RankFacts(obstacle, partners, socket.gethostname(), restarts.is_automatic(), reductions)


def _create_budget(
    trainer: Trainer,
    segments: list[Segment],
    shapes: Shapes,
    device_allocator: allocator.Allocator | None,
    ranks_on_host: int,
) -> budgets.Budget:
    value = settings.KEEP_ACTIVATIONS.get()
    if value != 'auto':
        return budgets.Budget(settings.size_bytes(value))

    config = trainer.config
    longest = None
    if most_in_flight(config) > 1:
        longest = shapes.longest()

    if device_allocator is None:
        logits_per_token = 0.0
        if any(model.post_process for model in trainer.unwrapped_models):
            logits_per_token = config.padded_vocab_size
            if not config.sequence_parallel:  # with it, a shape's tokens are already divided among the same ranks
                logits_per_token /= config.tensor_model_parallel_size
        return budgets.HostBudget(longest, logits_per_token, ranks_on_host)

    share = 1.0
    if longest and any(getattr(model, 'visual', None) is not None for model in trainer.unwrapped_models):
        share = _SHARE_BESIDE_A_TOWER
    return budgets.DeviceBudget(device_allocator, segments, longest, share)


def _log_budget(spending: Spending) -> None:
    if spending.value != 'auto':
        memory = f'{spending.value} per device'
    elif get_device() == 'cpu':
        memory = f"{1 - budgets.HOST_MARGIN:.0%} of the host's available memory"
    else:
        memory = f"the free memory, with a margin of {budgets.DEVICE_MARGIN:.0%} of the device's memory"
    logger.info(f'Each micro-batch keeps the activations of as many layers as fit in {memory}.')
    if spending.reductions:
        logger.warning(
            f'An earlier launch ran out of memory with {spending.turned_on_by}, so this launch spends only '
            f'{spending.share:.0%} of that budget. {_HOW_TO_START_AGAIN}.'
        )
