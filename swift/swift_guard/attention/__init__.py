"""The flash-attention guard: see docs/flash-attention.md."""
