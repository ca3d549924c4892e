"""Render the patches' wrong results as tables, in English and in Chinese.

scripts/translations/*.yaml map each English text to its Chinese one. A text that has changed has no translation, so
`make docs` fails until someone has translated it again.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import yaml

from scripts.doc_sections import table
from swift_guard.patches import PATCHES
from swift_guard.patching import Patch, Severity, Topic, WrongResult

TRANSLATIONS = Path(__file__).with_name('translations')

_HEADER = ('If the run had', 'Consequence', 'Severity', 'Remedy', 'Patch')
_NO_FIX = 'training with it does not prevent this'

Translate = Callable[[str], str]


@cache
def translations() -> dict[str, str]:
    found = {}
    for path in sorted(TRANSLATIONS.glob('*.yaml')):
        found.update(yaml.safe_load(path.read_bytes()))
    return found


def in_chinese(text: str) -> str:
    if text not in translations():
        raise LookupError(f'This text has no Chinese translation. Add it to a file in {TRANSLATIONS}: {text}')
    return translations()[text]


def english_tables() -> list[str]:
    return tables(str)


def chinese_tables() -> list[str]:
    return tables(in_chinese)


def tables(translate: Translate) -> list[str]:
    """Return a heading and a table for each topic. In a table, the worst results come first."""
    results = [(patch, declared.result) for patch in PATCHES for declared in patch.wrong_results]
    results.sort(key=lambda pair: list(Severity).index(pair[1].severity))
    lines = []
    for topic in Topic:
        rows = [_row(patch, result, translate) for patch, result in results if result.topic == topic]
        lines += [f'### {translate(topic.value)}', '', *table(list(map(translate, _HEADER)), rows), '']
    return lines[:-1]


def _row(patch: Patch, result: WrongResult, translate: Translate) -> list[str]:
    when = translate(result.when)
    releases = patch.releases_with(result)
    if releases:
        when += f' (`{releases}`)'

    severity = translate(result.severity.value.capitalize())
    if result.severity == Severity.SERIOUS:
        severity = f'**{severity}**'

    remedy = translate(result.remedy.value.capitalize())
    if result.advice:
        remedy += f'<br>{translate(result.advice)}'

    fix = f'`{patch.name}`'
    if result.corrects is None:
        fix += f' ({translate(_NO_FIX)})'
    elif result.only_with:
        setting, value = result.only_with
        fix += f' + `{setting.name}={value}`'
    return [when, translate(result.consequence), severity, remedy, fix]
