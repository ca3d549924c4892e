"""Record which samples this rank is training on, so that a failure report can name them.

Each micro-batch of the current step gets one line in the shared memory, such as:

    rows [5, 7] of the prepared dataset, 212 tokens; responses begin with 'Paris is', 'The sum is'
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_guard.common import run_state
from swift_guard.patching import events
from swift_guard.run import phases
from swift_guard.supervision import rank_monitor
from swift_guard.upstream import Tokenizer, np, torch

# How much a report shows.
MAX_MICRO_BATCHES = 8
MAX_ROWS_PER_MICRO_BATCH = 16
MAX_RESPONSES_PER_MICRO_BATCH = 4
MAX_TOKENS_PER_RESPONSE = 32

# Micro-batches. If only a plugin reads a loader, nothing ever empties that loader's queue.
MAX_DRAWN_AHEAD = 10_000

_descriptions: deque[str] = deque(maxlen=MAX_MICRO_BATCHES)  # of the current step's micro-batches, newest last
newest_rows: list[int] = []  # the dataset indices of the micro-batch that was loaded last


class RememberingSampler:
    """A proxy for a batch sampler that remembers the rows of each micro-batch.

    A data loader with workers draws from its sampler ahead of the trainer. So the rows wait in the queue `drawn` until
    their micro-batch reaches the trainer.

    A plugin that reads or sets an attribute of `loader.batch_sampler`, or checks its class, reaches the real sampler.
    """

    def __init__(self, sampler: Any) -> None:
        # An ordinary assignment would go through `__setattr__` to the real sampler.
        vars(self).update(_sampler=sampler, drawn=deque(maxlen=MAX_DRAWN_AHEAD))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        # `self._sampler` would call this method again, without end, on an instance that is not yet initialized.
        return getattr(object.__getattribute__(self, '_sampler'), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._sampler, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return RememberingSampler, (self._sampler,)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self.drawn.clear()  # an earlier pass over the loader may have been abandoned
        for rows in self._sampler:
            self.drawn.append(rows)
            yield rows


@dataclass(frozen=True)
class Recorder:
    """Records the samples on behalf of one patch.

    Both `watchdog` and `nan-origin` need the samples, and each must work without the other. If both recorded them,
    every micro-batch would be listed twice. So one patch's recorder is active only while a watchdog runs, and the other
    patch's recorder only while none runs.
    """

    active_with_watchdog: bool

    def _is_active(self) -> bool:
        has_watchdog = rank_monitor.shared is not None
        return has_watchdog == self.active_with_watchdog

    def wrap_sampler(self, batch_sampler: object) -> object:
        """Return a RememberingSampler around `batch_sampler` if this recorder is active, and else `batch_sampler`."""
        if batch_sampler is None or not self._is_active():
            return batch_sampler
        return RememberingSampler(batch_sampler)

    def record_draw(self, draw: events.Draw) -> Iterator[None]:
        """Observe a data loader as it yields one micro-batch. An observer of the DRAW event yields from this."""
        if not self._is_active():
            yield
            return

        try:
            yield
        except Exception:
            rows = _take_next_rows(draw.loader)
            publish([*_descriptions, f'  {rows}, which could not be loaded'])
            raise

        tokenizer = draw.trainer.template.tokenizer
        if draw.result is not None:
            rows = _take_next_rows(draw.loader)
            responses = _describe_responses(draw.result, tokenizer)
            publish([*_descriptions, f'  {rows}{responses}'])
            labels = _labels_of(draw.result)
            if torch.is_tensor(labels):
                run_state.note_on(labels).drawn_from = (newest_description(), newest_rows)


def _labels_of(batch: object) -> Any:
    return batch.get('labels') if isinstance(batch, dict) else None


def origin_of(batch: object) -> tuple[str, list[int]] | None:
    """Return the description and the rows of a micro-batch as the loader yielded it, or None if they are unknown."""
    return run_state.notes_of(_labels_of(batch)).drawn_from


def newest_description() -> str:
    """Return the description of the micro-batch that was loaded last, or ''."""
    return _descriptions[-1] if _descriptions else ''


def publish(descriptions: list[str]) -> None:
    """Replace the list of micro-batches that a failure report would show. This also counts as progress."""
    _descriptions.clear()
    _descriptions.extend(descriptions)
    if rank_monitor.shared:
        rank_monitor.shared.write('batch', '\n'.join(descriptions))
        rank_monitor.shared.progress_count += 1


def clear() -> None:
    """Forget the recorded micro-batches, because a new step, evaluation or save begins."""
    publish([])


def _take_next_rows(loader: object) -> str:
    """Move the next micro-batch's rows from the loader's queue to `newest_rows`, and return their description."""
    global newest_rows
    batch_sampler = getattr(loader, 'batch_sampler', None)
    drawn = getattr(batch_sampler, 'drawn', None)
    newest_rows = drawn.popleft() if drawn else []
    if not newest_rows:
        return 'streamed rows'

    dataset_name = 'prepared'
    if rank_monitor.shared and rank_monitor.shared.read('phase') == phases.EVALUATING:
        dataset_name = 'validation'
    return f'rows {newest_rows[:MAX_ROWS_PER_MICRO_BATCH]} of the {dataset_name} dataset'


def _describe_responses(batch: object, tokenizer: Tokenizer) -> str:
    """Return the token count and the first words of the batch's responses, or '' if the labels cannot be decoded.

    Row numbers change with shuffling and packing, but a user can search the dataset's files for the text.
    """
    labels = _labels_of(batch)
    # Labels that are already on the device are skipped, because reading them would be a device sync.
    if getattr(labels, 'ndim', 0) != 2 or labels.is_floating_point() or not labels.is_cpu:
        return ''

    # A response is a run of labels that are not negative. The padding gives each run both a start and an end.
    tokens = labels.numpy().ravel()
    is_supervised = np.concatenate([[False], tokens >= 0, [False]])
    boundaries = np.flatnonzero(is_supervised[1:] != is_supervised[:-1])
    response_spans = boundaries.reshape(-1, 2)[:MAX_RESPONSES_PER_MICRO_BATCH]

    quoted_texts = []
    for start, end in response_spans:
        first_tokens = tokens[start : min(end, start + MAX_TOKENS_PER_RESPONSE)]
        try:
            quoted_texts.append(repr(tokenizer.decode(first_tokens.tolist())))
        except Exception:  # labels need not be token ids
            return ''
    return f', {tokens.size} tokens; responses begin with {", ".join(quoted_texts)}'
