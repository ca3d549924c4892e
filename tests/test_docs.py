"""The manual is small, its links and commands are valid, and the scripts can rewrite its tables."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

from scripts import doc_sections, stacks
from scripts.doc_sections import DOCS
from swift_guard import settings
from swift_guard.run.remedies import REMEDIES
from tests.harness import ROOT, console_samples

MAX_PAGES = 20
MAX_README_WORDS = 900
PAGES = sorted([*DOCS.rglob('*.md'), *ROOT.glob('README*.md'), *ROOT.glob('CONTRIBUTING.md')])
TRANSLATIONS = sorted(DOCS.glob('zh/*.md'))
CODE_BLOCK = re.compile(r'^ *```[^\n]*\n(.*?)^ *```', re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r'`([^`]+)`')
PAGE_WITH_SECTIONS = """Before.
<!-- BEGIN GENERATED one: `make docs` rewrites this section. -->
old
<!-- END GENERATED one -->
Between.
<!-- BEGIN GENERATED one-more: `make docs` rewrites this section. -->
other
<!-- END GENERATED one-more -->
"""

for_each_page = pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(path: Path) -> str:
    return path.read_text(encoding='utf-8')


def headings(text: str) -> list[str]:
    """Return the titles of a page's headings. A comment in a code block is not a heading."""
    return re.findall(r'^#{1,6} +(.+)$', CODE_BLOCK.sub('', text), re.MULTILINE)


def anchors(text: str) -> set[str]:
    """Return the anchors that GitHub gives to a page's headings."""
    result = set()
    times_seen = Counter()
    for title in headings(text):
        without_urls = re.sub(r'\]\([^)]*\)', '', title)
        anchor = re.sub(r'[^\w\- ]', '', without_urls.lower()).replace(' ', '-')
        result.add(f'{anchor}-{times_seen[anchor]}' if times_seen[anchor] else anchor)
        times_seen[anchor] += 1
    return result


def relative_links(text: str) -> list[str]:
    """Return the targets of a page's links and images, except those that leave the repository."""
    prose = INLINE_CODE.sub('', CODE_BLOCK.sub('', text))
    targets = re.findall(r'\]\(([^)\s]+)', prose) + re.findall(r'(?:src|href)="([^"]+)"', prose)
    return [unquote(target) for target in targets if not re.match(r'[a-z]+:', target)]


def broken_links(page: Path) -> list[str]:
    """Return the links of a page whose file or anchor does not exist."""
    broken = []
    for link in relative_links(read(page)):
        path, _, anchor = link.partition('#')
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(link)
            continue
        if anchor and target.suffix == '.md' and anchor not in anchors(read(target)):
            broken.append(link)
    return broken


def unknown_make_targets(text: str, makefile: str) -> set[str]:
    """Return the targets that a page's code passes to `make`, and that the Makefile does not have."""
    code = CODE_BLOCK.findall(text) + INLINE_CODE.findall(CODE_BLOCK.sub('', text))
    mentioned = set()
    for line in '\n'.join(code).splitlines():
        command = line.partition('#')[0]
        # The targets are the lower-case words after `make`. Variables such as TESTS=... are in upper case.
        for words in re.findall(r'(?:^|&&|;|\$|\btime|=\S*) *make((?: +[a-z][a-z0-9-]*)+)', command.strip()):
            mentioned.update(words.split())
    defined = re.findall(r'^([a-z][a-z0-9-]*):', makefile, re.MULTILINE)
    return mentioned - set(defined)


def unknown_variables(text: str) -> set[str]:
    """Return the SWIFT_GUARD_* names in a page that are not settings."""
    mentioned = re.findall(r'\bSWIFT_GUARD_[A-Z0-9_]+', text)
    return set(mentioned) - {setting.name for setting in settings.ALL}


def missing_remedies(text: str) -> set[str]:
    """Return the known error messages that have no heading in a page."""
    return set(REMEDIES) - set(headings(text))


def has_too_many_pages(folder: Path) -> bool:
    return len(list(folder.rglob('*.md'))) > MAX_PAGES


def test_the_manual_is_small():
    assert not has_too_many_pages(DOCS)


def test_one_page_too_many_is_found_in_a_subfolder_too(tmp_path):
    for number in range(MAX_PAGES):
        (tmp_path / f'{number}.md').touch()
    assert not has_too_many_pages(tmp_path)

    (tmp_path / 'zh').mkdir()
    (tmp_path / 'zh/extra.md').touch()
    assert has_too_many_pages(tmp_path)


