"""Compute a prefix once if several sequences of a micro-batch begin with it. SWIFT_GUARD_SHARE_PREFIX=1 turns it on.

    layout.py       moves tensors between all packed tokens and the distinct tokens. Start reading here
    admission.py    decides whether a job may share prefixes
    self_check.py   compares each layer with and without sharing, before the first step

`common/prefixes.py` finds the repeated tokens, and `common/shareable_layers.py` lists the layers that are safe.
"""
