"""Make training steps faster, and make them need less memory. The user's guide is docs/performance.md.

Five patches change the rounding of a step or use more memory, so each is off until its setting is on. Start reading at
the patch file, which leads to the logic in a subpackage:
    patch_balance.py               SWIFT_GUARD_BALANCE: distribute each step's samples by their cost
    patch_lean_head.py             SWIFT_GUARD_LEAN_HEAD: compute the loss with chunked cross-entropy
    patch_precompute_reference.py  SWIFT_GUARD_PRECOMPUTE_REFERENCE: run DPO's reference model once, before training
    patch_share_prefix.py          SWIFT_GUARD_SHARE_PREFIX: compute a micro-batch's common prefixes once
    patch_keep_activations.py      SWIFT_GUARD_KEEP_ACTIVATIONS: recompute only the layers that do not fit in memory

SWIFT_GUARD_FAST=1 turns on each of these settings. An option then stays off where it could stop a job or slow it down.

Six patches leave the gradients and the weights the same, bit for bit, and need no setting:
    patch_attention_recompute.py   runs flash attention once, where recomputing it saves no memory
    patch_boundary_syncs.py        lets layers read the boundaries of packed sequences without a device sync
    patch_dpo_syncs.py             removes DPO's device syncs, and its all-reduce per micro-batch
    patch_gc_freeze.py             keeps Python's garbage collector from scanning long-lived objects
    patch_mask_on_device.py        builds the dense attention mask on the device, not in the data loader
    patch_offload_threads.py       gives the offloaded optimizer more than one CPU thread

Three patches make a save faster, write the same bytes, and need no setting:
    patch_expert_join.py           copies each expert once, into the tensor that is saved
    patch_host_copies.py           copies weights to the host only on the rank that writes them
    patch_save_threads.py          gives the save's copies more than one CPU thread
"""
