"""Store the results of the layout matrix, and write them as a table into docs/supported.md.

Usage:

    make test-long TESTS=tests/matrix/test_matrix.py
    python -m tests.matrix.table
"""

import json
import re
import sys

from scripts.doc_sections import DOCS, collapsed, table, write_section
from swift_guard.patching.versions import installed_version
from tests.harness import ROOT
from tests.harness.backends import REAL_TE
from tests.matrix.bench import TOLERANCE
from tests.matrix.configurations import covering

VERSION = installed_version('megatron-core')
RESULTS = ROOT / 'build/matrix' / VERSION
# The name under which a test stores a result -> the heading of its column.
COLUMNS = {
    'stock': 'Unpatched',
    'patched': 'Patched',
    'options': 'Two options',
    'balanced': 'Balanced',
    **{version: f'TE {version}' for version in REAL_TE},
}
PACKED = 'packed'  # the cell of a packed configuration in the column "Balanced", where balancing has no effect


def result_file(configuration, column):
    return RESULTS / f'{configuration} {column}.json'


def store(configuration, column, differences):
    """Keep one run's result. `differences` maps each compared quantity to its error and a detail."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    result_file(configuration, column).write_text(json.dumps(differences))


def format_cell(differences):
    """Return the largest error of a run that agrees. Otherwise return, in bold, that it crashed or was wrong."""
    if 'crash' in differences:
        _, output = differences['crash']
        exceptions = re.findall(r'^[\w.]*?(\w+(?:Error|Exception))\b', output, re.MULTILINE)
        if exceptions:
            return f'**crashes** ({exceptions[-1]})'
        return '**crashes**'

    errors = {name: error for name, (error, _) in differences.items()}
    # Written with `not`, so that a NaN counts as wrong.
    wrong = [f'{name} {error:.1g}' for name, error in errors.items() if not error <= TOLERANCE]
    if wrong:
        return f'**wrong**: {", ".join(wrong)}'
    return f'{max(errors.values()):.0e}'


def read_column(column, configurations):
    """Return a column's cell for each configuration. Every configuration must have run."""
    cells = []
    for configuration in configurations:
        if column == 'balanced' and configuration.batching == 'packing':
            cells.append(PACKED)
        else:
            differences = json.loads(result_file(configuration, column).read_text())
            cells.append(format_cell(differences))
    return cells


def render(version, ranks_by_configuration, cells_by_column):
    """Return the lines of the page's section: how many runs of each column agree, and then every result."""
    summary = []
    for column, cells in cells_by_column.items():
        ran = [cell for cell in cells if cell != PACKED]
        agreeing = [cell for cell in ran if '**' not in cell]
        summary.append([COLUMNS[column], f'{len(agreeing)} of {len(ran)}'])

    header = ['Configuration', 'Ranks', *(COLUMNS[column] for column in cells_by_column)]
    rows = zip(ranks_by_configuration.keys(), ranks_by_configuration.values(), *cells_by_column.values(), strict=True)
    return [
        *table([f'Run on megatron-core {version}', 'Configurations that agree'], summary),
        '',
        *collapsed('The largest relative error of each run', table(header, rows)),
    ]


def main():
    """Write the table for the installed megatron-core from the stored results."""
    configurations = list(covering())
    cells_by_column = {}
    for column in COLUMNS:
        # A column that has not run at all is left out of the table.
        if any(result_file(configuration, column).exists() for configuration in configurations):
            cells_by_column[column] = read_column(column, configurations)
    if not cells_by_column:
        sys.exit(f'{RESULTS} holds no results. Run `make test-long TESTS=tests/matrix/test_matrix.py` first.')

    ranks_by_configuration = {str(configuration): configuration.ranks for configuration in configurations}
    release = VERSION.rpartition('.')[0]
    write_section(DOCS / 'supported.md', f'matrix-{release}', render(VERSION, ranks_by_configuration, cells_by_column))


if __name__ == '__main__':
    main()
