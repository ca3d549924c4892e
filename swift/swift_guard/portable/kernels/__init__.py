"""Implement the interfaces of Transformer Engine and fla in plain PyTorch, for any device.

The public classes, functions and parameters have those libraries' names, because upstream calls them by these names.
Some parameters are accepted only for that reason, and are not used.

    linear.py              Tensor-parallel linear layers. Start reading here.
    experts.py             The matrix products of a MoE layer's experts.
    permutation.py         Sorting tokens by expert, and merging them again.
    norm.py                LayerNorm and RMSNorm.
    attention.py           Softmax attention, for padded and for packed batches.
    context_parallel.py    The order of tokens under context parallelism.
    gated_delta.py         The linear attention of Qwen3.5.
    optimizers.py          Adam, and the helpers for the gradient norm.
    module.py              The base class that keeps checkpoints compatible with Transformer Engine.
"""
