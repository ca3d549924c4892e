"""mtp-context-parallel: make multi-token prediction (MTP) independent of where context parallelism cuts a sequence.

Upstream: mcore-bridge's `GPTModel._postprocess` normalises the MTP loss by the token counts of the local shard.
`MultiTokenPredictionLayer.forward` shifts the embeddings and the rotary positions to the left, so that each position
sees a later token. It shifts the positions within the local shard only, and the embeddings with a function that passes
no gradient between the shards.

Problem: (1) The MTP loss should be the sum over all shards, divided by the tokens of all shards. Instead, a token's
weight depends on how many supervised tokens its own shard has. (2) The token before each cut gets the wrong position,
and the embedding after the cut gets no gradient from it. So the gradients differ from those of a run without context
parallelism, and there is no warning.

Fix: (1) Weight each token's loss with token counts that are summed over the shards. (2) Shift with a differentiable
exchange between the shards. mtp_shards.py has the arithmetic of both.
"""

from collections.abc import Callable
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Overlay, Patch, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.training import mtp_shards
from swift_guard.upstream import Model, Original, T, Tensor

PATCH = Patch(
    group='results',
    fault='Under context parallelism, MTP depends on where a sequence is cut. Its loss is normalised by the tokens of '
    'each shard alone, and the tokens at a cut get the wrong position and no gradient.',
    retire_when='mcore-bridge counts tokens, and shifts positions and embeddings, across the shards.',
    contract={
        'GPTModel._postprocess': 'Under context parallelism, the MTP loss is weighted by the tokens of all shards.'
    },
    changes_numbers='The MTP loss and its gradients under context parallelism.',
    versions=Versions('mcore-bridge', '1.0', '1.8'),  # The patch `mtp-refusal` covers the later releases.
    fault_in={
        'mcore_bridge.model.gpt_model:GPTModel': '_postprocess',
        'mcore_bridge.model.modules.mtp_layer:MultiTokenPredictionLayer': 'forward',
    },
    swaps={
        'mcore_bridge.model.gpt_model': 'roll_tensor MTPLossAutoScaler',
        'mcore_bridge.model.modules.mtp_layer': 'roll_tensor torch',
        'megatron.core.models.gpt:GPTModel': 'compute_language_model_loss',
    },
    needs={'megatron.core.tensor_parallel': 'gather_from_sequence_parallel_region'},
)


def _recording_results(function: Callable[..., T], results: list[T]) -> Callable[..., T]:
    """Return a function that calls `function`, and also appends each result to `results`."""

    def call_and_record(*args: object, **kwargs: object) -> T:
        result = function(*args, **kwargs)
        results.append(result)
        return result

    return call_and_record


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def weight_loss_by_all_shards(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    """Replace each MTP head's loss with a correctly weighted one.

    For each head, upstream shifts the labels, shifts the loss mask, computes the loss of each token, and attaches the
    weighted loss to the graph. This wrapper records the first three results, and replaces the last step.
    """
    if not (self.mtp_process and self.config.context_parallel_size > 1 and self.training):
        return original(self, *args, **kwargs)
    from mcore_bridge.model import gpt_model

    loss_scaler = gpt_model.MTPLossAutoScaler
    roll_results: list[tuple[Tensor, Tensor]] = []  # roll_tensor returns the shifted tensor and its sum.
    token_losses: list[Tensor] = []

    def attach_loss(hidden_states: Tensor, _upstream_loss: object) -> Tensor:
        shifted_labels, _ = roll_results[-2]
        shifted_loss_mask, _ = roll_results[-1]
        mtp_mask = mtp_shards.supervised_mask(shifted_labels, shifted_loss_mask)
        main_mask = mtp_shards.supervised_mask(kwargs['labels'], kwargs.get('loss_mask'))
        weight = mtp_shards.token_weight(self, main_mask, mtp_mask)
        return loss_scaler.apply(hidden_states, token_losses[-1] * mtp_mask * weight)

    roll_tensor = _recording_results(gpt_model.roll_tensor, roll_results)
    compute_loss = _recording_results(self.compute_language_model_loss, token_losses)
    with (
        swapped(gpt_model, roll_tensor=roll_tensor, MTPLossAutoScaler=Overlay(loss_scaler, apply=attach_loss)),
        swapped(self, compute_language_model_loss=compute_loss),
    ):
        return original(self, *args, **kwargs)


@PATCH.wraps('mcore_bridge.model.modules.mtp_layer:MultiTokenPredictionLayer.forward')
def shift_across_shards(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    """Make the MTP layer shift its embeddings and rotary positions with `mtp_shards.shift_left`."""
    # shift_left knows only the zigzag partition, which is the default.
    if self.config.context_parallel_size == 1 or getattr(self.config, 'cp_partition_mode', 'zigzag') != 'zigzag':
        return original(self, *args, **kwargs)
    from mcore_bridge.model.modules import mtp_layer

    torch = mtp_layer.torch
    upstream_roll_tensor = mtp_layer.roll_tensor
    packed_seq_params = kwargs.get('packed_seq_params')

    def roll_embeddings(tensor: Tensor, **options: object) -> object:
        # Upstream's function is right for what needs no gradient, such as token ids.
        if not torch.is_tensor(tensor) or not tensor.requires_grad:
            return upstream_roll_tensor(tensor, **options)
        # Upstream has the sequence in the last dimension, and ignores the second result.
        shifted = mtp_shards.shift_left(tensor.movedim(-1, 0), packed_seq_params, self.cp_group)
        return shifted.movedim(0, -1), None

    def roll_positions(tensor: Tensor, shifts: int, dims: int) -> Tensor:
        is_sharded = len(tensor) == kwargs['input_ids'].shape[-1]
        if not is_sharded:
            return torch.roll(tensor, shifts, dims)
        for _ in range(-shifts):  # A shift to the left is negative.
            tensor = mtp_shards.shift_left(tensor, packed_seq_params, self.cp_group)
        return tensor

    with swapped(mtp_layer, roll_tensor=roll_embeddings, torch=Overlay(torch, roll=roll_positions)):
        return original(self, *args, **kwargs)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--mtp_num_layers` with CP',
        consequence="The MTP loss is weighted per shard, and the tokens at a shard's boundary get the wrong position.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's MTP gradients",
    )
)
def mtp_depends_on_the_cut(job: JobFacts) -> str | None:
    if not job['mtp_num_layers'] or job.cp == 1 or job.is_export or job['mtp_loss_scaling_factor'] == 0:
        return None
    # The other trainers give the model no labels, so it computes no MTP loss.
    if job['task_type'] != 'causal_lm' or job['rlhf_type'] not in (None, 'dpo', 'kto'):
        return None
    return f'The job has an MTP loss, with CP {job.cp}.'
