"""router-adapter: save and load an adapter that has LoRA on a router with a bias.

Upstream: in an adapter, `GPTBridge._set_state_dict` takes each tensor of a layer with LoRA for a weight, and looks for
its A and B matrices. The bridge also calls it for a router's bias, such as DeepSeek-V3's `e_score_correction_bias`.

Problem: a bias has no such matrices. With `--target_modules all-router`, the job trains until its first save, and
crashes there with "'NoneType' object has no attribute 'dtype'".

Fix: leave that bias out of the adapter, as upstream does for a router without LoRA.
"""

from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import BRIDGE, Model, Original

PATCH = Patch(
    group='crashes',
    fault="A job with LoRA on a router that has a bias, as in DeepSeek-V3, crashes in its first save: \"'NoneType' "
    "object has no attribute 'dtype'\".",
    retire_when="mcore-bridge looks for LoRA's matrices only for a weight.",
    versions=MCORE_BRIDGE,
    needs={BRIDGE: '_peft_format', 'mcore_bridge.tuners.lora': 'LoraParallelLinear'},
)


@PATCH.wraps(f'{BRIDGE}._set_state_dict')
def leave_out_the_bias_of_a_router(
    original: Original[None], self: Model, mg_module: Model | None, mg_key: str, *args: object, **kwargs: object
) -> None:
    from mcore_bridge.tuners.lora import LoraParallelLinear

    is_router_bias = mg_key.startswith('router.') and 'expert_bias' in mg_key
    if self._peft_format and is_router_bias and isinstance(getattr(mg_module, 'router', None), LoraParallelLinear):
        # The call is still needed, because the other pipeline stages wait in its collective. They pass None too.
        mg_module = None
    original(self, mg_module, mg_key, *args, **kwargs)
