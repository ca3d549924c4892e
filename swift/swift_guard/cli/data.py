"""Read and tokenise a job's datasets before the job starts, without an accelerator. Give it the job's own flags."""

import math
import sys

from swift_guard.cli.output import print_json
from swift_guard.datasets import findings
from swift_guard.log import printable
from swift_guard.run import file_names
from swift_guard.upstream import Json

_BAR_WIDTH = 40  # characters, for the histogram's largest bin

# What surrounds supervised text: bold green on a terminal, and brackets in a file or a pipe.
_TERMINAL_HIGHLIGHT = ('\033[1;32m', '\033[0m')
_PLAIN_HIGHLIGHT = ('⟦', '⟧')

# The heading for each key of the report's `sample`.
_SAMPLE_HEADINGS = {
    'a sample': 'A sample',
    'a chosen answer': 'The chosen response of a pair',
    'its rejected answer': 'The rejected response of that pair',
}


def run(as_json: bool, words: list[str]) -> int:
    """Prepare the datasets of the job whose flags are `words`, print the report, and return the exit code."""
    from swift_guard.preflight import data

    report = data.prepare(words)
    if as_json:
        print_json(report)
    else:
        _show_totals(report)
        _show_dropped_rows(report)
        _show_histogram(report['lengths'])
        _show_sample(report['sample'])
    return 0


def _show_totals(report: Json) -> None:
    """Print the numbers of rows and tokens that the job will use."""
    print(f'\nKept: {report["train_rows"]:,} training and {report["validation_rows"]:,} validation rows')
    tokens = report['tokens']
    about = '' if tokens['exact'] else 'about '
    print(f'Training tokens: {about}{tokens["total"]:,}, of which {tokens["supervised"]:,} count towards the loss')

    shared_rows = report['validation_rows_in_training']
    if shared_rows:
        print(
            f'Validation rows that are also training rows: {shared_rows:,}. '
            'Remove them, or the validation loss will be too low.'
        )


def _show_dropped_rows(report: Json) -> None:
    """Print how many rows were dropped for each reason, the first of those rows, and what to do about them."""
    dropped_count = sum(report['dropped'].values())
    print(f'Dropped: {dropped_count:,}')
    for reason, count in report['dropped'].items():
        print(f'  {count:>9,}  {printable(reason)}')

    shown_rows = [findings.Finding(**row) for row in report['first_dropped_rows']]
    for row in shown_rows:
        print(f'  {printable(str(row))}')
    if dropped_count > len(shown_rows):
        print(
            f'  {dropped_count - len(shown_rows):,} more rows were dropped. '
            f'Pass --output_dir to get all of them listed in {file_names.DROPPED_ROWS}.'
        )
    if shown_rows:
        print(printable(findings.remedies(shown_rows)))

    if report['replaced_rows']:
        print(
            f'The job replaces {report["replaced_rows"]:,} of the dropped rows with other rows, '
            'so an epoch does not get shorter.'
        )
    if report['unchecked_rows']:
        print(
            f'{report["unchecked_rows"]:,} of the kept rows were not checked, because they refer to media by URL, '
            'and this command does not download media. These rows may still fail during training.'
        )


def _show_histogram(bins: list[Json]) -> None:
    """Print a line for each bin: its range of lengths, its number of rows and a bar."""
    if not bins:
        return
    print('\nTokens per row')
    most_rows = max(length_bin['rows'] for length_bin in bins)
    for length_bin in bins:
        bar = '█' * math.ceil(_BAR_WIDTH * length_bin['rows'] / most_rows)
        print(f'  {length_bin["from"]:>7,} - {length_bin["to"]:<7,} {length_bin["rows"]:>9,} {bar}')


def _show_sample(sample: dict[str, list[Json]]) -> None:
    """Print the text of one encoded row, and highlight the tokens that count towards the loss."""
    start, end = _TERMINAL_HIGHLIGHT if sys.stdout.isatty() else _PLAIN_HIGHLIGHT
    for key, pieces in sample.items():
        text = ''
        for piece in pieces:
            if piece['supervised']:
                text += f'{start}{printable(piece["text"])}{end}'
            else:
                text += printable(piece['text'])
        print(f'\n{_SAMPLE_HEADINGS[key]}. The highlighted tokens count towards the loss.\n{text}')
