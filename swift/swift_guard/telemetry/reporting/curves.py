"""The logged series, thinned out so that a run of any length gives a small report."""

import itertools
import math
from pathlib import Path

from swift_guard.telemetry.reporting import records
from swift_guard.telemetry.reporting.records import number
from swift_guard.telemetry.reporting.starts import Start
from swift_guard.upstream import Array, Json, np

MAX_POINTS, MAX_SPIKES = 2000, 100
NAMES = ('loss', 'eval_loss', 'grad_norm', 'tokens_per_second', 'steps_per_second')
_NEIGHBOURS, _FEWEST, _DEVIATIONS = 50, 8, 10
_LEAST_FACTOR = {'loss': 1.25, 'grad_norm': 3}


def kept_lines(job: list[Start]) -> dict[int, Json]:
    """By step, with its evaluation. Where a step was trained again, its last time counts."""
    kept: dict[int, Json] = {}
    # Until a launch has finished a step, the lines in its folder are an earlier job's.
    trained_in = [start.folder for start in job if start.last_step > (start.first_step or 0) or not start.began]
    folders: dict[Path, None] = dict.fromkeys(trained_in)
    for step, _, line in itertools.chain.from_iterable(map(records.logged, folders)):
        trained = 'grad_norm' in line or 'loss' in line
        while trained and kept and next(reversed(kept)) >= step:
            kept.popitem()
        if trained:
            before = next(reversed(kept.items()), (0, {}))
            seconds = records.elapsed(line, step, 0) - records.elapsed(before[1], before[0], 0)
            line['steps_per_second'] = (step - before[0]) / seconds if seconds > 0 and kept else None
        kept[step] = {**line, **kept.get(step, {})}
    resumed_at = job[0].first_step if job[0].began else None
    return {step: line for step, line in kept.items() if not resumed_at or step > resumed_at}


def _thinned(steps: Array, values: Array) -> list[list[float]]:
    """The lowest and the highest of each stretch, so that no spike is lost."""
    if len(steps) > MAX_POINTS:
        parts = np.array_split(np.arange(len(steps)), MAX_POINTS // 2)
        chosen = np.unique([part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)])
        chosen = np.union1d(chosen, [0, len(steps) - 1])
        steps, values = steps[chosen], values[chosen]
    return [[int(step), value] for step, value in zip(steps.tolist(), values.tolist(), strict=True)]


def _spikes(name: str, steps: Array, values: Array) -> list[Json]:
    """Far above the values around it, and above those just before, which a steep start is not."""
    found: list[Json] = []
    for part in (
        np.array_split(np.arange(len(steps)), max(1, len(steps) // _NEIGHBOURS)) if len(steps) >= _FEWEST else ()
    ):
        usual = np.median(values[part])
        limit = max(usual + _DEVIATIONS * np.median(abs(values[part] - usual)), _LEAST_FACTOR[name] * usual)
        for index in part[(values[part] > limit) & (part > 0)]:
            if usual > 0 and values[index] > _LEAST_FACTOR[name] * values[max(0, index - 3) : index].min():
                found.append({'step': int(steps[index]), 'of': name, 'factor': round(float(values[index] / usual), 2)})
    return found


def of(lines: dict[int, Json]) -> Json:
    series, spikes = {}, []
    for name in NAMES:
        pairs = [(step, value) for step, line in lines.items() if (value := number(line.get(name))) is not None]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        series[name] = _thinned(steps, values)
        spikes += _spikes(name, steps, values) if name in _LEAST_FACTOR else []
    broken = [
        step for step, line in lines.items() if type(loss := line.get('loss')) is float and not math.isfinite(loss)
    ]
    spikes = [{'step': step, 'of': 'loss', 'factor': None} for step in broken] + sorted(
        spikes, key=lambda each: -each['factor']
    )
    return {'series': series, 'spikes': sorted(spikes[:MAX_SPIKES], key=lambda each: each['step'])}
