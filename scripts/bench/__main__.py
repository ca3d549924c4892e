"""python -m scripts.bench [head] [reference] [trainers] [overhead]"""

import os
import sys
import tempfile
from pathlib import Path

from scripts.bench import options, overhead, trainers
from scripts.bench.measuring import on_gpu

PARTS = {'head': options.lean_head, 'reference': options.reference, 'trainers': trainers.compare}
PARTS['overhead'] = overhead.patches


def main() -> None:
    import torch

    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f'There is no part {min(unknown)!r}. Usage: {__doc__}')
    print(
        f'On {torch.cuda.get_device_name() if on_gpu() else f"{os.cpu_count()} CPU cores"}, torch {torch.__version__}'
    )
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(MODELSCOPE_CACHE=folder, HF_DATASETS_CACHE=folder)
            PARTS[name](Path(folder))


if __name__ == '__main__':
    main()
