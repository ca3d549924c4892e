"""Replace the generated sections of the manual's pages, and format the Markdown that goes into them.

A page is written by hand, except for the text between two marker comments:

    <!-- BEGIN GENERATED settings: `make docs` rewrites this section. -->
    <!-- END GENERATED settings -->
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / 'docs'


def _find_section(text: str, name: str) -> re.Match[str]:
    """Return a match whose group 1 is everything between the section's two markers."""
    begin = rf'<!-- BEGIN GENERATED {re.escape(name)}: [^\n]* -->'
    end = rf'<!-- END GENERATED {re.escape(name)} -->'
    match = re.search(f'{begin}(.*?){end}', text, re.DOTALL)
    if match is None:
        raise ValueError(
            f'The page has no generated section named {name!r}. Add the two marker comments for it, '
            'as scripts/doc_sections.py shows.'
        )
    return match


def section_lines(text: str, name: str) -> list[str]:
    """Return the lines that a section of a page holds."""
    return _find_section(text, name)[1].strip().splitlines()


def replace_section(text: str, name: str, lines: Iterable[str]) -> str:
    """Return the text of a page, with `lines` as the content of one section."""
    start, end = _find_section(text, name).span(1)
    content = '\n'.join(lines)
    return f'{text[:start]}\n\n{content}\n\n{text[end:]}'


def write_section(page: Path, name: str, lines: Iterable[str]) -> None:
    """Replace one section of a page on disk."""
    text = page.read_text(encoding='utf-8')
    page.write_text(replace_section(text, name, lines), encoding='utf-8')


def table_row(cells: Iterable[object]) -> str:
    """Return one line of a Markdown table."""
    escaped = [str(cell).replace('|', r'\|') for cell in cells]
    return f'| {" | ".join(escaped)} |'


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Return the lines of a Markdown table."""
    separator = '|---' * len(header) + '|'
    return [table_row(header), separator, *map(table_row, rows)]


def collapsed(summary: str, lines: Iterable[str]) -> list[str]:
    """Return `lines` in a block that stays closed until the reader clicks on `summary`."""
    return ['<details>', f'<summary>{summary}</summary>', '', *lines, '', '</details>']


def code_list(names: Iterable[str]) -> str:
    """Return the names as inline code, separated by commas."""
    return ', '.join(f'`{name}`' for name in names)
