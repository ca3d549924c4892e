"""Compare each architecture with transformers, and write the tables of models in docs/supported.md.

Usage: python -m scripts.architectures [--config-keys] [MODEL_TYPE ...]

By default, this compares the loss, the gradients and the saved files. With --config-keys, it varies each config key
instead. If model types are given, the other rows of the table stay as they are.

Qwen's Omni models need the audio packages, which `make install AUDIO=1` adds.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scripts.doc_sections import DOCS, code_list, collapsed, section_lines, table, table_row, write_section
from swift_guard.patching.versions import installed_version
from tests.conformance import config_keys, suite
from tests.harness import architectures
from tests.harness.ranks import in_process

PAGE = DOCS / 'supported.md'
MIN_COMPARED = 30  # architectures. If fewer can be compared, the script fails.
MAX_NOTE_LENGTH = 260  # characters in a cell of the table
LIBRARIES = ['mcore-bridge', 'megatron-core', 'transformers', 'peft']

Rows = dict[str, str]  # the lines of a table, by model type


def shorten(text: str) -> str:
    """Return a message of the check without its rank, its line of code and any path of this machine."""
    if 'does not appear to have a file named' in text:  # transformers' words for a missing Python file of the model
        return suite.NEEDS_OWN_CODE
    text = re.sub(r'Rank \d+ of \d+ failed: ', '', text.partition(', in `')[0])
    text = re.sub(r'(?<!\w)/\S+', '...', text)
    return textwrap.shorten(text, MAX_NOTE_LENGTH, placeholder='...')


def training_row(model_type: str) -> list[str]:
    """Compare each way of training one architecture, and return its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        cells = suite.compare(model_type, folder)

    notes = []
    if any(cell.status != suite.NOT_COMPARED for cell in cells.values()):
        if model_type in architectures.WITH_IMAGES:
            notes.append('With images.')
        if model_type in architectures.NEEDED_FLAGS:
            notes.append('Always padded.')
        if model_type in suite.WIDER_TOLERANCES:
            limit = suite.WIDER_TOLERANCES[model_type]
            notes.append(f"The limit is {limit:g}, because transformers' own rounding exceeds the usual limit.")
    notes += dict.fromkeys(shorten(cell.text) for cell in cells.values() if cell.text)
    return [f'`{model_type}`', *(cell.status for cell in cells.values()), ' '.join(notes)]


def config_key_row(model_type: str) -> list[str]:
    """Vary the config keys of one architecture, and return its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        return row_of_outcomes(model_type, config_keys.sweep(model_type, Path(folder)))


def row_of_outcomes(model_type: str, outcomes: dict[str, config_keys.Outcome]) -> list[str]:
    """Return a row of the table of config keys. A variation that differs in silence is marked as in the other table."""

    def keys_with(*results: str) -> list[str]:
        variations = config_keys.with_result(outcomes, *results)
        return sorted({variation.partition('=')[0] for variation in variations})

    counts = Counter(outcome.result for outcome in outcomes.values())
    warned = code_list(keys_with(config_keys.WARNED))
    faulty_keys = keys_with(*config_keys.FAULTS)
    if faulty_keys:
        warned += f' {suite.DIFFERS}: {code_list(faulty_keys)}'
    return [f'`{model_type}`', str(counts[config_keys.EQUAL]), warned, code_list(keys_with(config_keys.REFUSED))]


def read_rows(section: str) -> Rows:
    """Return the rows that a section of the page has now."""
    rows = {}
    for line in section_lines(PAGE.read_text(encoding='utf-8'), section):
        match = re.match(r'\| `(\w+)` \|', line)
        if match:
            rows[match[1]] = line
    return rows


def update_rows(rows: Rows, make_row: Callable[[str], list[str]], model_types: Iterable[str]) -> None:
    """Run `make_row` for these model types, two at a time, and replace their rows."""
    with ProcessPoolExecutor(2) as pool:
        for cells in pool.map(make_row, model_types):
            rows[cells[0].strip('`')] = table_row(cells)
            print(table_row(cells), flush=True)


def write_table(section: str, summary: str, header: list[str], rows: Rows) -> None:
    stack = ', '.join(f'{name} {installed_version(name)}' for name in LIBRARIES)
    lines = [*table(header, []), *(rows[model_type] for model_type in sorted(rows))]
    write_section(
        PAGE, section, [f'{summary}, with {stack}.', '', *collapsed('The result for each architecture', lines)]
    )


def write_training_table(rows: Rows) -> int:
    """Write the table of training, and return how many architectures were compared."""
    compared = [line for line in rows.values() if line.count(f'| {suite.NOT_COMPARED} ') < len(suite.CELLS)]
    summary = f'{len(compared)} of the {len(rows)} architectures were compared'
    write_table('architectures', summary, ['Model type', *suite.CELLS, 'Notes'], rows)
    return len(compared)


def write_config_key_table(rows: Rows) -> None:
    header = ['Model type', 'Variations that are equal', 'Keys that get a warning', 'Keys that get an error']
    write_table('config-keys', f'The keys of {len(rows)} architectures were varied', header, rows)


def main() -> None:
    """Write one table, and fail if a model differs from transformers without a warning."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--config-keys', action='store_true', help='write the table of config keys')
    parser.add_argument('model_types', nargs='*', metavar='MODEL_TYPE')
    options = parser.parse_args()
    os.environ['HF_HUB_OFFLINE'] = '1'

    if options.config_keys:
        rows = read_rows('config-keys') if options.model_types else {}
        update_rows(rows, config_key_row, options.model_types or config_keys.MODEL_TYPES)
        write_config_key_table(rows)
    else:
        rows = read_rows('architectures') if options.model_types else {}
        update_rows(rows, training_row, options.model_types or known_model_types())
        compared = write_training_table(rows)
        if compared < MIN_COMPARED:
            sys.exit(f'Only {compared} architectures were compared, and at least {MIN_COMPARED} must be. See {PAGE}.')

    differing = [model_type for model_type, line in rows.items() if suite.DIFFERS in line]
    if differing:
        sys.exit(f'These differ from transformers without a warning: {", ".join(differing)}. See {PAGE}.')


def known_model_types() -> list[str]:
    # A pool's workers could not use a fork server that this process had started.
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(in_process, architectures.known).result()


if __name__ == '__main__':
    main()
