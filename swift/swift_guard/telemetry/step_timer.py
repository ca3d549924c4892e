"""Split the time of a training step into parts, by what the device was working on.

A device event is recorded whenever the step moves from one part to another. The events are read only after the device
has passed them, so timing adds no device sync.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from swift_guard.device import device_module, device_type
from swift_guard.log import warn_once
from swift_guard.upstream import Model

# The parts of a step. Parts can be nested, and each moment counts only towards the innermost part.
WAITING = 'waiting'  # the time in no other part, such as waiting for other stages and replicas
DATA = 'data'  # waiting for the data loader
BACKWARD = 'backward'
# The parts of a forward pass, from the outside in. Only the first and the last of these contain no collective.
AROUND_MODEL = 'around_model'  # the trainer's `forward_step`, outside the model
EMBEDDING_AND_HEAD = 'embedding_and_head'  # the model, outside its decoder
LAYERS = 'layers'  # the decoder
ATTENTION_KERNEL = 'attention_kernel'  # the first `core_attention` module of the decoder


class _HostEvent:
    """A substitute for `torch.cuda.Event` on a CPU, where all work is synchronous."""

    def __init__(self, enable_timing: bool) -> None:
        self.time = 0.0

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: '_HostEvent') -> float:
        """Return the milliseconds from this event to the later one."""
        return 1000 * (later.time - self.time)


class StepPartTimer:
    """Measures how many seconds of each training step one rank spends in each part."""

    def __init__(self, run_hook: Callable[..., None]) -> None:
        """Create a timer. The module hooks call `run_hook(method, *arguments)`, which must not raise into torch."""
        self._run_hook = run_hook
        self._event_class = _HostEvent if device_type() == 'cpu' else device_module().Event
        self._open_parts: list[str] = []  # innermost last. The list is empty between steps
        self._events: list[tuple[str, Any]] = []  # a part, and the device event at which it began or continued
        self._hook_handles: list[Any] = []

    def _record_event(self) -> None:
        event = self._event_class(enable_timing=True)
        event.record()
        self._events.append((self._open_parts[-1], event))

    def _is_in(self, part: str) -> bool:
        return bool(self._open_parts) and self._open_parts[-1] == part

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Count the block towards this part of the step. Between steps, nothing is counted."""
        depth = len(self._open_parts)
        if not depth:
            yield
            return
        self._open_parts.append(part)
        self._record_event()
        yield
        del self._open_parts[depth:]
        self._record_event()

    def enter_module(self, part: str, outer_part: str) -> None:
        """Start timing `part`, if the step is now in `outer_part`. Recomputation and evaluation do not start a part."""
        if self._is_in(outer_part):
            self._open_parts.append(part)
            self._record_event()

    def leave_module(self, part: str) -> None:
        """Stop timing `part`, if `enter_module` has started timing it."""
        if self._is_in(part):
            self._open_parts.pop()
            self._record_event()

    def _hook_module(self, module: Model, part: str, outer_part: str) -> None:
        before = module.register_forward_pre_hook(lambda *_: self._run_hook(self.enter_module, part, outer_part))
        after = module.register_forward_hook(lambda *_: self._run_hook(self.leave_module, part))
        self._hook_handles += [before, after]

    def add_hooks(self, models: list[Model]) -> None:
        """Time the forward pass of each model, of its decoder and of its first attention kernel."""
        for model in models:
            self._hook_module(model, EMBEDDING_AND_HEAD, outer_part=AROUND_MODEL)
            language_model = getattr(model, 'language_model', model)
            decoder = getattr(language_model, 'decoder', None)
            if not decoder:
                continue
            self._hook_module(decoder, LAYERS, outer_part=EMBEDDING_AND_HEAD)
            for name, module in decoder.named_modules():
                if name.endswith('.core_attention'):
                    self._hook_module(module, ATTENTION_KERNEL, outer_part=LAYERS)
                    break

    def remove_hooks(self) -> None:
        while self._hook_handles:
            self._hook_handles.pop().remove()

    def begin_step(self) -> None:
        self._open_parts = [WAITING]
        self._events = []

    def end_step(self) -> dict[str, float]:
        """Return the step's seconds by part, or an empty dictionary if they cannot be read without waiting.

        Upstream has read the gradient norm by now, so the device has normally passed all events.
        """
        self._open_parts = []
        if not self._events:
            return {}
        _, last_event = self._events[-1]
        seconds: dict[str, float] = defaultdict(float)
        try:
            if last_event.query():
                for (part, start), (_, end) in itertools.pairwise(self._events):
                    seconds[part] += start.elapsed_time(end) / 1000
        except RuntimeError as error:
            warn_once(f'Training goes on without detecting slow ranks, because this device cannot time events: {error}')
            return {}
        return seconds
