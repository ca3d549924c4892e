"""lean-head: compute the loss with chunked cross-entropy, without ever holding all logits.

Upstream: `GPTModel._postprocess` computes the logits of every token, and passes them to `compute_language_model_loss`,
which keeps them in fp32 for the backward pass. It does the same for each MTP head.

Problem: with a large vocabulary, the logits take gigabytes per micro-batch, and can make the job run out of memory. The
logits of tokens that are not supervised, such as prompts and padding, are computed for nothing.

Fix: with SWIFT_GUARD_LEAN_HEAD=1, the output layer only passes on its inputs. The loss then computes logits for the
supervised tokens alone, one block of the vocabulary at a time, and computes them again in the backward pass.
"""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.cluster.barrier import first_of_all_ranks
from swift_guard.common import run_state, speed_options
from swift_guard.patching import Patch, events, swapped, user_code
from swift_guard.speed.lean_head import limits
from swift_guard.upstream import TRAINER, Arguments, Batch, Model, Original, T, Tensor, Trainer, mcore_bridge

PATCH = Patch(
    group='speed',
    fault='Logits are computed for every token, supervised or not, and all of them are kept in fp32.',
    retire_when='Megatron fuses its output layer with its loss, on every device.',
    contract={
        'GPTModel.forward': 'The loss of a masked token is 0. The patch stays off if a plugin wraps the loss.',
        'output_layer': 'The layer returns a placeholder, not logits. The patch stays off if a plugin hooks or wraps '
        'the layer.',
    },
    changes_numbers='The rounding of the loss and of its gradient changes.',
    setting=(settings.LEAN_HEAD, '1'),
    fault_in={'swift.megatron.trainers.utils': 'prepare_batch'},
    swaps={
        'megatron.core.models.gpt:GPTModel': 'compute_language_model_loss',
        'megatron.core.tensor_parallel:ColumnParallelLinear': 'forward',
        'megatron.core.transformer.multi_token_prediction': '_compute_mtp_acceptance_counts?',
    },
    needs={
        'mcore_bridge.model:GPTModel': '_forward_output_layer',
        'mcore_bridge.utils': 'split_cp_inputs',
        'swift.megatron.utils': 'get_packed_seq_params',
    },
)

# The trainer's methods that get the token losses.
_LOSS_METHODS = ('forward_step', 'loss_func', 'get_logps')
_INSTEAD = 'Training goes on with the full logits.'


def _why_logits_are_needed(model: Model, plugin_in_the_loss: str | None) -> str | None:
    """Return why the model or a plugin needs upstream's full logits, or None."""
    from swift_guard.speed.lean_head import deferred_logits

    reason = deferred_logits.model_obstacle(model)
    if reason:
        return reason
    layer = model.output_layer
    plugin = (
        user_code.in_hooks(layer)
        or user_code.in_methods(layer, ['forward'])
        or user_code.in_methods(model, ['_forward_output_layer', 'compute_language_model_loss'])
    )
    if plugin:
        return f'the code in {plugin} may read the logits'
    if plugin_in_the_loss:
        return f'the code in {plugin_in_the_loss} may read the losses of masked tokens'
    return None


def _obstacle_on_this_rank(trainer: Trainer) -> str | None:
    """Return why this rank's output layer must compute all logits. Return None if it need not, or if there is none."""
    for module in trainer.unwrapped_models[-1].modules():
        if isinstance(module, mcore_bridge.model.GPTModel) and module.post_process:
            return _why_logits_are_needed(module, user_code.in_methods(trainer, _LOSS_METHODS))
    return None


@PATCH.acts(events.TRAIN.before)
def say_if_logits_are_needed(call: events.TrainerCall) -> None:
    """Tell the user before the first step if the setting has no effect. Only the last pipeline stage may know why."""
    # Import the loss now, so that no step opens a file. The loss needs torch, so it cannot be imported at the top.
    import_module('swift_guard.speed.lean_head.deferred_logits')
    reason = first_of_all_ranks(limits.obstacle(call.trainer.args) or _obstacle_on_this_rank(call.trainer))
    if reason:
        speed_options.say_no_effect(settings.LEAN_HEAD, reason, instead=_INSTEAD)


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def count_supervised_tokens(
    original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None
) -> Batch:
    """Count the supervised tokens while the labels are still on the host, and note the count on the labels."""
    if not PATCH.turned_on() or limits.obstacle(args):
        return original(args, data, vp_stage)
    labels = data.get('labels')
    # Rollout batches arrive on the device, where counting would add a sync.
    if labels is None or labels.device.type != 'cpu':
        return original(args, data, vp_stage)
    from swift_guard.speed.lean_head.deferred_logits import SupervisedCount

    supervised = SupervisedCount.of_batch(args, data)
    batch = original(args, data, vp_stage)
    if batch['labels'] is not None:
        run_state.note_on(batch['labels']).supervised = supervised
    return batch


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def note_plugin_in_loss(original: Original[Batch], self: Trainer, *args: object, **kwargs: object) -> Batch:
    """Note on the labels whether a plugin gets the token losses.

    Upstream returns a loss for masked tokens too, where we return 0. A plugin may use those values.
    """
    batch = original(self, *args, **kwargs)
    if batch.get('labels') is not None:
        plugin = user_code.in_methods(self, _LOSS_METHODS)
        run_state.note_on(batch['labels']).plugin_in_the_loss = plugin
    return batch


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def use_chunked_loss(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    """Run upstream with the output layer and the loss replaced, so that the full logits are never computed."""
    if not PATCH.turned_on() or not self.post_process:
        return original(self, *args, **kwargs)
    from megatron.core.transformer import multi_token_prediction as mtp

    from swift_guard.speed.lean_head import deferred_logits

    labels = kwargs.get('labels')
    notes = run_state.notes_of(labels)
    # Check again, because a callback may have added a hook or replaced a method since training began.
    reason = _why_logits_are_needed(self, notes.plugin_in_the_loss)
    if not reason and not notes.supervised:
        reason = limits.NEEDS_LOGITS
    if reason:
        # The last rank has an output layer in every layout.
        speed_options.say_no_effect(settings.LEAN_HEAD, reason, instead=_INSTEAD, logs=identity.is_last_rank())
        return original(self, *args, **kwargs)
    supervised: Any = notes.supervised

    def defer_logits(hidden: Tensor, weight: Tensor | None = None, runtime_gather_output: object = None) -> object:
        """Return the output layer's inputs as `DeferredLogits`, in place of the logits.

        Only `forward` is replaced, because the layer's hooks must still run: they wait for its weight to be gathered.
        """
        if weight is None:
            weight = self.output_layer.weight
        bias = None
        return deferred_logits.DeferredLogits(hidden, weight), bias

    def compute_loss(head_labels: Tensor, deferred: deferred_logits.DeferredLogits) -> Tensor:
        # The main head gets the labels themselves. An MTP head gets a shifted copy.
        shifts = 0 if head_labels is labels else self.config.mtp_unroll_steps
        return deferred_logits.compute_losses(self, head_labels, deferred, supervised.upper_bound(shifts))

    with ExitStack() as stack:
        stack.enter_context(swapped(self.output_layer, forward=defer_logits))
        stack.enter_context(swapped(self, compute_language_model_loss=compute_loss))
        if hasattr(mtp, '_compute_mtp_acceptance_counts'):
            stack.enter_context(swapped(mtp, _compute_mtp_acceptance_counts=deferred_logits.count_accepted))
        return original(self, *args, **kwargs)
