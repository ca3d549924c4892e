"""Distribute each step's samples over the data-parallel ranks and their micro-batches, by the samples' cost.

A balanced step trains on exactly the samples that unpatched ms-swift would use in that step, and computes the same
gradient up to rounding. Only the split into micro-batches changes, and with it their number. "Original" here means
the split that upstream's sampler makes. Every rank computes the same plan by itself, so a step needs no communication.

    run.py             creates the objects below for one trainer. Start reading here
    limits.py          the jobs that cannot be balanced, or whose results would differ
    stored_lengths.py  reads each sample's length from the prepared dataset
    stored_repeats.py  finds the prefixes that samples have in common, if the job shares prefixes
    repeats.py         counts the tokens that those prefixes save in a micro-batch
    padding.py         the padding that upstream's collator adds to those lengths
    sampler_order.py   asks upstream's sampler which samples each step has
    planner.py         chooses the fastest plan for a step that fits in memory
    assignment.py      the heuristics that propose such plans
    schedule.py        plans ahead in a thread, and serves as the data loader's batch sampler
    weights.py         reweights the losses that are a mean within a micro-batch

The cost model is in swift_guard/common/timing.py.
"""
