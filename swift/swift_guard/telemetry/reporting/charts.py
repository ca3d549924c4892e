"""Draw the charts of the HTML page, as SVG.

No text from the run's folder is drawn, because matplotlib would read text between dollar signs as a formula.
"""

import io
import math
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from swift_guard.upstream import Json, np

WIDTH_INCHES = 10
MAX_VERTICAL_LINES = 200  # per kind of line and chart
_FEW_POINTS = 30  # a shorter curve shows each of its points as a dot
_MAX_RANKS_WITH_GAPS = 128  # with more ranks, the bars are too narrow for gaps between them

BLUE = '#2b6cb0'
GREEN = '#2f855a'
ORANGE = '#dd6b20'
RED = '#c53030'
GREY = '#a0aec0'
_STYLE: Any = {
    'svg.fonttype': 'none',
    'font.size': 9,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.titlelocation': 'left',
    'axes.titlesize': 10,
    'legend.frameon': False,
}
_TITLES = {
    'loss': 'Loss',
    'grad_norm': 'Gradient norm',
    'tokens_per_second': 'Tokens per second',
    'steps_per_second': 'Steps per second',
}


def _to_svg(figure: Figure) -> str:
    """Return the figure as an <svg> element, without the XML header and without metadata."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(('Creator', 'Date', 'Format', 'Type'))
    figure.savefig(buffer, format='svg', metadata=no_metadata)
    document = buffer.getvalue()
    return document[document.index('<svg') :]


def _draw_vertical_lines(axes: Any, steps: list[int], label: str, **style: object) -> None:
    if steps:
        stride = math.ceil(len(steps) / MAX_VERTICAL_LINES)
        axes.vlines(steps[::stride], 0, 1, transform=axes.get_xaxis_transform(), label=label, zorder=0, **style)


def _draw_curve(axes: Any, summary: Json, name: str) -> None:
    """Draw one series with its spikes, and the job's saves and restarts."""
    series = summary['series']
    steps, values = np.array(series[name], float).reshape(-1, 2).T
    marker = '.' if len(steps) < _FEW_POINTS else None
    axes.plot(steps, values, color=BLUE, linewidth=1, marker=marker)
    _draw_vertical_lines(axes, summary['saves'], 'save', color=GREY, linewidth=0.7, linestyle=':')
    _draw_vertical_lines(axes, summary['restarts'], 'restart', color=ORANGE, linewidth=1.4)

    spike_steps = [spike['step'] for spike in summary['spikes'] if spike['of'] == name]
    if spike_steps and len(steps):
        # A NaN loss has no point in the series, so its cross is put on the line between its neighbours.
        axes.plot(spike_steps, np.interp(spike_steps, steps, values), 'x', color=RED, label='spike')
    if name == 'loss' and series['eval_loss']:
        eval_steps, eval_losses = np.array(series['eval_loss']).T
        axes.plot(eval_steps, eval_losses, 'o-', color=GREEN, markersize=3, linewidth=1, label='evaluation')
    axes.set_title(_TITLES[name])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


@rc_context(_STYLE)
def training_curves(summary: Json) -> str:
    """Draw the loss, the gradient norm and the throughput over the steps."""
    # The log of unpatched ms-swift has no token counts.
    throughput = 'tokens_per_second' if summary['series']['tokens_per_second'] else 'steps_per_second'
    figure = Figure((WIDTH_INCHES, 5.4), layout='constrained')
    loss_axes, norm_axes, throughput_axes = figure.subplots(3, sharex=True)
    _draw_curve(loss_axes, summary, 'loss')
    _draw_curve(norm_axes, summary, 'grad_norm')
    _draw_curve(throughput_axes, summary, throughput)
    throughput_axes.set_ylim(bottom=0)
    throughput_axes.set_xlabel('step')

    # The three charts share one legend, which shows each label once.
    handles_by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    if handles_by_label:
        figure.legend(handles_by_label.values(), handles_by_label.keys(), loc='upper right', ncols=4)
    return _to_svg(figure)


@rc_context(_STYLE)
def rank_times(summary: Json) -> str:
    """Draw one bar per rank, with its mean seconds of work and of waiting for data."""
    work = np.array([rank['work_seconds'] for rank in summary['ranks']])
    data_wait = np.array([rank['data_wait_seconds'] for rank in summary['ranks']])
    slow_ranks = []
    for slow in summary['slow_ranks']:
        slow_ranks += slow['ranks']
    ranks = np.arange(len(work))
    work_of_slow_ranks = np.where(np.isin(ranks, slow_ranks), work, 0)

    figure = Figure((WIDTH_INCHES, 2), layout='constrained')
    axes = figure.subplots()
    gap = 0.1 if len(ranks) <= _MAX_RANKS_WITH_GAPS else 0
    edges = (ranks[:, None] + [gap - 0.5, 0.5 - gap]).ravel()
    # Each layer is drawn over the one before it.
    layers = [('waiting for data', work + data_wait, GREY), ('working', work, BLUE), ('slow', work_of_slow_ranks, RED)]
    for label, values, color in layers:
        if values.any():
            # One staircase with a zero between ranks keeps the SVG small. Bars would be one shape per rank.
            heights = np.stack([values, np.zeros_like(values)], 1).ravel()[:-1]
            axes.stairs(heights, edges, fill=True, color=color, label=label)
    axes.set(title='Seconds per step', xlabel='rank')
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc='upper right', ncols=3)
    return _to_svg(figure)
