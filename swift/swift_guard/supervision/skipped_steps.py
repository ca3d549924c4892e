"""Report a step that was skipped because its gradient was not finite: in the log, and in a file that lists its rows."""

import contextlib
import json
from pathlib import Path

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import origins
from swift_guard.log import logger, printable
from swift_guard.run import file_names
from swift_guard.supervision.non_finite import MicroBatch, Trail
from swift_guard.upstream import Dataset, Json

FORMAT_VERSION = 1
_MAX_LOGGED_LINES = 8


def report_skipped_step(headline: str, step: int, trail: Trail, dataset: Dataset, output_dir: str) -> None:
    """Collect the step's micro-batches from all ranks, and report them on rank 0. Every rank must call this."""
    micro_batches: list[MicroBatch] = []
    for batches_of_one_rank in all_gather_objects(trail.micro_batches()):
        micro_batches += batches_of_one_rank
    if not is_rank_zero():
        return

    rows = _list_rows(micro_batches, dataset)
    suspect_batches = [batch for batch in micro_batches if batch.is_non_finite]
    # Ranks that share a micro-batch give the same description, so duplicates are removed.
    unique_descriptions = dict.fromkeys(batch.description for batch in suspect_batches if batch.description)
    descriptions = list(unique_descriptions)[:_MAX_LOGGED_LINES]

    path = Path(output_dir, file_names.SKIPPED_STEPS)
    record = {'format_version': FORMAT_VERSION, 'step': step, 'rows': rows, 'batches': descriptions}
    with contextlib.suppress(OSError), path.open('a', encoding='utf-8') as file:
        print(json.dumps(record), file=file)

    if suspect_batches:
        lines = [f'{headline} The NaN or infinity began in the forward pass of:']
    else:
        lines = [f'{headline} No NaN or infinity was seen in a forward pass. Any row may be the cause:']
    lines += [f'  {line}' for line in _name_suspects(rows, descriptions)]
    lines.append(f'All rows of this step are listed in {path}.')
    logger.warning(printable('\n'.join(lines)))


def _list_rows(micro_batches: list[MicroBatch], dataset: Dataset) -> list[Json]:
    """Return the origin of each row of the step. A row is `suspect` if its forward pass was not finite."""
    indices = set()
    suspect_indices = set()
    for batch in micro_batches:
        indices.update(batch.rows)
        if batch.is_non_finite:
            suspect_indices.update(batch.rows)

    rows = []
    for index in sorted(indices):
        for origin in origins.trace_sample(dataset, index):  # a pack has several
            rows.append({**origin, 'suspect': index in suspect_indices})
    return rows


def _name_suspects(rows: list[Json], descriptions: list[str]) -> list[str]:
    """Return log lines that locate the rows whose forward pass was not finite, or else the step's first rows."""
    suspect_rows = [row for row in rows if row['suspect']] or rows
    locations = [origins.describe(row) for row in suspect_rows[:_MAX_LOGGED_LINES]]
    if len(suspect_rows) > _MAX_LOGGED_LINES:
        locations.append('...')

    if any(row['line'] for row in suspect_rows):
        return locations
    # Without line numbers, a description is more useful than an index, because it quotes text to search for.
    if descriptions:
        return descriptions
    return locations or ['(unknown rows, which swift-guard did not record)']
