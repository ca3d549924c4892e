"""Model how many layers of a micro-batch keep their activations under SWIFT_GUARD_KEEP_ACTIVATIONS.

The job measures its memory. Here the estimate of `memory.py` stands in for those measurements.
"""

from swift_guard.preflight.planning import memory
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.speed.keep_activations.budgets import DEVICE_MARGIN
from swift_guard.upstream import Array, np

_SHARE_BESIDE_A_TOWER = 0.5  # the part of the free memory that `auto` spends on a pipeline stage with a vision tower
_ESTIMATED_LENGTHS = 32  # the free memory is estimated for this many sample lengths, and interpolated between them


class Keeping:
    """The kept activations of one job. The size is `options.keep_bytes`, and 0 means `auto`."""

    def __init__(self, stages: list[Stage], options: MemoryOptions, device_bytes: int, max_length: int) -> None:
        """The stages are set to the data's longest sample, and `max_length` is the longest that the flags allow."""
        self._stages = stages
        self._options = options
        self._limit_bytes = int(device_bytes * (1 - DEVICE_MARGIN))
        self._at_max_length = memory.with_sequence_length(stages, max_length)

        lengths = np.linspace(1, stages[0].args.seq_length, _ESTIMATED_LENGTHS).round().astype(int)
        by_length = [memory.with_sequence_length(stages, length) for length in lengths.tolist()]
        self._tokens_by_length = [_micro_batch_tokens(each[0]) for each in by_length]
        self._budgets_by_stage = []
        for index in range(len(stages)):
            self._budgets_by_stage.append([self._budget(each[index], index) for each in by_length])

    def kept_fraction(self, tokens: Array) -> Array:
        """Return the fraction of its recomputed layers that a micro-batch keeps, for each of these sizes."""
        fractions = []
        for index, stage in enumerate(self._stages):
            layer_count = max(len(memory.recomputed_layers(layers, stage.args)) for layers in stage.chunks)
            if not layer_count:  # a stage may hold only the embedding or the head
                continue
            budget_bytes = np.interp(tokens, self._tokens_by_length, self._budgets_by_stage[index])
            needed_bytes = memory.bytes_to_keep_all_layers(stage, index) * tokens / _micro_batch_tokens(stage)
            kept_layers = np.floor(layer_count * budget_bytes / needed_bytes)
            fractions.append(kept_layers.clip(max=layer_count) / layer_count)
        return np.min(fractions, axis=0)  # the stage that keeps the least sets the pace of the pipeline

    def _budget(self, stage: Stage, index: int) -> float:
        """Return the bytes that a stage may keep while it runs a micro-batch of the length to which it is set."""
        if self._options.keep_bytes:
            return self._options.keep_bytes
        is_last = index == len(self._stages) - 1
        if is_last and len(stage.chunks) == 1:  # each micro-batch ends before the next one begins
            return memory.spare_bytes(stage, index, self._options, self._limit_bytes)

        # A longer micro-batch can arrive while activations are kept, so `auto` leaves room for the longest possible.
        spare_bytes = memory.spare_bytes(self._at_max_length[index], index, self._options, self._limit_bytes)
        if 'vision' in stage.other_parts:
            return spare_bytes * _SHARE_BESIDE_A_TOWER
        return spare_bytes


def _micro_batch_tokens(stage: Stage) -> float:
    """Return the tokens of a micro-batch at the stage's sample length, before context parallelism divides them."""
    return memory.tokens_per_micro_batch(stage.args) * stage.args.context_parallel_size
