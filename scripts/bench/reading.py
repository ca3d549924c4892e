"""Measure the first read of a JSONL file of short rows in CPU-seconds, against unpatched ms-swift.

Nothing is tokenised.
"""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.bench.measuring import cpu_seconds, result_of
from tests.harness.preparing import caches
from tests.harness.ranks import Job
from tests.harness.training import without

TIMEOUT_SECONDS = 7200
# The name of a format -> a function that makes its row from a query and a response.
FORMATS: dict[str, Callable[[str, str], dict[str, Any]]] = {
    'messages': lambda query, response: {
        'messages': [{'role': 'user', 'content': query}, {'role': 'assistant', 'content': response}]
    },
    'ShareGPT': lambda query, response: {
        'conversations': [{'from': 'human', 'value': query}, {'from': 'gpt', 'value': response}]
    },
    'query and response': lambda query, response: {'query': query, 'response': response},
    'with other columns': lambda query, response: {
        'id': len(query),
        'prompt': query,
        'answer': response,
        'source': 'sums',
    },
    'Alpaca': lambda query, response: {'instruction': query, 'input': '', 'output': response},
}


def write_rows(path: Path, format_name: str, count: int) -> None:
    make_row = FORMATS[format_name]
    with path.open('w') as file:
        for number in range(count):
            print(json.dumps(make_row(f'What is {number} and one more?', f'It is {number + 1}.')), file=file)


def read(path: Path) -> tuple[float, int]:
    """Load the file in this process, and return the CPU-seconds that this took and the number of rows."""
    import datasets.config
    from swift.dataset import load_dataset

    # The library read this variable when the fork server imported it, before the job's own value was set.
    datasets.config.HF_DATASETS_CACHE = Path(os.environ['HF_DATASETS_CACHE'])
    start = cpu_seconds()
    dataset, _ = load_dataset([str(path)], use_hf=True)
    return cpu_seconds() - start, len(dataset)


def compare(format_name: str, rows: int, folder: Path) -> None:
    """Print the time that reading one format takes without and with the patches."""
    path = folder / 'rows.jsonl'
    write_rows(path, format_name, rows)
    unpatched, unpatched_rows = result_of(Job(read, path, env={**caches(folder), **without('all')}), TIMEOUT_SECONDS)
    patched, patched_rows = result_of(Job(read, path, env=caches(folder)), TIMEOUT_SECONDS)
    if unpatched_rows != rows or patched_rows != rows:
        raise SystemExit(f'Of {rows} rows, unpatched ms-swift read {unpatched_rows} and swift-guard {patched_rows}.')
    times = f'unpatched {unpatched:.1f} s, patched {patched:.1f} s'
    print(f'{format_name}: {times}: {patched / unpatched:.2f} times the CPU time', flush=True)


def run(folder: Path, rows: int = 1_000_000) -> None:
    os.environ['HF_HUB_OFFLINE'] = '1'
    for format_name in FORMATS:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that each format starts with empty caches
            compare(format_name, rows, Path(scratch))
