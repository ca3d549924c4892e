"""The first rows of a job's data that its own template accepts."""

import itertools
import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_guard.errors import SwiftGuardError
from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import Job
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Arguments, Row, datasets, swift

ROWS = 64
_MODES = {'dpo': 'rlhf', 'rm': 'rlhf', 'kto': 'kto'}


@dataclass
class Sample:
    lines: list[str]
    has_media: bool
    warnings: list[str]

    def write(self, path: Path, at_least: int) -> str:
        lines = itertools.islice(itertools.cycle(self.lines), max(at_least, len(self.lines)))
        path.write_text(''.join(f'{line}\n' for line in lines), encoding='utf-8')
        return str(path)


def _first_rows(job: Job, args: Arguments) -> Iterator[Row]:
    options = {**args.get_dataset_kwargs(), 'streaming': True, 'interleave_prob': None}
    load = swift.dataset.load_dataset
    each = -(-ROWS // len([*job['dataset'], *job['cached_dataset']]))
    for flag in ('dataset', 'cached_dataset'):
        for name in (re.sub(r'#\d+$', '', name) for name in job[flag]):
            rows = load(name, **options)[0] if flag == 'dataset' else datasets.load_from_disk(name)
            yield from itertools.islice(rows, each)


def _storable(value: Any, folder: Path) -> Any:
    """Media that a dataset holds as bytes become files."""
    if isinstance(value, list):
        return [_storable(each, folder) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {'bytes', 'path'}:
        return {key: _storable(each, folder) for key, each in value.items() if each is not None}
    if value['bytes'] is None:
        return value['path']
    (path := folder / uuid.uuid4().hex).write_bytes(value['bytes'])
    return str(path)


def take(job: Job, sandbox: Sandbox) -> Sample:
    template = sandbox.model.get_template(sandbox.processor)
    template.set_mode(_MODES.get(job['rlhf_type'], 'train'))
    kept, reasons = [], []
    for row in _first_rows(job, sandbox.model):
        row = _storable(row, sandbox.folder)
        try:
            template.encode(json.loads(json.dumps(row)))
            kept.append(row)
        except Exception as error:
            reasons.append(Failure.of(error).message)
    if not kept:
        cause = f'The first was refused with: {reasons[0]}' if reasons else 'It has no rows.'
        raise SwiftGuardError(f'Nothing at the start of the data can be trained on. {cause}')
    warnings = [f'{len(reasons)} of the first {len(reasons) + len(kept)} rows would be dropped. The first: {reason}'
                for reason in reasons[:1]]  # fmt: skip
    has_media = any(row.get(kind) for row in kept for kind in ('images', 'videos', 'audios'))
    return Sample([json.dumps(row) for row in kept], has_media, warnings)
