"""router-bias-precision: keep the loaded bias of a MoE router in fp32, in a bf16 or fp16 job.

Upstream: a router's bias is an fp32 buffer, as it is in transformers. ms-swift loads the weights, and then `wrap_model`
casts the entire model to 16 bits. The router casts its bias back to fp32 before it first uses it.

Problem: the bias has been rounded by then. In bf16, a bias of 4 is rounded to a multiple of 0.03, which is as much as
30 updates. The model chooses other experts than the checkpoint does, and than the reference model in DPO, which is
not cast. Even a frozen router is saved with a changed bias.

Fix: put the fp32 values back after the cast.
"""

from collections.abc import Iterator

from swift_guard.patching import Patch, events
from swift_guard.upstream import torch

PATCH = Patch(
    group='results',
    fault='A bf16 or fp16 job rounds the fp32 bias of each MoE router after loading it. So models such as DeepSeek-V3 '
    'and GLM-4.5 choose other experts than their checkpoint does.',
    retire_when="Megatron's cast to 16 bits leaves the routers' biases alone.",
    changes_numbers='The choice of experts in bf16 and fp16, in models whose routers have a bias.',
    fault_in={'swift.megatron.utils.megatron_lm_utils': 'wrap_model'},
)

_BIASES = ('expert_bias', 'expert_bias_vl')  # the second is for image tokens


@PATCH.acts(events.BUILD.during)
def keep_biases_in_fp32(build: events.Build) -> Iterator[None]:
    loaded = []
    for model in build.models:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name in _BIASES and buffer.dtype == torch.float32:
                    loaded.append((module, name, buffer.detach()))
    yield
    for module, name, values in loaded:
        buffer = getattr(module, name)
        if buffer.dtype != torch.float32:
            buffer.data = values.to(buffer.device)
