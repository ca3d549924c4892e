from typing import Any

from swift_guard.patching import Overlay, Patch, Versions, swapped
from swift_guard.training import mtp
from swift_guard.upstream import Model, Original, T, Tensor

PATCH = Patch(
    group='results',
    fault="Under context parallelism MTP depends on where a sequence is cut: its loss is weighed by each shard's own "
    'tokens, and the tokens at a cut get the wrong position and no gradient.',
    retire_when='mcore-bridge counts tokens, and shifts positions and embeddings, across the shards.',
    contract={
        'GPTModel._postprocess': 'Under context parallelism, the MTP loss is weighted by the tokens of all shards.'
    },
    changes_numbers='The MTP loss and its gradients under context parallelism.',
    versions=Versions('mcore-bridge', '1.0', '1.8'),  # `mtp-refusal` covers the later ones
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


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def weigh_by_all_shards(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    if not (self.mtp_process and self.config.context_parallel_size > 1 and self.training):
        return original(self, *args, **kwargs)
    from mcore_bridge.model import gpt_model

    scaler = gpt_model.MTPLossAutoScaler
    rolled: list[tuple[Tensor, Tensor]] = []
    losses: list[Tensor] = []

    def attach(hidden_states: Tensor, _weighed_by_one_shard: object) -> Tensor:
        (labels, _), (mask, _) = rolled[-2:]
        predicted = mtp.counted(labels, mask)
        weight = mtp.token_weight(self, mtp.counted(kwargs['labels'], kwargs.get('loss_mask')), predicted)
        return scaler.apply(hidden_states, losses[-1] * predicted * weight)

    roll = mtp.keeping(gpt_model.roll_tensor, rolled)
    with (
        swapped(gpt_model, roll_tensor=roll, MTPLossAutoScaler=Overlay(scaler, apply=attach)),
        swapped(self, compute_language_model_loss=mtp.keeping(self.compute_language_model_loss, losses)),
    ):
        return original(self, *args, **kwargs)


@PATCH.wraps('mcore_bridge.model.modules.mtp_layer:MultiTokenPredictionLayer.forward')
def shift_across_shards(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    if self.config.context_parallel_size == 1 or getattr(self.config, 'cp_partition_mode', 'zigzag') != 'zigzag':
        return original(self, *args, **kwargs)
    from mcore_bridge.model.modules import mtp_layer

    torch, roll_tensor, packed = mtp_layer.torch, mtp_layer.roll_tensor, kwargs.get('packed_seq_params')

    def roll_embeddings(tensor: Tensor, **options: object) -> object:
        if not torch.is_tensor(tensor) or not tensor.requires_grad:
            return roll_tensor(tensor, **options)
        return mtp.shift_left(tensor.movedim(-1, 0), packed, self.cp_group).movedim(0, -1), None

    def roll_positions(tensor: Tensor, shifts: int, dims: int) -> Tensor:
        if len(tensor) != kwargs['input_ids'].shape[-1]:  # not sharded
            return torch.roll(tensor, shifts, dims)
        for _ in range(-shifts):
            tensor = mtp.shift_left(tensor, packed, self.cp_group)
        return tensor

    with swapped(mtp_layer, roll_tensor=roll_embeddings, torch=Overlay(torch, roll=roll_positions)):
        return original(self, *args, **kwargs)
