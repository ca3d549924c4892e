"""The report as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Iterable
from html import escape

from swift_guard.log import printable
from swift_guard.telemetry.reporting import charts, wording
from swift_guard.upstream import Json

MAX_TABLE_ROWS = 8
_COLORS = dict(
    zip(
        wording.PART_NAMES.values(),
        ('#718096', '#d69e2e', '#2b6cb0', '#2f855a', '#805ad5', '#c53030', '#cbd5e0'),
        strict=True,
    )
)
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c; background: white; max-width: 960px; margin: 24px auto;
  padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 21px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px } p, ol, ul { margin: 4px 0 }
svg { width: 100%; height: auto } .folder, .note { color: #4a5568 } .bad { color: #c53030 }
.bar { display: flex; height: 22px; margin-bottom: 6px } .key { display: inline-block; margin-right: 16px }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px }
table { border-collapse: collapse } th, td { padding: 1px 22px 1px 0; text-align: left }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _each(tag: str, values: Iterable[object], attributes: str = '') -> str:
    return ''.join(f'<{tag}{attributes}>{_text(value)}</{tag}>' for value in values)


def _listed(title: str, values: list[str], tag: str = 'ul') -> str:
    return f'<h2>{title}</h2><{tag}>{_each("li", values)}</{tag}>' if values else ''


def _time(found: Json) -> str:
    shares = wording.shares(found)
    bar = ''.join(f'<div style="flex:{share:.5f};background:{_COLORS[name]}"></div>' for name, _, share in shares)
    keys = (
        f'<span class="key"><i style="background:{_COLORS[name]}"></i>{name} {time} ({share:.0%})</span>'
        for name, time, share in shares
    )
    note = _each('p', wording.notes(found), ' class="note"')
    return f'<h2>Where the time went</h2><div class="bar">{bar}</div>{"".join(keys)}{note}'


def _ranks(found: Json) -> str:
    warnings = _each('p', (each['message'] for each in found['slow_ranks'][:MAX_TABLE_ROWS]), ' class="bad"')
    if not found['ranks']:
        return f'<h2>Ranks</h2>{warnings}' if warnings else ''
    slowest = sorted(found['ranks'], key=lambda each: -each['work_seconds'] - each['data_wait_seconds'])
    cells = (
        [
            each['rank'],
            each['host'],
            each['stage'],
            f'{each["work_seconds"]:.3f} s',
            f'{each["data_wait_seconds"]:.3f} s',
            f'{each["tokens"]:,.0f}',
        ]
        for each in slowest[:MAX_TABLE_ROWS]
    )
    head = _each('th', ('Slowest ranks', 'Host', 'Stage', 'Own work', 'Waiting for data', 'Tokens'))
    rows = ''.join(f'<tr>{_each("td", row)}</tr>' for row in cells)
    return f'<h2>Ranks, in the latest steps</h2>{warnings}{charts.ranks(found)}<table><tr>{head}</tr>{rows}</table>'


def render(found: Json) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f'<title>swift-guard report</title><style>{_STYLE}</style>',
        _each('h1', [wording.headline(found)]),
        _each('p', [wording.origin(found)], ' class="folder"'),
        _each('p', filter(None, [found['verdict']]), ' class="bad"'),
        _each('p', [wording.figures(found)]),
        _time(found),
        _listed('What would save most', wording.changes(found), 'ol'),
        f'<h2>Training</h2>{charts.curves(found)}' if any(found['series'].values()) else '',
        _ranks(found),
        _listed('Skipped steps', wording.skipped(found)),
        _listed(f'Dropped rows: {found["dropped_rows"]["rows"]:,}', wording.dropped(found)),
        '</html>\n',
    ]
    return '\n'.join(parts)
