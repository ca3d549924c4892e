"""Describe the attention that one rank of a job computes, so that the probe can test the same kernel."""

from dataclasses import dataclass

from swift_guard.upstream import Config

NO_WINDOW = -1  # Transformer Engine's value for attention without a sliding window


@dataclass(frozen=True)
class Geometry:
    """The sizes and options that decide which kernel runs. The field names are keys in swift_guard.json."""

    heads: int  # query heads per tensor-parallel rank
    kv_heads: int  # key and value heads per tensor-parallel rank
    key_size: int  # elements in one query or key head
    value_size: int  # elements in one value head
    dtype: str = 'bfloat16'
    packed: bool = True  # whether sequences are packed into one row (--padding_free true), and not padded
    dropout: float = 0.0
    window: int = NO_WINDOW  # how many earlier tokens a query attends to

    @classmethod
    def from_config(cls, config: Config, packed: bool) -> 'Geometry':
        """Return the geometry of one rank, given Megatron's model config."""
        tp_size = config.tensor_model_parallel_size
        heads = config.num_attention_heads // tp_size

        if config.multi_latent_attention:
            kv_heads = heads
            key_size = config.qk_head_dim + config.qk_pos_emb_head_dim
            # For packed input, mcore-bridge pads the values to the size of the keys.
            value_size = key_size if packed else config.v_head_dim
        else:
            kv_heads = max(1, config.num_query_groups // tp_size)
            key_size = config.kv_channels
            value_size = config.kv_channels

        window = NO_WINDOW
        if config.window_size:
            window = config.window_size[0]  # the pair is (earlier tokens, later tokens)

        return cls(
            heads=heads,
            kv_heads=kv_heads,
            key_size=key_size,
            value_size=value_size,
            dtype=str(config.params_dtype).removeprefix('torch.'),
            packed=packed,
            dropout=config.attention_dropout,
            window=window,
        )
