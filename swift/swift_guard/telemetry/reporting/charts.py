"""The page's charts, as SVG. No text of the user's is drawn, as matplotlib would read it as formulas."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from swift_guard.upstream import Json, np

MAX_MARKS, WIDTH = 200, 10
BLUE, GREEN, ORANGE, RED, GREY = '#2b6cb0', '#2f855a', '#dd6b20', '#c53030', '#a0aec0'
_STYLE: Any = {
    'svg.fonttype': 'none',
    'font.size': 9,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.titlelocation': 'left',
    'axes.titlesize': 10,
    'legend.frameon': False,
}
_TITLES = {'loss': 'Loss', 'grad_norm': 'Gradient norm', 'tokens_per_second': 'Tokens a second'}


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format='svg', metadata=dict.fromkeys(('Creator', 'Date', 'Format', 'Type')))
    return text.getvalue()[text.getvalue().index('<svg') :]


def _mark(axes: Any, steps: list[int], label: str, **style: object) -> None:
    if steps:
        some = steps[:: -(-len(steps) // MAX_MARKS)]
        axes.vlines(some, 0, 1, transform=axes.get_xaxis_transform(), label=label, zorder=0, **style)


@rc_context(_STYLE)
def curves(found: Json) -> str:
    series, titles = found['series'], dict(_TITLES)
    if not series['tokens_per_second']:
        del titles['tokens_per_second']
        titles['steps_per_second'] = 'Steps a second'
    figure = Figure((WIDTH, 5.4), layout='constrained')
    for axes, (name, title) in zip(figure.subplots(3, sharex=True), titles.items(), strict=True):
        steps, values = np.array(series[name], float).reshape(-1, 2).T
        axes.plot(steps, values, color=BLUE, linewidth=1, marker='.' if len(steps) < 30 else None)
        _mark(axes, found['saves'], 'save', color=GREY, linewidth=0.7, linestyle=':')
        _mark(axes, found['restarts'], 'restart', color=ORANGE, linewidth=1.4)
        if (spikes := [each['step'] for each in found['spikes'] if each['of'] == name]) and len(steps):
            axes.plot(spikes, np.interp(spikes, steps, values), 'x', color=RED, label='spike')
        if name == 'loss' and series['eval_loss']:
            axes.plot(
                *np.array(series['eval_loss']).T, 'o-', color=GREEN, markersize=3, linewidth=1, label='evaluation'
            )
        if name.endswith('second'):
            axes.set_ylim(bottom=0)
            axes.set_xlabel('step')
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    labels = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if labels:
        figure.legend(labels.values(), labels, loc='upper right', ncols=4)
    return _svg(figure)


@rc_context(_STYLE)
def ranks(found: Json) -> str:
    work, wait = (np.array([rank[name] for rank in found['ranks']]) for name in ('work_seconds', 'data_wait_seconds'))
    slow = np.isin(np.arange(len(work)), [rank for each in found['slow_ranks'] for rank in each['ranks']])
    figure = Figure((WIDTH, 2), layout='constrained')
    axes, gap = figure.subplots(), 0.1 if len(work) <= 128 else 0
    edges = (np.arange(len(work))[:, None] + [gap - 0.5, 0.5 - gap]).ravel()
    bars = (('waiting for data', work + wait, GREY), ('own work', work, BLUE), ('named as slow', work * slow, RED))
    for label, values, color in (bar for bar in bars if bar[1].any()):
        heights = np.stack([values, 0 * values], 1).ravel()[:-1]  # one shape, however many ranks there are
        axes.stairs(heights, edges, fill=True, color=color, label=label)
    axes.set(title='Seconds a step', xlabel='rank')
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc='upper right', ncols=3)
    return _svg(figure)
