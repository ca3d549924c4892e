"""Precompute the log-probabilities of DPO's reference model. SWIFT_GUARD_PRECOMPUTE_REFERENCE=1 turns this on.

    precompute.py        runs the reference over the data, on all ranks. Start reading at `fill_table`
    stored_reference.py  computes the keys of pairs and of references, and reads and writes the table's file
    limits.py            tells in which jobs the reference is not precomputed

The first two files import torch, so the patch imports them only inside its functions.
"""
