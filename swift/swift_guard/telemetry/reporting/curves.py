"""Extract the loss and the other series from upstream's log, and find their spikes.

Long series are downsampled, so that a run of any length gives a small report.
"""

import math

from swift_guard.run.step_log import as_number
from swift_guard.telemetry.reporting import records
from swift_guard.telemetry.reporting.launches import Launch
from swift_guard.upstream import Array, Json, np

SERIES_NAMES = ('loss', 'eval_loss', 'grad_norm', 'tokens_per_second', 'steps_per_second')
MAX_POINTS = 2000  # per series
MAX_SPIKES = 100

# Spikes are searched in windows of about this many points.
_WINDOW_POINTS = 50
# A shorter series has no reliable median.
_MIN_POINTS_FOR_SPIKES = 8
# A spike is more than this many median absolute deviations above its window's median.
_SPIKE_DEVIATIONS = 10
# A spike is also more than this factor above that median, and above the lowest of the points just before it.
_SPIKE_FACTORS = {'loss': 1.25, 'grad_norm': 3}
_POINTS_BEFORE_SPIKE = 3


def _add_line(lines: dict[int, Json], step: int, line: Json) -> None:
    """Add a line of logging.jsonl to `lines`. An evaluation's line is merged with the training line of its step."""
    is_training = 'grad_norm' in line or 'loss' in line
    if is_training:
        # After a resume, steps are trained again. Their earlier lines no longer count.
        while lines and next(reversed(lines)) >= step:
            lines.popitem()
        line['steps_per_second'] = _steps_per_second(lines, step, line)
    lines[step] = {**line, **lines.get(step, {})}


def _steps_per_second(earlier_lines: dict[int, Json], step: int, line: Json) -> float | None:
    """Return the speed since the previous line, or None for the first line of a launch."""
    if not earlier_lines:
        return None
    previous_step, previous_line = next(reversed(earlier_lines.items()))
    seconds = records.elapsed_seconds(line, step, 0) - records.elapsed_seconds(previous_line, previous_step, 0)
    if seconds <= 0:
        return None
    return (step - previous_step) / seconds


def lines_by_step(job: list[Launch]) -> dict[int, Json]:
    """Return the job's log lines by step. For a step that was trained more than once, return the last line."""
    folders = []
    for launch in job:
        # Until a launch has finished a step, the lines in its folder belong to an earlier job.
        wrote_lines = launch.last_step > (launch.first_step or 0) or not launch.began
        if wrote_lines and launch.folder not in folders:
            folders.append(launch.folder)

    lines: dict[int, Json] = {}
    for folder in folders:
        for logged in records.logged_steps(folder):
            _add_line(lines, logged.step, logged.line)

    # If the job began by resuming another job's checkpoint, the lines up to that step are the other job's.
    resumed_step = job[0].first_step
    if job[0].began and resumed_step:
        return {step: line for step, line in lines.items() if step > resumed_step}
    return lines


def _finite_points(lines: dict[int, Json], name: str) -> tuple[Array, Array]:
    """Return the steps at which a metric has a finite value, and those values."""
    steps = []
    values = []
    for step, line in lines.items():
        value = as_number(line.get(name))
        if value is not None:
            steps.append(step)
            values.append(value)
    return np.array(steps, float), np.array(values, float)


def _downsample(steps: Array, values: Array) -> list[list[float]]:
    """Return about `MAX_POINTS` points at most. Each window keeps its lowest and highest point, so no spike is lost."""
    if len(steps) > MAX_POINTS:
        indices = [0, len(steps) - 1]
        for window in np.array_split(np.arange(len(steps)), MAX_POINTS // 2):
            indices.append(window[np.argmin(values[window])])
            indices.append(window[np.argmax(values[window])])
        in_order = np.unique(indices)
        steps = steps[in_order]
        values = values[in_order]
    return [[int(step), value] for step, value in zip(steps.tolist(), values.tolist(), strict=True)]


def _find_spikes(name: str, steps: Array, values: Array) -> list[Json]:
    """Return the points that are far above their neighbours."""
    if len(steps) < _MIN_POINTS_FOR_SPIKES:
        return []
    min_factor = _SPIKE_FACTORS[name]
    window_count = max(1, len(steps) // _WINDOW_POINTS)
    spikes = []
    for window in np.array_split(np.arange(len(steps)), window_count):
        median = np.median(values[window])
        deviation = np.median(abs(values[window] - median))
        threshold = max(median + _SPIKE_DEVIATIONS * deviation, min_factor * median)
        for index in window[(values[window] > threshold) & (window > 0)]:
            # A loss that falls steeply at the start is far above the median too, but not above the points before it.
            just_before = values[max(0, index - _POINTS_BEFORE_SPIKE) : index]
            if median > 0 and values[index] > min_factor * just_before.min():
                factor = round(float(values[index] / median), 2)
                spikes.append({'step': int(steps[index]), 'of': name, 'factor': factor})
    return spikes


def _non_finite_losses(lines: dict[int, Json]) -> list[Json]:
    """Return an entry for the report's `spikes`, with `factor` None, for each loss that is NaN or infinite."""
    spikes = []
    for step, line in lines.items():
        loss = line.get('loss')
        if isinstance(loss, float) and not math.isfinite(loss):
            spikes.append({'step': step, 'of': 'loss', 'factor': None})
    return spikes


def series_and_spikes(lines: dict[int, Json]) -> Json:
    """Return the report's `series` and `spikes`."""
    series = {}
    spikes = []
    for name in SERIES_NAMES:
        steps, values = _finite_points(lines, name)
        series[name] = _downsample(steps, values)
        if name in _SPIKE_FACTORS:
            spikes += _find_spikes(name, steps, values)

    spikes.sort(key=lambda spike: -spike['factor'])
    worst_spikes = [*_non_finite_losses(lines), *spikes][:MAX_SPIKES]
    return {'series': series, 'spikes': sorted(worst_spikes, key=lambda spike: spike['step'])}
