import torch


class CheckpointCompatibleModule(torch.nn.Module):
    """Has the `_extra_state` entry that Transformer Engine saves, so that checkpoints move both ways."""

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        """The entry holds only FP8 scales, which are of no use here."""
