"""`swift-guard plan`: check a job's flags and estimate its memory, without weights or an accelerator.

Each pipeline stage is built by the trainer of ms-swift on the meta device, so the flags go through upstream's own
checks. The memory estimate starts from the tensors of that build. Start reading at `plan.py`.

    plan.py          Runs the steps below, and puts the report together.
    pitfalls.py      Warns of flags that ms-swift accepts but that are probably a mistake.
    lengths.py       Reads local data, to count its rows and measure their lengths.
    dry_run.py       Builds a job's stages on the meta device.
    remedies.py      For a job that is refused, searches for the smallest change of flags that is accepted.
    inventory.py     Counts the bytes that one rank of a built stage holds.
    memory.py        Adds activations, logits and runtime overhead, to get a rank's peak memory.
    alternatives.py  Searches for similar layouts that fit in memory, and for memory savings that are not needed.

These files model the job's speed:

    gains.py            Compares the job's time with and without each speed option.
    obstacles.py        Finds out why a speed option cannot act in a built stage.
    option_states.py    Tells which options act with the job's settings, and which with SWIFT_GUARD_FAST=1.
    simulation.py       Forms steps and micro-batches from the measured samples, and counts their tokens.
    work.py             Turns those counts into work and time.
    keeping.py          Models how many layers keep their activations in the spare memory.
    pipeline_split.py   Suggests an uneven split of the layers, if the output layer slows the last stage.
"""
