"""Build a layer's fused expert tensors, as a checkpoint stores them, with one copy of each expert."""

from dataclasses import dataclass, field

from swift_guard.speed import host_buffers
from swift_guard.upstream import Tensor, Tensors, torch

# The bridge's methods that bring a weight from all ranks to one. A plugin in one of them expects upstream's copies.
GATHERING_METHODS = (
    '_get_weight',
    '_all_gather_tp',
    '_broadcast_ep_pp',
    '_chunked_all_gather_tp',
    '_chunked_broadcast_pp',
)
# Megatron's name for an expert's parameter -> the checkpoint's name for that parameter of all experts.
FUSED_NAMES = {
    'linear_fc1.weight': 'gate_up_proj',
    'linear_fc1.bias': 'gate_up_proj_bias',
    'linear_fc2.weight': 'down_proj',
    'linear_fc2.bias': 'down_proj_bias',
}


@dataclass
class JoinedExperts:
    """The fused tensors of one layer. Add the parts of the expert ranks in the order of those ranks."""

    experts: int  # in the entire layer
    device: 'str | torch.device | None'  # for the fused tensors, or None for the device of the parts
    transposed: bool  # the checkpoint has [expert, in, out]. Megatron has [expert, out, in]
    interleaved: bool  # gate and up alternate in the checkpoint. Megatron has all of the gate first
    tensors: Tensors = field(default_factory=dict)  # in the bridge's order, which decides each tensor's shard
    _experts_added: dict[str, int] = field(default_factory=dict)

    def add(self, megatron_name: str, part: Tensor, scales: Tensor | None) -> None:
        """Copy one expert rank's part of a parameter to its place. An FP8 parameter also has scales."""
        name = FUSED_NAMES[megatron_name]
        self._copy(name, part, interleave=self.interleaved and name.startswith('gate_up'))
        if scales is not None:
            self._copy(f'{name}_scale_inv', scales, interleave=False)

    def _copy(self, name: str, part: Tensor, interleave: bool) -> None:
        if self.transposed and part.ndim == 3:
            part = part.mT
        if name not in self.tensors:
            self.tensors[name] = self._allocate(like=part)
        first = self._experts_added.get(name, 0)
        self._experts_added[name] = first + len(part)
        place = self.tensors[name][first : first + len(part)]

        if interleave:
            place = place.unflatten(-1, (-1, 2))
            part = part.unflatten(-1, (2, -1)).mT
        if part.is_contiguous():
            place.copy_(part)
            return
        # A device rearranges the values in a temporary tensor. With one expert at a time, that tensor stays small.
        for place_of_expert, expert in zip(place, part, strict=True):
            place_of_expert.copy_(expert)

    def _allocate(self, like: Tensor) -> Tensor:
        """Return an uninitialised tensor for all experts, of which `like` has some."""
        shape = (self.experts, *like.shape[1:])
        return host_buffers.in_place_of(like.new_empty(shape, device=self.device or like.device))
