"""Chunked cross-entropy: the language-model loss without the full logits. SWIFT_GUARD_LEAN_HEAD=1 turns it on.

    cross_entropy.py     the loss and its gradient, in plain PyTorch. Start reading here
    deferred_logits.py   connects that loss to Megatron's output layer, to tensor parallelism and to MTP
    limits.py            tells from the flags whether the option acts in a job

The first two files import torch, so the patch imports them only when training begins.
"""
