from collections.abc import Callable
from typing import Any

from swift_guard.parallel import mtp
from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped
from swift_guard.patching.versions import MCORE_BRIDGE

PATCH = Patch(
    'mtp-context-parallel',
    fault="Under context parallelism the MTP loss is weighed by each shard's own tokens, so a token's weight depends "
    'on where the sequence is cut, and a shard without an answer dilutes the rest.',
    retire_when='mcore-bridge counts the tokens of all shards.',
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
