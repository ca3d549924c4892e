"""The attention problem that one rank of a job solves."""

from dataclasses import dataclass

from swift_guard.upstream import Config


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: str = 'bfloat16'
    packed: bool = True
    dropout: float = 0.0
    window: int = -1  # earlier tokens that a query sees; -1 is all of them

    @classmethod
    def of(cls, config: Config, packed: bool) -> 'Geometry':
        """From Megatron's model config."""
        tp = config.tensor_model_parallel_size
        heads = config.num_attention_heads // tp
        if config.multi_latent_attention:
            key_size = config.qk_head_dim + config.qk_pos_emb_head_dim
            # mcore-bridge pads the values of packed input to the size of the keys.
            kv_heads, sizes = heads, (key_size, key_size if packed else config.v_head_dim)
        else:
            kv_heads, sizes = max(1, config.num_query_groups // tp), (config.kv_channels, config.kv_channels)
        dtype = str(config.params_dtype).removeprefix('torch.')
        window = config.window_size[0] if config.window_size else -1
        return cls(heads, kv_heads, *sizes, dtype, packed, config.attention_dropout, window)
