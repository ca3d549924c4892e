"""Transformer Engine's and fla's interfaces in plain PyTorch, for any device."""
