"""internvl-adapter: save an adapter of InternVL under the names that PEFT uses.

Upstream: mcore-bridge renames InternVL's tensors to the names of its published checkpoints, such as `vision_tower` for
`model.vision_tower`. It does so for an adapter too.

Problem: PEFT does not rename the tensors of the vision tower and of the projector back. It loads the adapter without
their LoRA, so the served model is not the trained one.

Fix: leave out the renaming when an adapter is saved. The bridge loads an adapter under either set of names.
"""

from typing import Any

from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import Json, Original

_BRIDGE = 'mcore_bridge.bridge.gpt_bridge:GPTBridge'

PATCH = Patch(
    group='results',
    fault='PEFT loads a saved adapter of InternVL without the LoRA of the vision tower and of the projector.',
    retire_when='mcore-bridge saves an adapter of InternVL under the names of the loaded model.',
    versions=MCORE_BRIDGE,
    needs={_BRIDGE: 'model_type _is_saving _peft_format'},
)


@PATCH.wraps(f'{_BRIDGE}._convert_hf_state_dict')
def keep_names_of_loaded_model(original: Original[Json], self: Any, hf_state_dict: Json, to_mcore: bool) -> Json:
    saves_adapter = not to_mcore and self._is_saving and self._peft_format
    if saves_adapter and self.model_type == 'internvl':
        return dict(hf_state_dict)
    return original(self, hf_state_dict, to_mcore)
