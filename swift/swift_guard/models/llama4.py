"""Read from Llama 4's config what its attention layers do with long samples."""

from typing import NamedTuple

from swift_guard.models import described
from swift_guard.models.described import HfConfig
from swift_guard.upstream import Config, Tensor, torch


class Temperature(NamedTuple):
    """The growth of the queries with their position, in the layers without RoPE."""

    floor_scale: int  # the queries grow once in this many tokens
    attn_scale: float

    def factors(self, length: int, device: 'torch.device') -> Tensor:
        """Return the factor for each of `length` queries."""
        token_numbers = torch.arange(1, length + 1, device=device)
        steps = (token_numbers // self.floor_scale).float()
        return 1 + self.attn_scale * steps.log1p()


def chunk_size(text: HfConfig, layer_index: int) -> int | None:
    """Return the length of the chunks within which this layer attends, or None if it attends to all earlier tokens."""
    if described.family(text) != 'llama4':
        return None
    is_chunked = described.layers_of_type(text, 'chunked_attention')
    if not is_chunked or not is_chunked[layer_index]:
        return None
    size: int | None = text.attention_chunk_size
    return size


def temperature(text: HfConfig, layer_index: int) -> Temperature | None:
    """Return this layer's temperature, or None if it has none."""
    without_rope = described.layers_without_rope(text)
    if not without_rope or not without_rope[layer_index]:
        return None
    if not text.attn_temperature_tuning or not text.attn_scale:
        return None
    return Temperature(text.floor_scale, text.attn_scale)


def has_complete_samples(config: Config) -> bool:
    """Return whether each rank's attention sees all tokens of a sample, so that a token's index is its position."""
    return bool(config.context_parallel_size == 1)
