"""Render the report as one HTML file, which loads no other file and runs no script.

Text from a run's folder is untrusted. All of it reaches the page through `_elements`, which escapes it.
"""

from collections.abc import Iterable
from html import escape

from swift_guard.log import printable
from swift_guard.telemetry.reporting import charts, launches, wording
from swift_guard.upstream import Json

MAX_TABLE_ROWS = 8
_COLORS = {
    launches.START_UP: '#718096',
    launches.DATA: '#d69e2e',
    launches.STEPS: '#2b6cb0',
    launches.EVALUATION: '#2f855a',
    launches.SAVES: '#805ad5',
    launches.LOST_WORK: '#c53030',
    launches.BETWEEN_LAUNCHES: '#cbd5e0',
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c; background: white; max-width: 960px; margin: 24px auto;
  padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 21px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px } p, ol, ul { margin: 4px 0 }
svg { width: 100%; height: auto } .folder, .note { color: #4a5568 } .bad { color: #c53030 }
.bar { display: flex; height: 22px; margin-bottom: 6px } .key { display: inline-block; margin-right: 16px }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px }
table { border-collapse: collapse } th, td { padding: 1px 22px 1px 0; text-align: left }
"""


def _elements(tag: str, values: Iterable[object], css_class: str = '') -> str:
    """Return one HTML element for each value, with the value as its escaped text."""
    opening = tag
    if css_class:
        opening += f' class="{css_class}"'
    return ''.join(f'<{opening}>{escape(printable(str(value)))}</{tag}>' for value in values)


def _list_section(title: str, items: list[str], tag: str = 'ul') -> str:
    """Return a heading and a list, or nothing if there are no items."""
    if not items:
        return ''
    return f'<h2>{title}</h2><{tag}>{_elements("li", items)}</{tag}>'


def _time_section(summary: Json) -> str:
    """Return the bar that splits the wall time into parts, with its legend and the notes."""
    bar = ''
    legend = ''
    for part in wording.time_shares(summary):
        color = _COLORS[part.part]
        label = f'{part.name} {part.duration} ({part.share:.0%})'
        bar += f'<div style="flex:{part.share:.5f};background:{color}"></div>'
        legend += f'<span class="key"><i style="background:{color}"></i>{label}</span>'
    notes = _elements('p', wording.notes(summary), 'note')
    return f'<h2>Where the time went</h2><div class="bar">{bar}</div>{legend}{notes}'


def _training_section(summary: Json) -> str:
    if not any(summary['series'].values()):
        return ''
    return f'<h2>Training</h2>{charts.training_curves(summary)}'


def _slowest_ranks_table(ranks: list[Json]) -> str:
    """Return a table of the ranks with the longest steps."""
    slowest_first = sorted(ranks, key=lambda rank: -rank['work_seconds'] - rank['data_wait_seconds'])
    rows = [_elements('th', ('Slowest ranks', 'Host', 'Stage', 'Working', 'Waiting for data', 'Tokens'))]
    for rank in slowest_first[:MAX_TABLE_ROWS]:
        cells = [
            rank['rank'],
            rank['host'],
            rank['stage'],
            f'{rank["work_seconds"]:.3f} s',
            f'{rank["data_wait_seconds"]:.3f} s',
            f'{rank["tokens"]:,.0f}',
        ]
        rows.append(_elements('td', cells))
    return '<table>' + ''.join(f'<tr>{row}</tr>' for row in rows) + '</table>'


def _ranks_section(summary: Json) -> str:
    """Return the warnings of slow ranks, and the ranks' step times if those are known."""
    warnings = _elements('p', wording.slow_ranks(summary)[:MAX_TABLE_ROWS], 'bad')
    if summary['ranks']:
        chart = charts.rank_times(summary)
        return f'<h2>Ranks, in the latest steps</h2>{warnings}{chart}{_slowest_ranks_table(summary["ranks"])}'
    if warnings:
        return f'<h2>Ranks</h2>{warnings}'
    return ''


def render(summary: Json) -> str:
    """Return the HTML of the page."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f'<title>swift-guard report</title><style>{_STYLE}</style>',
        _elements('h1', [wording.headline(summary)]),
        _elements('p', [wording.origin(summary)], 'folder'),
        _elements('p', wording.failures(summary), 'bad'),
        _elements('p', [wording.key_metrics(summary)]),
        _list_section('Faults in the result', [f'{label}. {text}' for label, text in wording.faults(summary)]),
        _time_section(summary),
        _list_section('Changes that would save the most time', wording.changes(summary), 'ol'),
        _training_section(summary),
        _ranks_section(summary),
        _list_section('Fixes that matter for this run', wording.corrections(summary)),
        _list_section('Skipped steps', wording.skipped_steps(summary)),
        _list_section(f'Dropped rows: {summary["dropped_rows"]["rows"]:,}', wording.dropped_rows(summary)),
        '</html>\n',
    ]
    return '\n'.join(parts)
