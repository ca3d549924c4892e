"""How many rows a job's local data has, and how long they are."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from swift_guard.cluster.waiting import Deadline
from swift_guard.data.tokens.encoder import MEDIA, cleaned
from swift_guard.preflight import counting, forks
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import traps
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Dataset, Json, Template, np

MAX_BYTES, SAMPLED_ROWS, LARGEST_ROWS, SECONDS = 2 << 30, 4000, 50, 60


@dataclass
class Lengths:
    """Of the training rows that are kept."""

    rows: int = 0
    tokens: int = 0
    longest: int = 0
    dropped: int = 0
    exact: bool = True  # else from a sample
    media: bool = False
    sample: list[list[int]] = field(default_factory=list)  # each one's sequences
    weights: list[float] = field(default_factory=list)  # the rows that each stands for

    def summary(self) -> Json:
        return {name: value for name, value in vars(self).items() if not isinstance(value, list)}

    def add(self, other: 'Lengths') -> None:
        self.rows, self.tokens, self.dropped = (
            self.rows + other.rows,
            self.tokens + other.tokens,
            self.dropped + other.dropped,
        )
        self.longest, self.exact = max(self.longest, other.longest), self.exact and other.exact
        self.media |= other.media
        self.sample += other.sample
        self.weights += other.weights


def _has_media(rows: Dataset) -> bool:
    return any(rows.data.column(name).null_count < rows.data.num_rows for name in MEDIA if name in rows.column_names)


def _encoded(template: Template, rows: Dataset, index: int) -> list[tuple[int, list[int]]]:
    """The tokens and the sequences' lengths of each sample that the row gives: none if it is dropped, or several."""
    try:
        encoded = template.encode(cleaned(rows[index]), return_length=True)
    except Exception:
        return []
    samples = encoded if isinstance(encoded, list) else [encoded]
    return [(counting.tokens_of(sample)[0], sample['lengths']) for sample in samples]


def _largest(rows: Dataset) -> list[int]:
    """By their characters. A sample would miss them, and they decide the memory."""
    names = [name for name in rows.column_names if name.endswith(('messages', 'rejected_response'))]
    batches = rows.select_columns(names).with_format('arrow').iter(batch_size=1000)
    return np.argsort([len(str(row)) for batch in batches for row in batch.to_pylist()])[-LARGEST_ROWS:].tolist()


def _of_rows(rows: Dataset, template: Template) -> Lengths:
    deadline, seen = Deadline(SECONDS), []
    for index in np.random.default_rng(0).permutation(len(rows))[:SAMPLED_ROWS].tolist():
        seen.append(_encoded(template, rows, index))
        if deadline.passed():
            break
    samples, scale = [sample for row in seen for sample in row], len(rows) / max(1, len(seen))
    longest = max((max(lengths) for _, lengths in samples), default=0)
    if not (exact := len(seen) == len(rows)):
        largest = [_encoded(template, rows, index) for index in _largest(rows)]
        # Where the largest are dropped, others come close to the limit.
        longest = max(longest, *(max((max(each) for _, each in row), default=template.max_length) for row in largest))
    tokens, dropped = sum(count for count, _ in samples), sum(not row for row in seen)
    counts = round(len(samples) * scale), round(tokens * scale), longest, round(dropped * scale)
    return Lengths(*counts, exact, _has_media(rows), [lengths for _, lengths in samples], [scale] * len(samples))


def _of_a_cached_dataset(rows: Dataset) -> Lengths:
    lengths = [np.atleast_1d(each) for each in rows['lengths']]
    tokens, longest = int(sum(map(np.sum, lengths))), int(max(map(np.max, lengths), default=0))
    sample = [each.tolist() for each in lengths[:: -(-len(lengths) // SAMPLED_ROWS) or 1]]
    weights = [len(lengths) / len(sample) for _ in sample]
    return Lengths(len(lengths), tokens, longest, media=_has_media(rows), sample=sample, weights=weights)


def _read(job: Job, sandbox: Sandbox) -> Lengths:
    from swift.pipelines.utils import get_cached_dataset

    os.environ.update(sandbox.caches)
    args, found = sandbox.model, Lengths()
    template = sandbox.template(job)
    args.streaming, args.dataset_num_proc, args.cached_val_dataset = False, 1, []
    args.max_length, args.val_dataset = template.max_length, []
    for rows in get_cached_dataset(args)[0]:
        found.add(_of_a_cached_dataset(rows))
    if rows := args.load_dataset()[0]:
        found.add(_of_rows(rows, template))
    return found


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob('*')) if file.is_file())


def measure(job: Job, sandbox: Sandbox, warnings: list[str]) -> Lengths | None:
    """None unless all the training data is on this machine. Nothing is downloaded."""
    names = [(name, flag) for name, flag in traps.dataset_names(job) if flag in ('dataset', 'cached_dataset')]
    if not names or not all(os.path.exists(name) for name, _ in names):
        return None
    if sum(_size(Path(name)) for name, flag in names if flag == 'dataset') > MAX_BYTES:
        warnings.append(
            f'The data has over {MAX_BYTES >> 30} GiB and was not read. `swift-guard data` shows its lengths.'
        )
        return None
    return forks.call(partial(_read, job, sandbox), sandbox.log)
