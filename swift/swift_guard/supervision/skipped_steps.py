"""The list of steps that were skipped for a gradient that was not finite."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger, printable
from swift_guard.run import file_names
from swift_guard.supervision.non_finite import Trail
from swift_guard.upstream import Json

FILE_NAME = file_names.SKIPPED_STEPS
FORMAT_VERSION = 1
_NAMED_ROWS = 8


def announce(
    headline: str,
    step: int,
    trail: Trail,
    origins: Callable[[int], list[Json]],
    in_words: Callable[[Json], str],
    folder: str,
) -> None:
    """Every rank must call it. A row is suspect if the forward pass of its micro-batch was not finite."""
    batches = [batch for of_a_rank in gathered(trail.micro_batches()) for batch in of_a_rank]
    if not is_rank_zero():
        return
    suspects = {index for indices, _, bad in batches if bad for index in indices}
    indices = sorted({index for indices, _, _ in batches for index in indices})
    rows = [{**origin, 'suspect': index in suspects} for index in indices for origin in origins(index)]
    texts = list(dict.fromkeys(text for _, text, bad in batches if bad and text))[:_NAMED_ROWS]
    path, named = Path(folder, FILE_NAME), [row for row in rows if row['suspect']] or rows
    with contextlib.suppress(OSError), path.open('a', encoding='utf-8') as file:
        print(json.dumps({'format_version': FORMAT_VERSION, 'step': step, 'rows': rows, 'batches': texts}), file=file)
    lead = 'It began in the forward pass of' if any(bad for *_, bad in batches) else 'It began in the backward pass of'
    places = [in_words(row) for row in named[:_NAMED_ROWS]] + (['...'] if named[_NAMED_ROWS:] else [])
    lines = places if any(row['line'] for row in named) else texts or places or ['rows that were not recorded']
    logger.warning(printable('\n  '.join([f'{headline} {lead}:', *lines]) + f'\nAll of its rows are listed in {path}.'))
