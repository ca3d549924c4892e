"""score-head-loading: load the saved head of a reward model or a classifier under tensor parallelism.

Upstream: mcore-bridge's `GPTBridge._split_tp` pads the rows of an output layer to a multiple of the TP size, so that a
vocabulary can be split evenly.

Problem: a classification head is not split. Every rank holds all of it, so the padded weight is too large, and loading
fails with an error such as "shape '[1, 32]' is invalid".

Fix: pad only the weights that are split.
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
def pad_only_split_weights(
    original: Original[T], self: object, hf_weight: Tensor, tp_dim: int | None, is_expert: bool, is_embedding: bool
) -> T:
    # Upstream uses `is_embedding` only to decide whether to pad. `tp_dim` is None for a weight that is not split.
    needs_padding = is_embedding and tp_dim is not None
    return original(self, hf_weight, tp_dim, is_expert, needs_padding)
