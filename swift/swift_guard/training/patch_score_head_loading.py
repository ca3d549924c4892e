"""Load the saved head of a reward model or a classifier under tensor parallelism.

mcore-bridge pads the head's rows to a multiple of the TP size, as it does for a vocabulary. But every rank holds the
whole head, so the padded weight does not fit: "shape '[1, 32]' is invalid". We pad only weights that are split.
"""

from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import Original, T, Tensor

PATCH = Patch(
    group='crashes',
    fault='The saved head of a reward model or a classifier cannot be loaded under tensor parallelism.',
    retire_when='mcore-bridge does not pad the head like a vocabulary.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('mcore_bridge.bridge.gpt_bridge:GPTBridge._split_tp')
def pad_only_what_is_split(
    original: Original[T], self: object, hf_weight: Tensor, tp_dim: int | None, is_expert: bool, is_embedding: bool
) -> T:
    return original(self, hf_weight, tp_dim, is_expert, is_embedding and tp_dim is not None)
