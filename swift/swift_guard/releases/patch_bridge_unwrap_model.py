"""bridge-unwrap-model: restore the `unwrap_model` that ms-swift imports from mcore-bridge.

Upstream: ms-swift 4.6's `megatron_lm_utils` imports `unwrap_model` from mcore-bridge.

Problem: mcore-bridge 1.8 has removed the function, because megatron-core has its own. `import swift.megatron` fails
with "cannot import name 'unwrap_model'".

Fix: export megatron-core's function from mcore-bridge under the old name.
"""

from swift_guard.patching import Patch, Versions

PATCH = Patch(
    group='core',
    fault='With mcore-bridge 1.8, ms-swift 4.6 cannot be imported: "cannot import name \'unwrap_model\'".',
    retire_when='ms-swift imports the function from megatron-core.',
    versions=Versions('mcore-bridge', '1.8'),
    restores={'mcore_bridge': 'unwrap_model'},
    swaps={'mcore_bridge': 'unwrap_model?'},
    needs={'mcore_bridge': 'ModelConfig', 'megatron.core.utils': 'unwrap_model'},
)


@PATCH.before_import('swift.megatron.utils.megatron_lm_utils')
def restore_unwrap_model() -> None:
    """Add `unwrap_model` to mcore-bridge just before ms-swift imports it from there."""
    import mcore_bridge
    from megatron.core.utils import unwrap_model

    mcore_bridge.unwrap_model = unwrap_model
