"""python -m scripts.bench [head] [reference] [trainers] [overhead] [balance] [balance:SECTION] [costs] [pace]"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from scripts.bench import balance, costs, options, overhead, pace, trainers
from scripts.bench.measuring import on_gpu

PARTS = {
    'head': options.lean_head,
    'reference': options.reference,
    'trainers': trainers.compare,
    'overhead': overhead.patches,
    'balance': balance.compare,
    'costs': costs.compare,
    'pace': pace.measure,
}
SECTIONS = {f'balance:{name}': partial(balance.compare, only=name) for name in balance.SECTIONS}


def run(name: str) -> None:
    import torch

    hardware = torch.cuda.get_device_name() if on_gpu() else f'{os.cpu_count()} CPU cores'
    print(f'On {hardware}, torch {torch.__version__}')
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MODELSCOPE_CACHE=folder, HF_DATASETS_CACHE=folder)
        {**PARTS, **SECTIONS}[name](Path(folder))


def main() -> None:
    names = sys.argv[1:] or list(PARTS)
    if unknown := set(names) - PARTS.keys() - SECTIONS.keys():
        sys.exit(f'There is no part {min(unknown)!r}. Usage: {__doc__}')
    if len(names) == 1:
        return run(names[0])
    for name in names:  # each in a process of its own, as they set up the allocator differently
        subprocess.run([sys.executable, '-u', '-m', 'scripts.bench', name], check=True)


if __name__ == '__main__':
    main()
