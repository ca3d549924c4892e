"""keep-activations: recompute only the layers whose activations do not fit in the spare memory.

Upstream: with `--recompute_granularity full`, `TransformerBlock._checkpointed_forward` recomputes the same layers for
every micro-batch. The user chooses those layers for the longest micro-batch that can occur.

Problem: most micro-batches are far shorter. They leave memory unused, and still run each layer's forward pass twice.

Fix: with SWIFT_GUARD_KEEP_ACTIVATIONS, replace the two checkpoint functions while that method runs. Where the
activations fit, the replacement calls the layers directly. The config is not changed, so the MTP layer and the vision
tower recompute as before. The logic is in `keep_activations/`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.common.speed_options import say_no_effect
from swift_guard.log import logger
from swift_guard.patching import Overlay, Patch, events, swapped
from swift_guard.speed.keep_activations import starting
from swift_guard.speed.keep_activations.keeper import Keeper, Outputs
from swift_guard.speed.keep_activations.segments import SegmentCall
from swift_guard.upstream import Model, Original, T, Trainer, torch

_MODULE = 'mcore_bridge.model.modules.transformer_block'
_BLOCK = f'{_MODULE}:TransformerBlock'
_STEPS_BEFORE_FIRST_SUMMARY = 10
_GIB = 1 << 30


class _PatchWithSize(Patch):
    """A patch that any size turns on, as well as the value that the manual names."""

    def turned_on(self) -> bool:
        return bool(settings.KEEP_ACTIVATIONS.get())


PATCH = _PatchWithSize(
    group='speed',
    fault='With `--recompute_granularity full`, every micro-batch recomputes the same layers, even if it is short and '
    'its activations would fit in memory.',
    retire_when='Megatron chooses the recomputed layers for each micro-batch.',
    contract={
        'TransformerLayer.forward': 'A layer that keeps its activations runs once, with gradients, and not twice. The '
        'patch stays off if a plugin wraps the layers, has hooks on them, or replaces `forward_step`.',
        'torch.cuda.max_memory_allocated': "With `auto`, the allocator's peak is reset before a micro-batch or a step "
        'that keeps nothing. The logged `memory(GiB)` is then the peak since that moment.',
    },
    stops_job='The size is more than the job leaves free, so that the device runs out of memory.',
    setting=(settings.KEEP_ACTIVATIONS, 'auto'),
    some_jobs_require={'varlen-check': 'it keeps the lengths of packed sequences on the host'},
    helped_by={'watchdog': 'its failure report tells an automatic restart to spend less memory'},
    swaps={_MODULE: 'tensor_parallel te_checkpoint'},
    needs={'torch.storage:_StorageBase': '_cdata?'},  # defined in native code, and only annotated in the source
    calls={f'{_BLOCK}._checkpointed_forward': 'tensor_parallel.checkpoint te_checkpoint'},
)


def _blocks_of(trainer: Trainer) -> list[Model]:
    block_class = sys.modules[_MODULE].TransformerBlock
    blocks = []
    for model in trainer.unwrapped_models:
        blocks += [module for module in model.modules() if isinstance(module, block_class)]
    return blocks


@PATCH.observer
def _record(call: SegmentCall, input_nodes: Outputs, output_nodes: Outputs) -> None:
    """Measure a segment. After an error, the earlier measurements still give valid bounds."""
    call.record(input_nodes, output_nodes)


@PATCH.acts(events.READY.after)
def start_keeping(ready: events.Ready) -> None:
    """Decide for the whole job. By now the callbacks have added their hooks, and balancing has chosen its limit."""
    keeper_or_reason = starting.start(ready.trainer, _blocks_of(ready.trainer), _record)
    if isinstance(keeper_or_reason, str):
        say_no_effect(settings.KEEP_ACTIVATIONS, keeper_or_reason)
        return
    run_state.of(ready.trainer).keeper = keeper_or_reason


@PATCH.acts(events.STEP.during)
def keep_during_step(step: events.Step) -> Iterator[None]:
    keeper = run_state.of(step.trainer).keeper
    if not keeper:
        yield
        return
    with keeper.step():
        yield
    if is_rank_zero() and (keeper.steps == _STEPS_BEFORE_FIRST_SUMMARY or step.number == step.trainer.args.train_iters):
        _log_summary(keeper)


def _log_summary(keeper: Keeper) -> None:
    layers = keeper.kept_layers + keeper.recomputed_layers
    logger.info(
        f'In {keeper.steps} steps, kept activations have saved {keeper.kept_layers:,} of {layers:,} recomputations of '
        f'a layer on rank 0. They took at most {keeper.most_held_bytes / _GIB:.2f} GiB.'
    )


@PATCH.acts(events.EVALUATE.before)
@PATCH.acts(events.SAVE.before)
def make_room(call: events.TrainerCall) -> None:
    keeper = run_state.of(call.trainer).keeper
    if keeper:
        keeper.budget.make_room()


@PATCH.wraps(f'{_BLOCK}._checkpointed_forward')
def keep_what_fits(original: Original[T], self: Model, *args: Any, **kwargs: Any) -> T:
    keeper = run_state.peek(self).keeper
    # With LoRA, the reference model is the same block, which then runs without gradients.
    if not keeper or not torch.is_grad_enabled() or not self.layers:
        return original(self, *args, **kwargs)

    hidden_states = args[0] if args else kwargs['hidden_states']
    module = sys.modules[_MODULE]
    megatron_checkpoint = module.tensor_parallel.checkpoint
    te_checkpoint = module.te_checkpoint

    with keeper.forward_pass(self, hidden_states) as current:
        if current.shape is None:
            say_no_effect(
                settings.KEEP_ACTIVATIONS, "the lengths of this job's packed sequences are not known on the host"
            )

        def keep_or_checkpoint(function: Original[Outputs], distribute: bool, *inputs: object) -> Outputs:
            return current.run_segment(function, inputs, lambda run: megatron_checkpoint(run, distribute, *inputs))

        def keep_or_te_checkpoint(
            function: Original[Outputs], distribute: bool, get_tracker: Any, group: Any, *inputs: object
        ) -> Outputs:
            return current.run_segment(
                function, inputs, lambda run: te_checkpoint(run, distribute, get_tracker, group, *inputs)
            )

        tensor_parallel = Overlay(module.tensor_parallel, checkpoint=keep_or_checkpoint)
        with swapped(module, tensor_parallel=tensor_parallel, te_checkpoint=keep_or_te_checkpoint):
            return original(self, *args, **kwargs)