@for_each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    other = '# Run `plan` (v0.16)\n## 卡死\n## Twice\n## Twice\n```bash\n# a comment\n```\n'
    (tmp_path / 'other.md').write_text(other, encoding='utf-8')
    valid = ['other.md#run-plan-v016', 'other.md#卡死', 'other.md#twice-1', '#here', 'https://example.invalid/a.md']
    broken = ['gone.md', 'other.md#gone', 'other.md#a-comment', 'other.md#twice-2', '#gone']
    links = ' '.join(f'[`text`]({target})' for target in valid + broken)
    page = tmp_path / 'page.md'
    page.write_text(f'# Here\n{links} <img src="gone.png"> `a[0](code)`\n', encoding='utf-8')
    assert broken_links(page) == [*broken, 'gone.png']


@for_each_page
def test_make_targets_exist(page):
    assert unknown_make_targets(read(page), read(ROOT / 'Makefile')) == set()


def test_unknown_make_targets_are_found():
    text = 'We make sure. Run `make test inline X=y`.\n```bash\nmake block  # make more\nX=1 make prefixed\n```\n'
    assert unknown_make_targets(text, 'test: install\n') == {'inline', 'block', 'prefixed'}


@for_each_page
def test_variables_exist(page):
    assert unknown_variables(read(page)) == set()


def test_unknown_variables_are_found():
    text = 'Of the `SWIFT_GUARD_*` variables, set `SWIFT_GUARD_KERNELS=torch` and `SWIFT_GUARD_KERNEL=torch`.'
    assert unknown_variables(text) == {'SWIFT_GUARD_KERNEL'}


def test_the_chinese_page_has_every_remedy():
    assert missing_remedies(read(DOCS / 'zh/troubleshooting.md')) == set()


def test_a_remedy_without_a_heading_is_found():
    first, *others = REMEDIES
    text = '\n'.join([first, *(f'### {message}' for message in others)])
    assert missing_remedies(text) == {first}


@pytest.mark.parametrize('translation', TRANSLATIONS, ids=lambda page: page.name)
def test_a_translation_and_its_original_link_to_each_other(translation):
    assert f'../{translation.name}' in relative_links(read(translation))
    assert f'zh/{translation.name}' in relative_links(read(DOCS / translation.name))


def test_replacing_a_section_changes_nothing_else():
    replaced = doc_sections.replace_section(PAGE_WITH_SECTIONS, 'one', [r'new \1', 'lines'])
    assert replaced == PAGE_WITH_SECTIONS.replace('old', '\nnew \\1\nlines\n')
    assert doc_sections.section_lines(replaced, 'one') == [r'new \1', 'lines']


def test_a_section_without_markers_is_an_error():
    with pytest.raises(ValueError, match="no generated section named 'two'"):
        doc_sections.replace_section(PAGE_WITH_SECTIONS, 'two', [])


def test_a_stack_that_did_not_run_keeps_its_row(tmp_path):
    page = tmp_path / stacks.PAGE.name
    page.write_text(read(stacks.PAGE), encoding='utf-8')
    before = doc_sections.section_lines(read(page), 'stacks')

    last = stacks.STACKS[-1].name
    stacks.update_table(page, 'stacks', stacks.RESULTS_HEADER, {last: '| new |'})
    assert doc_sections.section_lines(read(page), 'stacks') == [*before[:-1], '| new |']


def test_the_stacks_script_can_describe_an_environment():
    facts = json.loads(subprocess.check_output([sys.executable, '-c', stacks.DESCRIBE]))
    assert set(stacks.LIBRARIES) <= set(facts['versions'])
    assert facts['on'] > 0


def test_the_readme_is_short():
    assert len(read(ROOT / 'README.md').split()) <= MAX_README_WORDS


@pytest.mark.parametrize('name', ['README.md', 'README.zh.md'])
def test_the_readme_shows_what_its_commands_print(name):
    samples = console_samples.of(ROOT / name)
    assert samples
    env = {**os.environ, 'PATH': f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}'}
    for command, sample in samples.items():
        output = subprocess.run(command, shell=True, env=env, capture_output=True, text=True, check=True).stdout
        assert console_samples.matches(sample, output), output
        assert not console_samples.matches(sample, output.replace(': on', ': off'))


def test_the_chinese_readme_has_every_section_and_table_row():
    english = read(ROOT / 'README.md').splitlines()
    chinese = read(ROOT / 'README.zh.md').splitlines()
    for start in ('## ', '| ', '- ', '```'):
        assert sum(line.startswith(start) for line in chinese) == sum(line.startswith(start) for line in english)
