"""The first read of a JSONL file of short rows, in CPU-seconds, beside stock. Nothing is tokenised."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.bench_data import cpu_seconds, measured
from tests.harness.preparing import caches
from tests.harness.training import without

LAYOUTS: dict[str, Callable[[str, str], dict[str, Any]]] = {
    'messages': lambda ask, reply: {
        'messages': [{'role': 'user', 'content': ask}, {'role': 'assistant', 'content': reply}]
    },
    'ShareGPT': lambda ask, reply: {
        'conversations': [{'from': 'human', 'value': ask}, {'from': 'gpt', 'value': reply}]
    },
    'query and response': lambda ask, reply: {'query': ask, 'response': reply},
    'with other columns': lambda ask, reply: {'id': len(ask), 'prompt': ask, 'answer': reply, 'source': 'sums'},
    'Alpaca': lambda ask, reply: {'instruction': ask, 'input': '', 'output': reply},
}


def write_rows(path: Path, layout: str, count: int) -> None:
    with path.open('w') as file:
        for number in range(count):
            print(json.dumps(LAYOUTS[layout](f'What is {number} and one more?', f'It is {number + 1}.')), file=file)


def read(path: Path) -> tuple[float, int]:
    import datasets.config
    from swift.dataset import load_dataset

    datasets.config.HF_DATASETS_CACHE = Path(os.environ['HF_DATASETS_CACHE'])  # it was read at import
    start = cpu_seconds()
    dataset, _ = load_dataset([str(path)], use_hf=True)
    return cpu_seconds() - start, len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rows', type=int, default=1_000_000)
    count = parser.parse_args().rows
    os.environ['HF_HUB_OFFLINE'] = '1'
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as name:
            write_rows(path := Path(name, 'rows.jsonl'), layout, count)
            (stock, expected), (ours, rows) = (
                measured(read, path, env={**caches(Path(name)), **env}) for env in (without('all'), {})
            )
        if not rows == expected == count:
            raise SystemExit(f'Of {count} rows, stock read {expected} and swift-guard {rows}.')
        print(f'{layout}: stock {stock:.1f} s, patched {ours:.1f} s: {ours / stock:.2f} times the CPU', flush=True)


if __name__ == '__main__':
    main()
