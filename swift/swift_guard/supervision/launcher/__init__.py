"""The `megatron` command: checking its usage, running its ranks and clearing up after them."""
