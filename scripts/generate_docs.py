"""Write the parts of the manual that come from the source, and the list of what each patch reads.

Usage: python -m scripts.generate_docs [--check]

patches.md and flags.md are generated in full. Other pages have generated sections: see scripts/doc_sections.py.
The tables that need long runs are written by the scripts that make those runs.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from scripts import doc_patches, doc_reference, doc_wrong_results, members_read
from scripts.doc_sections import DOCS, replace_section
from swift_guard.patching.hooks import MEMBERS_FILE

NOTICE = '<!-- `make docs` generates this page. Edit the declarations in the source, not this page. -->'


class Section(NamedTuple):
    """A generated section of a page that is otherwise written by hand."""

    page: str
    name: str
    render: Callable[[], list[str]]


WHOLE_PAGES = {'patches.md': doc_patches.patches_page, 'flags.md': doc_reference.flags_page}
SECTIONS = [
    Section('settings.md', 'settings', doc_reference.settings_table),
    Section('settings.md', 'commands', doc_reference.commands),
    Section('earlier-runs.md', 'faults', doc_wrong_results.english_tables),
    Section('zh/earlier-runs.md', 'faults', doc_wrong_results.chinese_tables),
    Section('resume.md', 'may-change', doc_reference.resume_changes_table),
    Section('troubleshooting.md', 'remedies', doc_reference.remedies),
    Section('deploy.md', 'groups', doc_patches.groups_table),
    Section('deploy.md', 'stops-job', doc_patches.stops_job_table),
    Section('deploy.md', 'deletes', doc_patches.deletes_table),
    Section('deploy.md', 'changes-numbers', doc_patches.changes_numbers_table),
    Section('deploy.md', 'plugin-contract', doc_patches.plugin_contract),
]


def expected_files() -> dict[Path, str]:
    """Return the text that each generated or partly generated file should have."""
    files = {MEMBERS_FILE: members_read.file_text()}

    for page, render in WHOLE_PAGES.items():
        files[DOCS / page] = '\n'.join([NOTICE, '', *render(), ''])

    for section in SECTIONS:
        path = DOCS / section.page
        if path not in files:
            files[path] = path.read_text(encoding='utf-8')
        files[path] = replace_section(files[path], section.name, section.render())
    return files


def main() -> None:
    """Write each file, or with --check exit at the first one that is out of date."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--check', action='store_true', help='write nothing, and fail if a file is out of date')
    options = parser.parse_args()

    for path, text in expected_files().items():
        if not options.check:
            path.write_text(text, encoding='utf-8')
        elif path.read_text(encoding='utf-8') != text:
            sys.exit(f'{path.name} is out of date. Run `make docs`.')


if __name__ == '__main__':
    main()
