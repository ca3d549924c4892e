"""Read and tokenise a job's datasets ahead of it, with no accelerator. Takes the job's own flags."""

import sys

from swift_guard.cli.output import print_json
from swift_guard.datasets import findings
from swift_guard.log import printable
from swift_guard.upstream import Json

_BAR_WIDTH = 40


def _highlighted(pieces: list[Json]) -> str:
    on, off = ('\033[1;32m', '\033[0m') if sys.stdout.isatty() else ('⟦', '⟧')
    texts = ((printable(piece['text']), piece['supervised']) for piece in pieces)
    return ''.join(f'{on}{text}{off}' if supervised else text for text, supervised in texts)


def _show_dropped(overview: Json) -> None:
    total = sum(overview['dropped'].values())
    print(f'Dropped: {total:,}')
    for reason, count in overview['dropped'].items():
        print(f'  {count:>9,}  {printable(reason)}')
    first = [findings.Finding(**row) for row in overview['first_dropped_rows']]
    for finding in first:
        print(f'  {printable(str(finding))}')
    if total > len(first):
        print(f'  And {total - len(first):,} more. With --output_dir, all are listed in {findings.FILE_NAME}.')
    if first:
        print(printable(findings.remedies(first)))
    if overview['replaced_rows']:
        print(
            f'The job puts other rows in the place of {overview["replaced_rows"]:,} of them, so no epoch gets shorter.'
        )
    if overview['unchecked_rows']:
        print(f'Not checked, because URLs are not fetched: {overview["unchecked_rows"]:,} of the kept rows')


def _show(overview: Json) -> None:
    print(f'\nKept: {overview["train_rows"]:,} training and {overview["validation_rows"]:,} validation rows')
    tokens, about = overview['tokens'], '' if overview['tokens']['exact'] else 'about '
    print(f'Training tokens: {about}{tokens["total"]:,}, of which {tokens["supervised"]:,} are supervised')
    if shared := overview['validation_rows_in_training']:
        print(f'Validation rows that are training rows too: {shared:,}.', end=' ')
        print('Remove them, or the validation loss will be too low.')
    _show_dropped(overview)
    if bins := overview['lengths']:
        print('\nTokens in a row')
        for each in bins:
            bar = '█' * -(-_BAR_WIDTH * each['rows'] // max(other['rows'] for other in bins))
            print(f'  {each["from"]:>7,} - {each["to"]:<7,} {each["rows"]:>9,} {bar}')
    for name, pieces in overview['sample'].items():
        print(f'\n{name.capitalize()}, with the supervised tokens marked\n{_highlighted(pieces)}')


def run(as_json: bool, words: list[str]) -> int:
    from swift_guard.preflight import data

    overview = data.prepare(words)
    if as_json:
        print_json(overview)
    else:
        _show(overview)
    return 0
