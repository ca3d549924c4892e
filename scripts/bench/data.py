"""Measure dataset preparation in CPU-seconds, against unpatched ms-swift and against the tokenizer alone."""

import csv
import json
import os
import random
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from scripts import model_source
from scripts.bench.measuring import Flags, cpu_seconds, result_of
from tests.harness.preparing import caches, new_pipeline
from tests.harness.ranks import Job
from tests.harness.training import OFFLINE, without

FETCHES = 5000
TIMEOUT_SECONDS = 7200
TOKENIZER_BATCH_SIZE = 1000


class Launch(NamedTuple):
    """The cost of one launch's dataset."""

    prepare_seconds: float
    fetch_seconds: float  # for one sample
    tokens_per_row: float
    added_bytes: int  # the peak memory during preparation, above the memory before it


def conversations(count: int, turns: int) -> Iterator[list[str]]:
    """Yield the texts of conversations of about 400 tokens, made of passages from Python's own documentation."""
    documentation = Path(sysconfig.get_path('stdlib'), 'pydoc_data/topics.py').read_text()
    words = [word for word in documentation.split() if word.isalpha()]
    rng = random.Random(0)
    for _ in range(count):
        texts = []
        for _ in range(turns):
            start = rng.randrange(len(words) - 400)
            length = rng.randint(440, 900) // 2 // turns
            texts.append(' '.join(words[start : start + length]) + '.')
        yield texts


def write_csv(path: Path, count: int) -> Path:
    with path.open('w', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(['query', 'response'])
        writer.writerows(conversations(count, turns=2))
    return path


def write_sharegpt(path: Path, count: int) -> Path:
    speakers = ['human', 'gpt', 'human', 'gpt']
    with path.open('w', newline='') as file:
        for texts in conversations(count, len(speakers)):
            turns = [{'from': speaker, 'value': text} for speaker, text in zip(speakers, texts, strict=True)]
            print(json.dumps({'conversations': turns}), file=file)
    return path


def private_bytes() -> int:
    """Return this process's resident memory, without the files that it has mapped."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, 'shared', 0)


def prepare_and_fetch(flags: Flags) -> Launch:
    """Prepare the dataset in this process as a job would, and then fetch random samples from it."""
    pipeline = new_pipeline(flags)
    memory_readings = [private_bytes()]
    is_prepared = threading.Event()

    def watch_memory() -> None:
        while not is_prepared.wait(0.1):
            memory_readings.append(private_bytes())

    threading.Thread(target=watch_memory, daemon=True).start()
    start = cpu_seconds()
    dataset = pipeline._prepare_dataset()[0]
    prepared = cpu_seconds()
    is_prepared.set()

    indices = random.Random(0).choices(range(len(dataset)), k=FETCHES)
    tokens = sum(len(dataset[index]['input_ids']) for index in indices)
    return Launch(
        prepare_seconds=prepared - start,
        fetch_seconds=(cpu_seconds() - prepared) / FETCHES,
        tokens_per_row=tokens / FETCHES,
        added_bytes=max(memory_readings) - memory_readings[0],
    )


def parse_and_tokenise(model: str, path: Path) -> float:
    """Return the CPU-seconds of only parsing and tokenising the file, which is the least that preparing can cost."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f'{model}/tokenizer.json')
    start = cpu_seconds()
    rows = [json.loads(line)['conversations'] for line in path.read_text().splitlines()]
    texts = []
    for turns in rows:
        texts.append(''.join(f'<|im_start|>{turn["from"]}\n{turn["value"]}<|im_end|>\n' for turn in turns))
    for first in range(0, len(texts), TOKENIZER_BATCH_SIZE):
        encodings = tokenizer.encode_batch_fast(texts[first : first + TOKENIZER_BATCH_SIZE])
        _ = [encoding.ids for encoding in encodings]  # making the Python lists is part of the cost
    return cpu_seconds() - start


def launch(flags: Flags, path: Path, env: dict[str, str]) -> Launch:
    """Prepare the file in a new process. Launches on files of one folder share their caches."""
    job = Job(prepare_and_fetch, {**flags, 'dataset': path}, env={**caches(path.parent), **env})
    return result_of(job, TIMEOUT_SECONDS)


def compare_sizes(flags: Flags, folder: Path, rows: int) -> None:
    """Print how the time grows with ten times the rows, and the memory that those take."""
    for suffix, write in (('.jsonl', write_sharegpt), ('.csv', write_csv)):
        path = folder / f'rows{suffix}'
        small = launch(flags, write(path, rows), {})
        large = launch(flags, write(path, 10 * rows), {})
        growth = large.prepare_seconds / small.prepare_seconds
        gigabytes = large.added_bytes / 1e9
        print(f'{suffix}: 10 times the rows take {growth:.1f} times as long, and {gigabytes:.2f} GB', flush=True)


def print_speedup(label: str, unpatched: float, patched: float) -> None:
    print(f'{label}: unpatched {unpatched:.3g} s, patched {patched:.3g} s: {unpatched / patched:.1f} times as fast')


def compare_with_unpatched(flags: Flags, folder: Path, rows: int) -> None:
    """Print the cost of a first launch, of a second launch and of fetching one sample."""
    path = write_sharegpt(folder / 'rows.jsonl', rows)

    def time_the_tokenizer() -> float:
        return result_of(Job(parse_and_tokenise, flags['model'], path), TIMEOUT_SECONDS)

    unpatched = launch(flags, path, without('all'))
    # The machine's speed drifts, so the tokenizer is timed before and after the first launch.
    tokenizer_before = time_the_tokenizer()
    first = launch(flags, path, {})
    tokenizer_after = time_the_tokenizer()
    second = launch(flags, path, {})
    tokenizer_seconds = (tokenizer_before + tokenizer_after) / 2

    print(
        f'{rows} rows of {unpatched.tokens_per_row:.0f} tokens. Parsing and tokenising alone: {tokenizer_seconds:.1f} s'
    )
    print_speedup('First launch', unpatched.prepare_seconds, first.prepare_seconds)
    print_speedup('Second launch', unpatched.prepare_seconds, second.prepare_seconds)
    print_speedup('One fetch', unpatched.fetch_seconds, second.fetch_seconds)
    ratio = first.prepare_seconds / tokenizer_seconds
    print(f'The first launch takes {ratio:.2f} times as long as parsing and tokenising alone')


def run(folder: Path, rows: int = 50_000, scale: bool = False) -> None:
    flags = {**OFFLINE, **model_source.find(folder).flags, 'output_dir': folder / 'out'}
    os.environ['HF_HUB_OFFLINE'] = '1'  # only now, as finding the model may download it
    if scale:
        compare_sizes(flags, folder, rows)
    else:
        compare_with_unpatched(flags, folder, rows)
