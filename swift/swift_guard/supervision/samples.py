"""Keep in the shared state which samples a rank is training on."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_guard.patching import events
from swift_guard.run import phases
from swift_guard.supervision import rank_monitor
from swift_guard.upstream import Tokenizer, np

MAX_MICRO_BATCHES, MAX_ROWS, MAX_ANSWERS, ANSWER_TOKENS = 8, 16, 4, 32

MAX_DRAWN_AHEAD = 10_000  # micro-batches. The queue of a loader that only a plugin reads is never emptied

_this_step: deque[str] = deque(maxlen=MAX_MICRO_BATCHES)
newest_rows: list[int] = []  # of the micro-batch that was loaded last


class RememberingSampler:
    """Stands in for a batch sampler. Data loader workers draw ahead of the trainer, so the drawn rows queue up here.

    A plugin that reads or sets an attribute of `loader.batch_sampler`, or checks its class, reaches the real sampler.
    """

    def __init__(self, sampler: Any) -> None:
        vars(self).update(_sampler=sampler, drawn=deque(maxlen=MAX_DRAWN_AHEAD))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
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


def newest() -> str:
    return _this_step[-1] if _this_step else ''


def show(*descriptions: str) -> None:
    """In place of all that was shown."""
    _this_step.clear()
    _this_step.extend(descriptions)
    if rank_monitor.shared:
        rank_monitor.shared.write('batch', '\n'.join(descriptions))
        rank_monitor.shared.beats += 1


def _rows(loader: object) -> str:
    global newest_rows
    drawn = getattr(getattr(loader, 'batch_sampler', None), 'drawn', None)
    newest_rows = drawn.popleft() if drawn else []
    evaluating = rank_monitor.shared and rank_monitor.shared.read('phase') == phases.EVALUATING
    if not newest_rows:
        return 'streamed rows'
    return f'rows {newest_rows[:MAX_ROWS]} of the {"validation" if evaluating else "prepared"} dataset'


def _answers(batch: object, tokenizer: Tokenizer) -> str:
    """Row numbers change with shuffling and packing. Text can be searched for."""
    labels: Any = batch.get('labels') if isinstance(batch, dict) else None
    if getattr(labels, 'ndim', 0) != 2 or labels.is_floating_point() or not labels.is_cpu:
        return ''
    tokens = labels.numpy().ravel()
    supervised = np.concatenate([[False], tokens >= 0, [False]])
    edges = np.flatnonzero(supervised[1:] != supervised[:-1]).reshape(-1, 2)[:MAX_ANSWERS]
    try:
        texts = [tokenizer.decode(tokens[start : min(end, start + ANSWER_TOKENS)].tolist()) for start, end in edges]
    except Exception:  # labels need not be tokens
        return ''
    return f', {tokens.size} tokens; answers begin {", ".join(map(repr, texts))}'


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
        """Return the batch sampler that a new data loader should use. A loader of streamed data has none."""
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
            show(*_this_step, f'  {_rows(draw.loader)}, which could not be loaded')
            raise
        tokenizer = draw.trainer.template.tokenizer
        if draw.result is not None:
            show(*_this_step, f'  {_rows(draw.loader)}{_answers(draw.result, tokenizer)}')
