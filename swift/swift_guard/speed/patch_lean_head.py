from contextlib import ExitStack
from importlib import import_module
from typing import Any

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common import run_state
from swift_guard.log import warn_once
from swift_guard.patching import Patch, events, swapped, user_code
from swift_guard.upstream import TRAINER, Arguments, Batch, Model, Original, T, Tensor, Trainer

PATCH = Patch(
    group='speed',
    fault='Logits are computed for every token, supervised or not, and all are held in fp32.',
    retire_when='Megatron fuses its output layer with its loss, on every device.',
    contract={
        'GPTModel.forward': 'The loss of a masked token is 0. The patch steps aside if a plugin wraps the loss.',
        'output_layer': 'The layer returns a placeholder, not logits. The patch steps aside if a plugin hooks or '
        'wraps the layer.',
    },
    changes_numbers='Rounding of the loss and its gradient.',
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


@PATCH.acts(events.TRAIN.before)
def import_the_loss(call: events.TrainerCall) -> None:
    """Import it now, so that no step opens a file. It needs torch, so this file cannot import it at the top."""
    import_module('swift_guard.speed.lean_head.deferred_logits')


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def count_on_the_host(original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None) -> Batch:
    labels = data.get('labels') if PATCH.turned_on() and args.task_type == 'causal_lm' else None
    # Rollout batches arrive on the device, where counting would add a sync.
    if labels is None or labels.device.type != 'cpu':
        return original(args, data, vp_stage)
    from swift_guard.speed.lean_head.deferred_logits import Supervised

    supervised = Supervised.count(args, data)
    batch = original(args, data, vp_stage)
    if batch['labels'] is not None:
        run_state.note_on(batch['labels']).supervised = supervised
    return batch


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def note_a_plugin_in_the_loss(original: Original[Batch], self: Trainer, *args: object, **kwargs: object) -> Batch:
    """Upstream returns a loss for masked tokens too, where we return 0. A plugin may use those values."""
    batch = original(self, *args, **kwargs)
    if batch.get('labels') is not None:
        plugin = user_code.in_methods(self, ('forward_step', 'loss_func', 'get_logps'))
        run_state.note_on(batch['labels']).plugin_in_the_loss = plugin
    return batch


def _reader_of_the_logits(model: Model) -> str | None:
    layer = model.output_layer
    plugin = (
        user_code.in_hooks(layer)
        or user_code.in_methods(layer, ['forward'])
        or user_code.in_methods(model, ['_forward_output_layer', 'compute_language_model_loss'])
    )
    return plugin and f'{plugin} may read the logits'


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def skip_the_logits(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    if not (PATCH.turned_on() and self.post_process):
        return original(self, *args, **kwargs)
    from megatron.core.transformer import multi_token_prediction as mtp

    from swift_guard.speed.lean_head import deferred_logits

    labels = kwargs.get('labels')
    supervised: Any = run_state.notes_of(labels).supervised
    reason = deferred_logits.obstacle(self) or _reader_of_the_logits(self)
    if not reason and (plugin := run_state.notes_of(labels).plugin_in_the_loss):
        reason = f'{plugin} may read the losses of masked tokens'
    if not reason and not supervised:
        reason = 'this trainer needs the logits themselves'
    if reason:
        if identity.is_last_rank():  # it has a head in every layout
            warn_once(f'{settings.LEAN_HEAD.name} has no effect: {reason}.')
        return original(self, *args, **kwargs)

    def defer(hidden: Tensor, weight: Tensor | None = None, runtime_gather_output: object = None) -> object:
        """The output layer is still called, as its hooks wait for its weight to be gathered."""
        return deferred_logits.Deferred(hidden, self.output_layer.weight if weight is None else weight), None

    def loss(shifted: Tensor, deferred: deferred_logits.Deferred) -> Tensor:
        shifts = 0 if shifted is labels else self.config.mtp_unroll_steps
        return deferred_logits.losses(self, shifted, deferred, supervised.after_shifts(shifts))

    with ExitStack() as stack:
        stack.enter_context(swapped(self.output_layer, forward=defer))
        stack.enter_context(swapped(self, compute_language_model_loss=loss))
        if hasattr(mtp, '_compute_mtp_acceptance_counts'):
            stack.enter_context(swapped(mtp, _compute_mtp_acceptance_counts=deferred_logits.count_accepted))
        return original(self, *args, **kwargs)
