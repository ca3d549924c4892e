"""Give mcore-bridge back the `unwrap_model` that ms-swift imports from it.

mcore-bridge 1.8 has removed the function, because megatron-core has its own. ms-swift 4.6 still imports it from the
bridge, so `import swift.megatron` fails. We export megatron-core's function under the old name.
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
def export_it_again() -> None:
    import mcore_bridge
    from megatron.core.utils import unwrap_model

    mcore_bridge.unwrap_model = unwrap_model
