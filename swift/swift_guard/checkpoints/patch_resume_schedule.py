from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from swift_guard.checkpoints import schedule
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped
from swift_guard.upstream import Trainer

PATCH = Patch(
    group='results',
    fault="On a resume the checkpoint's schedule and optimizer settings replace the command's. A finished run that is "
    'given more steps trains at rate 0, and `--vit_lr` and `--lr` become one rate. On megatron-core 0.19, another '
    '`--lr` cannot be loaded.',
    requires={'given-flags': 'it notes which flags the command names'},
    retire_when="ms-swift lets the command's flags win.",
    contract={
        'load_mcore_checkpoint': "After loading, the command's learning-rate schedule replaces the one in the "
        'checkpoint.'
    },
    changes_numbers="After a resume, the command's schedule replaces the checkpoint's.",
    fault_in={'swift.megatron.utils.megatron_lm_utils': 'get_optimizer_param_scheduler'},
    swaps={
        'megatron.core.optimizer.optimizer': 'param_group_identifier_keys',
        'megatron.core.optimizer.distrib_optimizer': 'param_group_identifier_keys?',
    },
)


@contextmanager
def _matching_groups_without_their_rates(trainer: Trainer) -> Iterator[None]:
    """From 0.19 on, Megatron looks for a saved group by its rates too, and finds none if the command has others."""
    from megatron.core.optimizer import distrib_optimizer, optimizer

    # The rates are replaced and not removed, because megatron-core 0.21 reads the keys by their position.
    usual_keys = optimizer.param_group_identifier_keys
    keys = tuple('is_expert_parallel' if key in ('max_lr', 'min_lr') else key for key in usual_keys)
    kinds = [tuple(map(group.get, keys)) for group in trainer.optimizer.param_groups]
    # Only the distributed optimizer can load one saved group into two.
    if len(set(kinds)) < len(kinds) and not trainer.args.use_distributed_optimizer:
        keys = usual_keys
    with ExitStack() as stack:
        for module in (optimizer, distrib_optimizer):
            if hasattr(module, 'param_group_identifier_keys'):
                stack.enter_context(swapped(module, param_group_identifier_keys=keys))
        yield


@PATCH.acts(events.LOAD.during)
def let_the_command_win(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    if trainer.args.finetune:
        yield
        return
    commanded = schedule.Commanded(trainer.opt_param_scheduler, trainer.optimizer)
    with _matching_groups_without_their_rates(trainer):
        yield
    changed, kept = commanded.restore(given.flags, trainer.state.iteration * trainer.args.global_batch_size)
    if changed and is_rank_zero():
        logger.warning(
            f"From step {trainer.state.iteration + 1} the command's schedule replaces the checkpoint's (steps are "
            f'counted in rows): {schedule.describe(changed)}.'
        )
    if kept and is_rank_zero():
        logger.warning(
            f"The checkpoint's schedule is kept where the command names no flag. Name them to change this: "
            f'{schedule.describe(kept)}.'
        )
