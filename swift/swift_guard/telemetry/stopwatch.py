"""Split a step's time by what the device was doing. Marks are device events, which are read once they have passed."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from swift_guard.device import device_module, device_type
from swift_guard.log import warn_once
from swift_guard.upstream import Model

WAITING = 'waiting'  # for other stages and replicas
DATA, BACKWARD = 'data', 'backward'
# A forward pass, from the outside in. Only the first and the last hold no collective.
AROUND, ENDS, LAYERS, KERNEL = 'around', 'ends', 'layers', 'kernel'


class _HostEvent:
    def __init__(self, enable_timing: bool) -> None:
        self.time = 0.0

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: '_HostEvent') -> float:
        return 1000 * (later.time - self.time)


class Stopwatch:
    def __init__(self, from_torch: Callable[..., None]) -> None:
        """The modules' hooks call `from_torch(method, *arguments)`, which must not raise."""
        self._from_torch = from_torch
        self._event = _HostEvent if device_type() == 'cpu' else device_module().Event
        self._doing: list[str] = []  # innermost last, and empty between steps
        self._marks: list[tuple[str, Any]] = []
        self._hooks: list[Any] = []

    def _mark(self) -> None:
        (event := self._event(enable_timing=True)).record()
        self._marks.append((self._doing[-1], event))

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Count the block towards this part of the step. Between steps, nothing is counted."""
        depth = len(self._doing)
        if not depth:
            yield
            return
        self._doing.append(part)
        self._mark()
        yield
        del self._doing[depth:]
        self._mark()

    def enter_module(self, part: str, within: str) -> None:
        if self._doing[-1:] == [within]:  # not in a recomputation or an evaluation
            self._doing.append(part)
            self._mark()

    def leave_module(self, part: str) -> None:
        if self._doing[-1:] == [part]:
            self._doing.pop()
            self._mark()

    def _time_the_calls(self, module: Model, part: str, within: str) -> None:
        before = module.register_forward_pre_hook(lambda *_: self._from_torch(self.enter_module, part, within))
        after = module.register_forward_hook(lambda *_: self._from_torch(self.leave_module, part))
        self._hooks += [before, after]

    def watch(self, models: list[Model]) -> None:
        for model in models:
            self._time_the_calls(model, ENDS, AROUND)
            if decoder := getattr(getattr(model, 'language_model', model), 'decoder', None):
                self._time_the_calls(decoder, LAYERS, ENDS)
                kernels = (module for name, module in decoder.named_modules() if name.endswith('.core_attention'))
                for kernel in itertools.islice(kernels, 1):
                    self._time_the_calls(kernel, KERNEL, LAYERS)

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def begin_step(self) -> None:
        self._doing, self._marks = [WAITING], []

    def end_step(self) -> dict[str, float]:
        """Seconds by part. The step has read its gradient norm by now. Empty if the device is behind all the same."""
        self._doing, seconds = [], defaultdict[str, float](float)
        try:
            if self._marks and self._marks[-1][1].query():
                for (part, start), (_, end) in itertools.pairwise(self._marks):
                    seconds[part] += start.elapsed_time(end) / 1000
        except RuntimeError as error:
            warn_once(f'Slow ranks cannot be found, as this device does not time its events: {error}')
            return {}
        return seconds
