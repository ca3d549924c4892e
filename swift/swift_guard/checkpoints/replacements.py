"""Work out which samples an uninterrupted run would put in the place of those that fail to encode.

Upstream's lazy dataset takes replacements from a shuffled list, `_idx_list`, and `_idx` is its position there. Each
loader worker has its own copy of that position. The positions follow from the order of the samples and from which
samples fail. So a checkpoint stores only the failed samples, and a resume replays the order without encoding anything.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from swift_guard.upstream import Dataset, T, torch


class Replacements:
    """The failed samples of a lazy dataset and each worker's position, in memory that the workers share."""

    def __init__(self, dataset: Dataset, workers: int, *, workers_persist: bool) -> None:
        self.dataset_length = len(dataset)
        self._has_workers = workers > 0
        self._restarts_each_epoch = self._has_workers and not workers_persist
        self._first_position = dataset._idx
        self._failed = torch.zeros(len(dataset), dtype=torch.bool, device='cpu')
        # A resumed run's workers use these positions, one per worker of the uninterrupted run.
        self._positions = torch.full((max(1, workers),), self._first_position, device='cpu')
        # Batches go to the workers in turn. A resume within an epoch starts that turn again, which shifts it by this.
        self._shift = torch.zeros((), dtype=torch.int64, device='cpu')
        self._is_resumed = False
        self._passes = 0
        if self._has_workers:
            for tensor in (self._failed, self._positions, self._shift):
                tensor.share_memory_()

    def failed_samples(self) -> list[int]:
        return self._failed.nonzero().flatten().tolist()

    def fetch(self, get_item: Callable[[], T], dataset: Dataset, index: int) -> T:
        """Run upstream's fetch of one sample from the right position, and note the samples that fail in it."""
        worker = torch.utils.data.get_worker_info()
        slot = None
        if self._is_resumed and worker is not None:
            slot = (worker.id + int(self._shift)) % len(self._positions)
            dataset._idx = int(self._positions[slot])

        start = dataset._idx
        sample = get_item()
        tried = (dataset._idx - start) % len(dataset)
        if not tried:
            return sample

        self._failed[index] = True
        for offset in range(tried - 1):  # The last one that was tried is the replacement.
            self._failed[dataset._idx_list[(start + offset) % len(dataset)]] = True
        if slot is not None:
            self._positions[slot] = dataset._idx
        return sample

    def resume(self, dataset: Dataset, sampler: Any, failed_samples: list[int]) -> None:
        """Move the positions to where the batches that `sampler` has consumed had left them."""
        self._failed[failed_samples] = True
        failed = set(failed_samples)
        order = dataset._idx_list
        positions = self._positions.tolist()

        remaining = sampler.consumed_samples // sampler.micro_batch_times_data_parallel_size
        replay = copy.copy(sampler)
        replay.consumed_samples = 0
        while True:
            if self._restarts_each_epoch:
                positions = [self._first_position] * len(positions)
            batches = iter(replay)
            done_in_epoch = 0
            for batch in itertools.islice(batches, remaining):
                slot = done_in_epoch % len(positions)
                for index in batch:
                    if index in failed:
                        positions[slot] = _after_next_usable(positions[slot], order, failed)
                done_in_epoch += 1
            remaining -= done_in_epoch
            is_within_epoch = next(batches, None) is not None
            if is_within_epoch or not done_in_epoch:
                break

        self._positions.copy_(torch.tensor(positions))
        self._shift.fill_(done_in_epoch)
        self._is_resumed = True
        if not self._has_workers:
            dataset._idx = positions[0]

    def start_pass(self) -> None:
        """Note that the data loader starts a pass. From the second on, the passes are the uninterrupted run's."""
        if not self._is_resumed:
            return
        self._passes += 1
        if self._passes > 1:
            self._shift.zero_()
            if self._restarts_each_epoch:
                self._positions.fill_(self._first_position)


def _after_next_usable(position: int, order: list[int], failed: set[int]) -> int:
    """Return the position that follows the first sample from `position` on that has not failed."""
    for offset in range(len(order)):
        if order[(position + offset) % len(order)] not in failed:
            return (position + offset + 1) % len(order)
    return position
