"""Check a job's flags and layout, and estimate its memory. Takes the job's own command."""

import itertools

from swift_guard import SwiftGuardError, settings
from swift_guard.cli.output import check_and_show, say, show_findings
from swift_guard.log import spans
from swift_guard.preflight.job import as_flags
from swift_guard.upstream import Json

_BAR_WIDTH, _WORTH_BALANCING = 60, 1.05
_PARTS = ('weights', 'gradients', 'optimizer', 'activations', 'logits', 'reference')
_MARKS = {**{part: part[0].upper() for part in _PARTS}, 'runtime': '+'}


def _gib(size: float) -> str:
    return f'{size / 2**30:,.1f}'


def _bar(parts: dict[str, int], capacity: int, scale: int) -> str:
    """`|` marks the device's size."""
    bar = ''
    for mark, end in zip(_MARKS.values(), itertools.accumulate(parts[name] for name in _MARKS), strict=True):
        bar = bar.ljust(round(end / scale * _BAR_WIDTH), mark)
    limit = round(capacity / scale * _BAR_WIDTH)
    return f'{bar[:limit].ljust(limit, ".")}|{bar[limit:]}'.ljust(_BAR_WIDTH + 1)


def _describe_data(report: Json) -> str:
    steps = f' The job has {report["steps"]:,} steps.' if report['steps'] else ''
    if not (data := report['data']):
        return f'The data was not read, so each sample is taken to be as long as it may be.{steps}'
    dropped = f', after dropping {data["dropped"]:,}' if data['dropped'] else ''
    return (
        f'Data: {"" if data["exact"] else "about "}{data["rows"]:,} rows of {data["tokens"]:,} tokens{dropped}. '
        f'The longest has {data["longest"]:,}.{steps}'
    )


def _show_memory(report: Json) -> None:
    device, peak = report['device'], max(stage['peak'] for stage in report['stages'])
    print(
        f'{report["nodes"]} x {report["ranks_per_node"]} ranks: {report["layout"]}. A step is '
        f'{report["micro_batches"]} micro-batches of up to {report["tokens_in_a_micro_batch"]:,} tokens a rank.'
    )
    for index, stage in enumerate(report['stages']):
        parts = stage['bytes']
        print(f'\nStage {index}: layers', ', '.join([spans(stage['layers']) or 'none', *stage['also']]))
        print(f'  {_bar(parts, device["bytes"], max(peak, device["bytes"]))} {_gib(stage["peak"])} GiB')
        print('  ' + '  '.join(f'{mark} {name} {_gib(parts[name])}' for name, mark in _MARKS.items() if parts[name]))
    print(f'\nHost memory: {_gib(report["host_bytes_a_node"])} GiB a node.', end=' ')
    in_all = f', and {_gib(report["disk_bytes"])} GiB for all that are kept' if report['disk_bytes'] else ''
    print(f'A checkpoint: {_gib(report["checkpoint_bytes"])} GiB{in_all}.')
    print(_describe_data(report), end='\n\n')
    show_findings(report)
    for suggestion in report['suggestions']:
        say('hint', f'{suggestion["variable"]} would save {_gib(suggestion["saves"])} GiB.')
    if (balance := report['balance']) and (balance['on'] or balance['speedup'] >= _WORTH_BALANCING):
        subject = 'Balancing makes' if balance['on'] else f'{settings.BALANCE.name}=1 would make'
        say('hint', f'{subject} the forward and backward passes about {balance["speedup"]} times as fast (modelled).')
    for other in report['needless'][-1:]:
        say('hint', f'It fits, and would be faster, {as_flags(other["flags"])} ({_gib(other["peak"])} GiB).')
    need = f'Samples of {report["planned_length"]:,} tokens need about {_gib(peak)} of {_gib(device["bytes"])} GiB'
    if peak <= device['bytes']:
        say('OK', f'It fits ({device["name"]}). {need}.')
    elif report['ok']:
        say('CAUTION', f'It fits ({device["name"]}) only up to {report["longest_that_fits"]:,} tokens. {need}.')
    else:
        say('FAULT', f'It does not fit ({device["name"]}). {need}.')
    for index, other in enumerate(report['alternatives']):
        changes = ' '.join(filter(None, [*other['variables'], as_flags(other['flags'])]))
        say('  or' if index else '  try', f'{changes} ({_gib(other["peak"])} GiB)')
    if peak > device['bytes'] and not report['alternatives']:
        say('  try', 'more nodes, a lower --max_length or --tuner_type lora: no nearby layout fits.')


def _plan(words: list[str], device: str | None) -> Json:
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.planning import plan

    try:
        settings.device_bytes(device or '')
    except ValueError:
        raise SwiftGuardError(f'--device {device!r:.60} is not known. Give {settings.PLAN_DEVICE.accepts}.') from None
    with sandbox.entered(words) as (job, box):
        return plan.make(job, device or settings.PLAN_DEVICE.get(), box)


def run(as_json: bool, device: str | None, words: list[str]) -> int:
    return check_and_show(lambda: _plan(words, device), _show_memory, as_json)
