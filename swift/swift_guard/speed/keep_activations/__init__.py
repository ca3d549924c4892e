"""Decide which layers of a micro-batch keep their activations. `patch_keep_activations.py` applies the decision.

A segment is what upstream recomputes in one piece: one layer, or `--recompute_num_layers` layers with the method
`uniform`. A pass is one micro-batch's way through one model chunk, from its forward pass until its backward pass.

    keeper.py     shares the budget among the passes in flight, and decides for each segment. Start reading here
    budgets.py    how much memory may be spent: a given size, or what the device or the host leaves free
    segments.py   a segment's memory, predicted from earlier measurements and measured again where necessary
    bounds.py     an upper bound for a new micro-batch, from measurements on other micro-batches
    shapes.py     the sizes of a micro-batch on which its memory depends
    graph.py      finds the tensors that autograd has saved
    allocator.py  reads the counters of the device's allocator
    peers.py      lets the ranks that share a layer's collectives agree, on the host
    starting.py   agrees with all ranks on whether to keep anything, and chooses the budget
    limits.py     which jobs must recompute as they do without the setting
    restarts.py   how much less an automatic restart spends after an out-of-memory failure
"""
