"""recompute-padding: keep pad tokens out of the routers' statistics with `--recompute_method block`.

Upstream: mcore-bridge's `TransformerBlock._checkpointed_forward` recomputes the first `--recompute_num_layers` layers,
and calls the other layers directly. It passes the batch's padding mask only to the recomputed layers.

Problem: in the other layers, the routers count pad tokens in the load-balancing loss, in the z-loss and in the update
of their bias. So a flag that should only save memory changes the gradient.

Fix: while that method runs, give the mask to each layer that is called without one. The blocks of single models, such
as Qwen3-VL's, inherit the method. The MTP layer has its own, which passes the mask on.
"""

from typing import Any

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Model, Original, T

_BLOCK = 'mcore_bridge.model.modules.transformer_block:TransformerBlock'

PATCH = Patch(
    group='results',
    fault='With `--recompute_method block` and padded batches, the MoE layers that are not recomputed count pad tokens '
    "in the load-balancing loss, in the z-loss and in the update of the router's bias.",
    retire_when='mcore-bridge passes the padding mask to the layers that it does not recompute.',
    changes_numbers="A MoE model's auxiliary losses and router biases, with `--recompute_method block` and padding.",
    fault_in={_BLOCK: '_checkpointed_forward'},
    swaps={_BLOCK: '_layer_forward'},
)


@PATCH.wraps(f'{_BLOCK}._checkpointed_forward')
def pass_mask_to_every_layer(original: Original[T], self: Model, *args: object, **kwargs: Any) -> T:
    padding_mask = kwargs.get('padding_mask')
    if padding_mask is None or self.config.recompute_method != 'block':
        return original(self, *args, **kwargs)

    layer_forward = self._layer_forward

    def layer_forward_with_mask(*layer_args: object, **layer_kwargs: object) -> object:
        if layer_kwargs.get('padding_mask') is None:
            layer_kwargs['padding_mask'] = padding_mask
        return layer_forward(*layer_args, **layer_kwargs)

    # The recomputation in the backward pass comes after this block, but those layers have the mask already.
    with swapped(self, _layer_forward=layer_forward_with_mask):
        return original(self, *args, **kwargs)
