"""What the terminal and the page say alike."""

import contextlib
import time
from pathlib import Path

from swift_guard.log import duration
from swift_guard.upstream import Json

PART_NAMES = {
    'start_up': 'start-up and exit',
    'data': 'data',
    'steps': 'steps',
    'evaluation': 'evaluation',
    'saves': 'saves',
    'lost_work': 'lost work',
    'between_starts': 'between starts',
}
INCOMPLETE = "Some of this run has only upstream's log, which leaves out its start-up and counts its saves as steps."


def headline(found: Json) -> str:
    planned = f' of {found["last_step"]:,.0f}' if found['last_step'] else ''
    starts = f', in {found["starts"]} starts' if found['starts'] > 1 else ''
    left = f' About {duration(found["eta_seconds"])} to go.' if found['eta_seconds'] else ''
    where = f'{found["status"].capitalize()} at step {found["step"]:,}{planned}'
    return f'{where}, after {duration(found["wall_seconds"])}{starts}.{left}'


def origin(found: Json) -> str:
    """Say which job the report is about."""
    if found['launched']:
        with contextlib.suppress(OverflowError, OSError, ValueError):  # a damaged timeline can hold any number
            return f'Launched on {time.ctime(found["launched"])}, in {found["folder"]}'
    return f'In {found["folder"]}'


def notes(found: Json) -> list[str]:
    """List what the report leaves out."""
    lines = [] if found['time_is_complete'] else [INCOMPLETE]
    if found['later_folder']:
        lines.append(
            f'{Path(found["later_folder"]).name} holds no log of a training, and is not in this report. '
            'Its job is still starting, or it ended during start-up: see its console output.'
        )
    return lines


def figures(found: Json) -> str:
    loss = found['series']['loss']
    words = [f'Loss {loss[0][1]:.4g} to {loss[-1][1]:.4g}'] if loss else []
    forms = {
        'tokens_per_second': '{:,.0f} tokens a second',
        'mfu': 'MFU {:.1%}',
        'supervised_share': '{:.0%} supervised',
        'padding_share': '{:.0%} padding',
    }
    words += [form.format(found[name]) for name, form in forms.items() if found[name] is not None]
    steps = list(dict.fromkeys(f'{spike["step"]:,}' for spike in found['spikes']))
    words += [f'spikes at step {", ".join(steps[:5])}{", ..." if steps[5:] else ""}'] if steps else []
    return '; '.join(words) + '.' if words else 'No step has been logged.'


def shares(found: Json) -> list[tuple[str, str, float]]:
    """The name, the time and the share of each part that took any."""
    parts = found['time'].items()
    return [
        (PART_NAMES[part], duration(seconds), seconds / found['wall_seconds']) for part, seconds in parts if seconds
    ]


def changes(found: Json) -> list[str]:
    return [f'Up to {duration(each["saves_seconds"])}: {each["change"]}' for each in found['changes']]


def dropped(found: Json) -> list[str]:
    def lines(group: Json) -> str:
        more = ', ...' if group['rows'] > len(group['lines']) else ''
        return f' (line {", ".join(map(str, group["lines"]))}{more})' if group['lines'] else ''

    return [
        f'{each["rows"]:,} in {each["file"]}: {each["reason"]}{lines(each)}' for each in found['dropped_rows']['groups']
    ]


def skipped(found: Json) -> list[str]:
    def suspects(step: Json) -> str:
        places = '; '.join(f'{row["file"]}, line {row["line"]}' for row in step['suspects'] if row['line'])
        return f', for {places}' if places else ''

    return [f'Step {step["step"]:,}{suspects(step)}' for step in found['skipped_steps']]
