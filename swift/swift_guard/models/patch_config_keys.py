"""config-keys: give Megatron the keys of a checkpoint's config that mcore-bridge does not pass on.

Upstream: `hf_to_mcore_config` translates a fixed list of keys, and assumes the published model's value for the rest.

Problem: with another value, Megatron builds another model than transformers does. Sliding windows, `hidden_act`,
`swiglu_limit`, Llama 4's `no_rope_layers` and the length at which LongRoPE switches are ignored with no message. Dense
layers among the MoE layers, and linear attention in other layers than usual, crash while the weights are loaded. A
Qwen3-VL-MoE or Qwen2.5-Omni whose config transformers has saved gets its embedding in place of its `lm_head`.

Fix: add the values that missed_keys.py derives, before ms-swift applies the job's flags to them.
"""

from swift_guard import device
from swift_guard.models import described, missed_keys
from swift_guard.models.described import HfConfig
from swift_guard.patching import MCORE_BRIDGE, Patch, swapped
from swift_guard.upstream import Arguments, Config, Json, Original, swift

_MODULE = 'swift.megatron.model.utils'

PATCH = Patch(
    group='results',
    fault="Megatron ignores a config's sliding windows, `hidden_act`, `swiglu_limit`, `no_rope_layers` and LongRoPE's "
    'original length. It cannot load a model whose config moves the MoE layers or the linear-attention layers. '
    'It drops the `lm_head` of a Qwen3-VL-MoE or Qwen2.5-Omni whose config transformers has saved.',
    retire_when='mcore-bridge passes these keys on to Megatron.',
    changes_numbers='The loss and the gradients of a model whose config sets one of the keys that Megatron ignores.',
    versions=MCORE_BRIDGE,
    fault_in={'mcore_bridge.config.parser': 'hf_to_mcore_config'},
    swaps={_MODULE: 'hf_to_mcore_config'},
    calls={f'{_MODULE}:get_mcore_model_config': 'hf_to_mcore_config'},
)


@PATCH.wraps(f'{_MODULE}:get_mcore_model_config')
def add_missed_keys(original: Original[Config], args: Arguments, hf_config: HfConfig) -> Config:
    module = swift.megatron.model.utils
    translate = module.hf_to_mcore_config

    def translate_all_keys(hf_config: HfConfig) -> Json:
        values: Json = translate(hf_config)
        missed_keys.complete(values, hf_config)
        missed_keys.untie_head(values, hf_config, args.mcore_model)
        if _can_use_windows(args):
            missed_keys.set_windows(values, hf_config, described.longest_sample(args))
        return values

    with swapped(module, hf_to_mcore_config=translate_all_keys):
        return original(args, hf_config)


def _can_use_windows(args: Arguments) -> bool:
    """Return whether the attention kernels are known to apply a window. If not, `model-config` warns."""
    # Transformer Engine refuses a window in its default form of context parallelism.
    return args.context_parallel_size == 1 and device.device_type() != 'npu'
