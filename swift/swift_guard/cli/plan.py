"""Check a job's flags and layout, and estimate its memory. Give it the job's own command."""

import textwrap

from swift_guard import SwiftGuardError, settings
from swift_guard.audit import wording
from swift_guard.cli.output import check_and_show, say, show_options, show_problems
from swift_guard.log import spans
from swift_guard.preflight.job import format_flags
from swift_guard.upstream import Json

_BAR_WIDTH = 60  # characters
_REMARK_WIDTH = 65  # characters, in the last column of the table of speed options

# The character that draws each part of the memory in a bar, in the order of drawing.
_BAR_SYMBOLS = {
    'weights': 'W',
    'gradients': 'G',
    'optimizer': 'O',
    'activations': 'A',
    'kept': 'K',
    'logits': 'L',
    'reference': 'R',
    'runtime': '+',
}


def run(as_json: bool, device: str | None, words: list[str]) -> int:
    """Plan the job whose command is `words`, print the report, and return the exit code."""
    return check_and_show(lambda: _make_report(words, device), _show_report, as_json)


def _make_report(words: list[str], device: str | None) -> Json:
    """Check the --device option, and plan the job in a sandbox."""
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.planning import plan

    try:
        settings.device_bytes(device or '')
    except ValueError:
        raise SwiftGuardError(f'--device {device!r:.60} is not known. Use {settings.PLAN_DEVICE.accepts}.') from None
    with sandbox.entered(words) as (job, job_sandbox):
        return plan.make_report(job, device or settings.PLAN_DEVICE.get(), job_sandbox)


def _show_report(report: Json) -> None:
    """Print the report of a job whose flags are valid."""
    peak_bytes = max(stage['peak'] for stage in report['stages'])
    print(
        f'{report["nodes"]} x {report["ranks_per_node"]} ranks: {report["layout"]}. Each step has '
        f'{report["micro_batches"]} micro-batches of up to {report["tokens_in_a_micro_batch"]:,} tokens per rank.'
    )
    for index, stage in enumerate(report['stages']):
        _show_stage(index, stage, report['device']['bytes'], peak_bytes)

    print()
    print(_describe_host_and_disk(report))
    print(_describe_data(report))
    print()
    _show_speed(report['speed'])
    print()
    _show_fixes(report['fixes'])
    show_problems(report)
    _show_hints(report)
    _show_conclusion(report, peak_bytes)


def _gib(byte_count: float) -> str:
    return f'{byte_count / 2**30:,.1f}'


def _show_stage(index: int, stage: Json, device_bytes: int, job_peak_bytes: int) -> None:
    """Print what one pipeline stage holds, a bar of its memory, and the bar's legend."""
    contents = [spans(stage['layers']) or 'none', *stage['also']]
    print(f'\nStage {index}: layers {", ".join(contents)}')

    bytes_by_part = stage['bytes']
    bar = _draw_bar(bytes_by_part, device_bytes, full_width_bytes=max(job_peak_bytes, device_bytes))
    print(f'  {bar} {_gib(stage["peak"])} GiB')

    legend = []
    for part, symbol in _BAR_SYMBOLS.items():
        if bytes_by_part[part]:
            legend.append(f'{symbol} {part} {_gib(bytes_by_part[part])}')
    print('  ' + '  '.join(legend))


def _draw_bar(bytes_by_part: dict[str, int], device_bytes: int, full_width_bytes: int) -> str:
    """Return a bar such as `WWGGGAA+....|`. Dots are free memory, and `|` is the end of the device's memory."""
    bar = ''
    drawn_bytes = 0
    for part, symbol in _BAR_SYMBOLS.items():
        drawn_bytes += bytes_by_part[part]
        bar = bar.ljust(round(drawn_bytes / full_width_bytes * _BAR_WIDTH), symbol)

    device_width = round(device_bytes / full_width_bytes * _BAR_WIDTH)
    within_device = bar[:device_width].ljust(device_width, '.')
    beyond_device = bar[device_width:]
    return f'{within_device}|{beyond_device}'.ljust(_BAR_WIDTH + 1)


def _describe_host_and_disk(report: Json) -> str:
    text = f'Host memory: {_gib(report["host_bytes_a_node"])} GiB per node'
    if report['background_save_bytes']:
        text += (
            f', including {_gib(report["background_save_bytes"])} GiB on node 0 for --async_save, which '
            'SWIFT_GUARD_SAVE_MEMORY caps'
        )
    text += f'. Disk: {_gib(report["checkpoint_bytes"])} GiB per checkpoint'
    if report['disk_bytes']:
        text += f', and up to {_gib(report["disk_bytes"])} GiB in total'
    return f'{text}.'


def _describe_data(report: Json) -> str:
    """Return a line with the size of the data and the number of steps, as far as they are known."""
    data = report['data']
    if data:
        about = '' if data['exact'] else 'about '
        text = f'Data: {about}{data["rows"]:,} rows with {data["tokens"]:,} tokens'
        if data['distinct_tokens']:
            text += f' (about {data["distinct_tokens"]:,} distinct)'
        if data['dropped']:
            text += f', after dropping {data["dropped"]:,} rows'
        text += f'. The longest has {data["longest"]:,} tokens.'
    else:
        text = 'The data was not read, so every sample is assumed to have the maximum length.'
    if report['steps']:
        text += f' The job has {report["steps"]:,} steps.'
    return text


