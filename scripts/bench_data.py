"""Dataset preparation in CPU-seconds, beside stock and the bare tokenizer. With --scale: 50k against 500k rows."""

import argparse
import csv
import json
import os
import random
import resource
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from scripts import model_source
from tests.harness.preparing import caches, new_pipeline
from tests.harness.ranks import Job
from tests.harness.training import OFFLINE, without

FETCHES = 5000


def conversations(count: int, turns: int) -> Iterator[list[str]]:
    """Of about 400 tokens, in the words of Python's own documentation."""
    words = [
        word
        for word in Path(sysconfig.get_path('stdlib'), 'pydoc_data/topics.py').read_text().split()
        if word.isalpha()
    ]
    rng = random.Random(0)
    for _ in range(count):
        starts = (rng.randrange(len(words) - 400) for _ in range(turns))
        yield [' '.join(words[start : start + rng.randint(440, 900) // 2 // turns]) + '.' for start in starts]


def write_rows(path: Path, count: int) -> Path:
    with path.open('w', newline='') as file:
        if path.suffix == '.csv':
            csv.writer(file).writerow(['query', 'response'])
            csv.writer(file).writerows(conversations(count, 2))
        for texts in conversations(count, 4) if path.suffix == '.jsonl' else ():
            turns = [{'from': ('human', 'gpt')[index % 2], 'value': text} for index, text in enumerate(texts)]
            print(json.dumps({'conversations': turns}), file=file)
    return path


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def unmapped_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, 'shared', 0)


def prepare_and_fetch(flags: dict[str, Any]) -> dict[str, float]:
    pipeline = new_pipeline(flags)
    readings, done = [unmapped_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            readings.append(unmapped_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = cpu_seconds()
    dataset = pipeline._prepare_dataset()[0]
    prepared = cpu_seconds()
    done.set()
    tokens = sum(len(dataset[index]['input_ids']) for index in random.Random(0).choices(range(len(dataset)), k=FETCHES))
    return {
        'prepare': prepared - start,
        'fetch': (cpu_seconds() - prepared) / FETCHES,
        'tokens': tokens / FETCHES,
        'memory': max(readings) - readings[0],
    }


def parse_and_tokenise(model: str, path: Path) -> float:
    from tokenizers import Tokenizer

    tokenizer, start = Tokenizer.from_file(f'{model}/tokenizer.json'), cpu_seconds()
    rows = [json.loads(line)['conversations'] for line in path.read_text().splitlines()]
    texts = [''.join(f'<|im_start|>{turn["from"]}\n{turn["value"]}<|im_end|>\n' for turn in row) for row in rows]
    for first in range(0, len(texts), 1000):
        _ = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts[first : first + 1000])]
    return cpu_seconds() - start


def measured(function: Any, *args: Any, **options: Any) -> Any:
    return Job(function, *args, **options).wait(timeout=7200).succeeded().results[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rows', type=int, default=50_000)
    parser.add_argument('--scale', action='store_true')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = {**OFFLINE, **model_source.find(folder).flags, 'output_dir': folder / 'out'}
        os.environ['HF_HUB_OFFLINE'] = '1'

        def launch(path: Path, env: dict[str, str] | None = None) -> dict[str, float]:
            return measured(prepare_and_fetch, {**flags, 'dataset': path}, env={**caches(folder), **(env or {})})

        if options.scale:
            for suffix in ('.jsonl', '.csv'):
                small, large = (launch(write_rows(folder / f'rows{suffix}', options.rows * n)) for n in (1, 10))
                growth, memory = large['prepare'] / small['prepare'], large['memory'] / 1e9
                print(f'{suffix}: 10 times the rows take {growth:.1f} times as long, and {memory:.2f} GB', flush=True)
            return
        path = write_rows(folder / 'rows.jsonl', options.rows)
        bare = partial(measured, parse_and_tokenise, flags['model'], path)
        stock, before, cold, after, warm = launch(path, without('all')), bare(), launch(path), bare(), launch(path)
        floor = (before + after) / 2  # a machine's speed drifts
    print(f'{options.rows} rows of {stock["tokens"]:.0f} tokens. Parsing and tokenising alone: {floor:.1f} s')
    for label, key, ours in (
        ('Cold', 'prepare', cold),
        ('Second launch', 'prepare', warm),
        ('One fetch', 'fetch', warm),
    ):
        print(
            f'{label}: stock {stock[key]:.3g} s, patched {ours[key]:.3g} s: {stock[key] / ours[key]:.1f} times as fast'
        )
    print(f'Cold is {cold["prepare"] / floor:.2f} times the floor')


if __name__ == '__main__':
    main()
