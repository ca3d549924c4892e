"""The first rows of a job's data that its own template accepts."""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard.errors import SwiftGuardError
from swift_guard.preflight import forks
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import traps
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Arguments, Row, datasets, swift

ROWS, TOKENS, TOKENS_WITH_MEDIA = 64, 96, 256


@dataclass
class Sample:
    lines: list[str]
    room: int  # the tokens to which a row is cut
    warnings: list[str]

    def write(self, path: Path, at_least: int, period: int | None = None) -> str:
        """With a `period`, only so many rows are used, over and over."""
        lines = list(itertools.islice(itertools.cycle(self.lines), period or len(self.lines)))
        repeated = itertools.islice(itertools.cycle(lines), max(at_least, len(lines)))
        path.write_text(''.join(f'{line}\n' for line in repeated), encoding='utf-8')
        return str(path)


def _first_rows(job: Job, args: Arguments) -> Iterator[Row]:
    options = {**args.get_dataset_kwargs(), 'streaming': True, 'interleave_prob': None}
    load = swift.dataset.load_dataset
    each = -(-ROWS // len([*job['dataset'], *job['cached_dataset']]))
    for flag in ('dataset', 'cached_dataset'):
        for name in (re.sub(r'#\d+$', '', name) for name in job[flag]):
            try:
                rows = load(name, **options)[0] if flag == 'dataset' else datasets.load_from_disk(name)
                yield from itertools.islice(rows, each)
            except Exception as error:
                if traps.is_local(name, flag):
                    raise
                reason = forks.Failure.of(error).message
                raise NotChecked(f'The start of the data is needed, and {name} cannot be fetched. {reason}') from None


def _storable(value: Any) -> Any:
    """Media that a dataset holds as bytes become base64, which upstream reads on any node."""
    if isinstance(value, list):
        return [_storable(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {'bytes', 'path'}:
        return {key: _storable(each) for key, each in value.items() if each is not None}
    return value['path'] if value['bytes'] is None else base64.b64encode(value['bytes']).decode()


def _take(job: Job, sandbox: Sandbox, quoting: bool) -> Sample:
    template, kept, reasons = sandbox.template(job), [], []
    for row in map(_storable, _first_rows(job, sandbox.model)):
        try:
            template.encode(json.loads(json.dumps(row)))
            kept.append(row)
        except Exception as error:
            reasons.append(forks.Failure.of(error).message)
    why = f'The first was refused with: {reasons[0]}' if reasons and quoting else '`swift-guard data` says why.'
    if not kept:
        raise SwiftGuardError(
            f'Nothing at the start of the data can be trained on. {why if reasons else "It is empty."}'
        )
    warnings = (
        [f'{len(reasons)} of the first {len(reasons) + len(kept)} rows would be dropped. {why}'] if reasons else []
    )
    has_media = any(row.get(kind) for row in kept for kind in ('images', 'videos', 'audios'))
    return Sample([json.dumps(row) for row in kept], TOKENS_WITH_MEDIA if has_media else TOKENS, warnings)


def take(job: Job, sandbox: Sandbox, *, quoting: bool) -> Sample:
    """Upstream's reason for refusing a row may quote it."""
    if missing := traps.missing_files(job.changed(val_dataset=None, cached_val_dataset=None)):
        raise SwiftGuardError(f'The start of the data is needed, and {missing[0]} is not on this machine.')
    return forks.call(partial(_take, job, sandbox, quoting), sandbox.log)
