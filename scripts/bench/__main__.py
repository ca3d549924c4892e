"""Run benchmarks, and print their results."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path


@dataclass(frozen=True)
class Part:
    """One benchmark. Its module is imported only when it runs, so one part never needs another part's libraries."""

    description: str
    runs_by_default: bool = False
    uses_gpu: bool = False  # if there is one
    sections: tuple[str, ...] = ()  # each can be run alone, as PART:SECTION
    options: tuple[str, ...] = ()  # the command's options that the part's `run` takes


PARTS = {
    'head': Part('chunked cross-entropy (the lean head): time and memory', runs_by_default=True, uses_gpu=True),
    'reference': Part("DPO's precomputed reference: time and memory", runs_by_default=True, uses_gpu=True),
    'trainers': Part('`megatron sft` against `swift sft` and TRL', runs_by_default=True, uses_gpu=True),
    'overhead': Part('what all patches add to start-up and to a step', runs_by_default=True, uses_gpu=True),
    'balance': Part(
        'balanced steps against unpatched ms-swift and against packing',
        runs_by_default=True,
        uses_gpu=True,
        sections=('dpo', 'pipeline', 'padded', 'options', 'planning'),
    ),
    'work': Part(
        'shared prefixes, kept activations and SWIFT_GUARD_FAST, against unpatched ms-swift and TRL',
        runs_by_default=True,
        uses_gpu=True,
        sections=('prefix-45', 'prefix-25', 'keep-full', 'keep-lora', 'fast'),
    ),
    'saves': Part(
        'the pause for a save of a 1 GB MoE at EP 4, against unpatched ms-swift',
        runs_by_default=True,
        sections=('default', 'async'),
    ),
    'costs': Part('offload-threads, gc-freeze and mask-on-device, off and on', runs_by_default=True, uses_gpu=True),
    'pace': Part('what throughput logging and `swift-guard report` cost', runs_by_default=True, uses_gpu=True),
    'data': Part('preparing a dataset: the first launch, a second launch and one fetch', options=('rows', 'scale')),
    'reading': Part('the first read of a JSONL file, in five formats', options=('rows',)),
    'supervision': Part('what the watchdog adds to a step'),
    'store': Part('the load that 1,024 watchdogs put on the rendezvous store'),
    'checksums': Part('what checksums add to a save'),
    'preflight': Part('time and memory of `plan` and `rehearse` on the example jobs', sections=('plan', 'rehearse')),
    'startup': Part('what swift-guard adds to the start of Python and to `import swift`'),
    'audit': Part('the time of `swift-guard audit` on 1,000 runs'),
}


def describe_parts() -> str:
    """Return the list of parts for --help."""
    lines = ['parts (those with * run if none is named, and take over an hour on 2 cores):']
    for name, part in PARTS.items():
        star = '*' if part.runs_by_default else ' '
        lines.append(f'  {star} {name:13}{part.description}')
        if part.sections:
            lines.append(f'{"":17}sections: {", ".join(part.sections)}')
    return '\n'.join(lines)


def known_names() -> list[str]:
    """Return every PART and PART:SECTION."""
    names = list(PARTS)
    for name, part in PARTS.items():
        names += [f'{name}:{section}' for section in part.sections]
    return names


def print_hardware(part: Part) -> None:
    import torch

    if part.uses_gpu and torch.cuda.is_available():
        hardware = torch.cuda.get_device_name()
    else:
        hardware = f'{os.cpu_count()} CPU cores'
    print(f'On {hardware}, torch {torch.__version__}')


def run_here(name: str, options: argparse.Namespace) -> None:
    """Run one PART or PART:SECTION in this process, with empty dataset caches."""
    part_name, _, section = name.partition(':')
    part = PARTS[part_name]
    arguments = {option: getattr(options, option) for option in part.options if getattr(options, option)}
    if section:
        arguments['section'] = section
    print_hardware(part)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MODELSCOPE_CACHE=folder, HF_DATASETS_CACHE=folder)
        import_module(f'scripts.bench.{part_name}').run(Path(folder), **arguments)


def run_in_new_process(name: str, options: argparse.Namespace) -> None:
    command = [sys.executable, '-u', '-m', 'scripts.bench', name]
    if options.rows:
        command += ['--rows', str(options.rows)]
    if options.scale:
        command.append('--scale')
    subprocess.run(command, check=True)


def main() -> None:
    """Check the names of the parts, and run each part."""
    parser = argparse.ArgumentParser(
        prog='python -m scripts.bench',
        description=__doc__,
        epilog=describe_parts(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('names', nargs='*', metavar='PART', help='a part, or one section of it, as in balance:dpo')
    parser.add_argument('--rows', type=int, help='the number of rows for `data` (50,000) and `reading` (1,000,000)')
    parser.add_argument('--scale', action='store_true', help='make `data` compare its rows with ten times as many')
    options = parser.parse_intermixed_args()

    names = options.names or [name for name, part in PARTS.items() if part.runs_by_default]
    for name in names:
        if name not in known_names():
            parser.error(f'There is no part {name!r}. Choose from: {", ".join(known_names())}.')
    if len(names) == 1:
        run_here(names[0], options)
        return
    # Each part gets a process of its own, because the parts configure the memory allocator differently.
    for name in names:
        run_in_new_process(name, options)


if __name__ == '__main__':
    main()