def _show_speed(speed: Json) -> None:
    """Print a table with each speed option's modelled speedup, or with the reason why the option cannot act."""
    if speed['not_modelled']:
        say('speed', f'The gains of the speed options were not modelled, because {speed["not_modelled"]}.')
        return

    print('Modelled speedup of the forward and backward passes, over this job without any speed option:')
    for name, option in speed['options'].items():
        _show_speed_row(f'{name}={option["value"]}', option['speedup'], _describe_option(option))
    _show_speed_row(f'{settings.FAST.name}=1', speed['together'], 'All that apply, together.')
    if any(option['on'] for option in speed['options'].values()):
        _show_speed_row("This job's settings", speed['as_set'], '')


def _show_speed_row(label: str, speedup: float | None, remark: str) -> None:
    """Print one row of the table. A long remark goes on in further lines, within its column."""
    figure = '-' if speedup is None else f'{speedup:.2f}'
    columns = f'  {label:<35} {figure:>4}  '
    lines = textwrap.wrap(remark, _REMARK_WIDTH, break_long_words=False, break_on_hyphens=False)
    line_break = '\n' + ' ' * len(columns)
    print((columns + line_break.join(lines)).rstrip())


def _describe_option(option: Json) -> str:
    """Return why a speed option cannot act, or else whether it is on and what decides its gain."""
    if option['obstacle']:
        return f'No effect: {option["obstacle"]}.'

    sentences = []
    if option['on']:
        sentences.append('On.')
    if 'supervised_share' in option:
        sentences.append(f'{option["supervised_share"]:.0%} of the tokens are supervised.')
    if 'epochs' in option:
        sentences.append(f'The job trains on each pair {option["epochs"]:.2f} times.')
    if 'repeated_share' in option:
        sentences.append(f'{option["repeated_share"]:.0%} of the tokens repeat a prefix in their micro-batch.')
    if 'kept_share' in option:
        sentences.append(f'{option["kept_share"]:.0%} of the recomputation is avoided.')
    if option.get('limited_by_max_length'):
        sentences.append('In a pipeline, auto leaves room for --max_length. Lower that flag, or give a size.')
    if 'supervised_share' in option and option['speedup'] <= 1:
        sentences.append('It saves only memory.')
    if not option['with_fast']:
        sentences.append(f'{settings.FAST.name}=1 leaves it off.')
    return ' '.join(sentences)


def _show_fixes(fixes: Json) -> None:
    """Print the fixes that matter for the job: first those that are on, and then those that are off."""
    for line in wording.corrections(fixes['corrected']):
        say('fix', line)
    for fault in fixes['missing']:
        say('NO FIX', wording.missing_fix(fault))


def _show_hints(report: Json) -> None:
    """Print the optional changes that would save memory or time."""
    for suggestion in report['suggestions']:
        say('hint', f'{suggestion["variable"]} would save {_gib(suggestion["saves"])} GiB per rank.')

    split = report['pipeline_split']
    if split:
        say(
            'hint',
            f'The last stage is the slowest, because it has the output layer. {format_flags(split["flags"])} would '
            f'make the forward and backward passes {split["speedup"]} times as fast (modelled), and the job would '
            f'still fit in memory ({_gib(split["peak"])} GiB).',
        )

    if report['needless']:
        fastest = report['needless'][-1]  # the last entry includes the changes of the others
        say(
            'hint',
            f'The job would be faster {format_flags(fastest["flags"])}, and would still fit in memory '
            f'({_gib(fastest["peak"])} GiB).',
        )


def _show_conclusion(report: Json, peak_bytes: int) -> None:
    """Print whether the job fits in device memory and, if it may not, what to try."""
    device = report['device']
    fits = peak_bytes <= device['bytes']
    need = (
        f'Samples of {report["planned_length"]:,} tokens need about {_gib(peak_bytes)} of {_gib(device["bytes"])} GiB.'
    )
    if fits:
        say('OK', f'The job fits in device memory ({device["name"]}). {need}')
    elif report['ok']:
        say(
            'CAUTION',
            f'The job fits in device memory ({device["name"]}) only if no sample is longer than '
            f'{report["longest_that_fits"]:,} tokens. {need}',
        )
    else:
        say('FAULT', f'The job does not fit in device memory ({device["name"]}). {need}')

    options = [_describe_alternative(alternative) for alternative in report['alternatives']]
    if not fits and not options:
        options.append('more nodes, a lower --max_length, or --tuner_type lora. No similar layout fits in memory.')
    show_options(options)


def _describe_alternative(alternative: Json) -> str:
    words = list(alternative['variables'])
    if alternative['flags']:
        words.append(format_flags(alternative['flags']))
    return f'{" ".join(words)} ({_gib(alternative["peak"])} GiB)'
