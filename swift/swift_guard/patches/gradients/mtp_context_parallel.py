from collections.abc import Callable
from typing import Any

from swift_guard.parallel import mtp
from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped
from swift_guard.patching.versions import MCORE_BRIDGE

PATCH = Patch(
    'mtp-context-parallel',
    fault="Under context parallelism MTP depends on where a sequence is cut: its loss is weighed by each shard's own "
    'tokens, and the tokens at a cut get the wrong position and no gradient.',
    retire_when='mcore-bridge counts tokens, and shifts positions and embeddings, across the shards.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def weigh_by_all_shards(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (self.mtp_process and self.config.context_parallel_size > 1 and self.training):
        return original(self, *args, **kwargs)
    from mcore_bridge.model import gpt_model as upstream

    scaler = upstream.MTPLossAutoScaler
    rolled: list[Any] = []
    losses: list[Any] = []

    def attach(hidden_states: Any, _weighed_by_one_shard: Any) -> Any:
        (labels, _), (mask, _) = rolled[-2:]
        predicted = mtp.counted(labels, mask)
        weight = mtp.token_weight(self, mtp.counted(kwargs['labels'], kwargs.get('loss_mask')), predicted)
        return scaler.apply(hidden_states, losses[-1] * predicted * weight)

    roll = mtp.keeping(upstream.roll_tensor, rolled)
    with (
        swapped(upstream, roll_tensor=roll, MTPLossAutoScaler=Overlay(scaler, apply=attach)),
        swapped(self, compute_language_model_loss=mtp.keeping(self.compute_language_model_loss, losses)),
    ):
        return original(self, *args, **kwargs)


@PATCH.wraps('mcore_bridge.model.modules.mtp_layer:MultiTokenPredictionLayer.forward')
def shift_across_shards(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.config.context_parallel_size == 1 or getattr(self.config, 'cp_partition_mode', 'zigzag') != 'zigzag':
        return original(self, *args, **kwargs)
    from mcore_bridge.model.modules import mtp_layer as upstream

    torch, roll_tensor, packed = upstream.torch, upstream.roll_tensor, kwargs.get('packed_seq_params')

    def roll_embeddings(tensor: Any, **options: Any) -> Any:
        if not torch.is_tensor(tensor) or not tensor.requires_grad:
            return roll_tensor(tensor, **options)
        return mtp.shift_left(tensor.movedim(-1, 0), packed, self.cp_group).movedim(0, -1), None

    def roll_positions(tensor: Any, shifts: int, dims: int) -> Any:
        if len(tensor) != kwargs['input_ids'].shape[-1]:  # not sharded
            return torch.roll(tensor, shifts, dims)
        for _ in range(-shifts):
            tensor = mtp.shift_left(tensor, packed, self.cp_group)
        return tensor

    with swapped(upstream, roll_tensor=roll_embeddings, torch=Overlay(torch, roll=roll_positions)):
        return original(self, *args, **kwargs)
