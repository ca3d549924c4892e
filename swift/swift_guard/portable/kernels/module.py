"""Define the base class that lets portable layers and Transformer Engine's layers load each other's checkpoints."""

import torch


class CheckpointCompatibleModule(torch.nn.Module):
    """A module whose state dict has the `_extra_state` entry that Transformer Engine's layers save and expect."""

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        """Ignore the entry. It holds only FP8 scales, which the portable kernels do not use."""
