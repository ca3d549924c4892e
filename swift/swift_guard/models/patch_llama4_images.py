"""llama4-images: train Llama 4 on images in fp16 or fp32.

Upstream: Llama 4's image processor always returns bf16 pixels, and `Llama4Vit` passes them to the vision tower as they
are. mcore-bridge's other towers cast their input.

Problem: in a job with another dtype, the first image raises "expected m1 and m2 to have the same dtype". The steps that
`swift-guard rehearse` compares run in fp32, so they fail for a bf16 job too.

Fix: cast the pixels to the tower's dtype.
"""

from typing import Any

from swift_guard.patching import Patch
from swift_guard.upstream import Original, Tensor

PATCH = Patch(
    group='crashes',
    fault='In fp16 or fp32, Llama 4 crashes on any image: "expected m1 and m2 to have the same dtype".',
    retire_when="mcore-bridge casts Llama 4's pixels to the dtype of the vision tower.",
    needs={'mcore_bridge.model.mm_gpts.llama4:Llama4Vit': 'vision_model'},
)


@PATCH.wraps('mcore_bridge.model.mm_gpts.llama4:Llama4Vit.get_inputs_embeds')
def cast_pixels(original: Original[Tensor], self: Any, inputs_embeds: Tensor, **kwargs: Any) -> Tensor:
    if kwargs.get('pixel_values') is not None:
        kwargs['pixel_values'] = kwargs['pixel_values'].to(self.vision_model.dtype)
    return original(self, inputs_embeds, **kwargs)
