"""How many rows a job's local data has, and how long they are."""

import os
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import swift_guard
from swift_guard.datasets import findings, media, options
from swift_guard.datasets.tokens import encoder, scope
from swift_guard.datasets.tokens.encoder import MEDIA
from swift_guard.preflight import counting, forks
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import traps
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Arguments, Dataset, Json, Row, Template, np

MAX_BYTES, SAMPLED_ROWS, LARGEST_ROWS, SECONDS = 2 << 30, 4000, 50, 60


@dataclass
class Lengths:
    """Of the training rows that are kept."""

    rows: int = 0
    tokens: int = 0
    longest: int = 0
    dropped: int = 0  # as `swift-guard data` counts them: by the reader or the template, in the validation data too
    exact: bool = True  # else from a sample
    media: bool = False
    replaced: int = 0  # dropped training rows that keep their place in an epoch, under lazy tokenisation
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
        self.replaced += other.replaced
        self.sample += other.sample
        self.weights += other.weights


def _has_media(rows: Dataset) -> bool:
    return any(rows.data.column(name).null_count < rows.data.num_rows for name in MEDIA if name in rows.column_names)


@dataclass
class _Encoding:
    """Encodes rows, and drops those that the job would drop."""

    template: Template
    lazy: bool  # whether the job puts another row in the place of one that fails
    tokenised_once: bool  # whether the job drops rows that have no supervised token

    def measure(self, row: Row) -> Lengths:
        """Return the lengths of the samples that one row gives: none if it is dropped, several if it is split."""
        template = self.template
        if media.has_url(row):  # nothing is downloaded, so the row is taken to be as long as it may be
            sequences = [template.max_length] * (2 if template.mode == 'rlhf' else 1)
            return Lengths(1, sum(sequences), template.max_length, exact=False, sample=[sequences])
        try:
            encoded = template.encode(encoder.cleaned(row), return_length=True)
            if self.tokenised_once and not (self.lazy and encoder.has_media(row)):
                encoder.require_an_answer(template, encoded)
        except encoder.Unsupervised:
            return Lengths(dropped=1)
        except Exception:
            return Lengths(dropped=1, replaced=int(self.lazy))
        found = Lengths()
        for sample in encoded if isinstance(encoded, list) else [encoded]:
            found.add(Lengths(1, counting.tokens_of(sample)[0], max(sample['lengths']), sample=[sample['lengths']]))
        return found


def _largest(rows: Dataset) -> list[int]:
    """By their characters. A sample would miss them, and they decide the memory."""
    names = [name for name in rows.column_names if name.endswith(('messages', 'rejected_response'))]
    batches = rows.select_columns(names).with_format('arrow').iter(batch_size=1000)
    return np.argsort([len(str(row)) for batch in batches for row in batch.to_pylist()])[-LARGEST_ROWS:].tolist()


def _of_rows(rows: Dataset, encoding: _Encoding) -> Lengths:
    """Encode every row if that takes under SECONDS. Otherwise scale up a random sample."""
    found = Lengths(media=_has_media(rows))
    started = time.monotonic()
    seen = 0
    for index in np.random.default_rng(0).permutation(len(rows)):
        found.add(encoding.measure(rows[int(index)]))
        seen += 1
        elapsed = time.monotonic() - started
        too_slow_for_all = elapsed * len(rows) / seen > SECONDS
        if elapsed > SECONDS or (seen == SAMPLED_ROWS and too_slow_for_all):
            break
    scale = len(rows) / seen
    found.weights = [scale] * len(found.sample)
    if seen == len(rows):
        return found

    for index in _largest(rows):
        # Where the largest are dropped, others come close to the limit.
        longest = encoding.measure(rows[index]).longest or encoding.template.max_length
        found.longest = max(found.longest, longest)
    found.exact = False
    found.rows = round(found.rows * scale)
    found.tokens = round(found.tokens * scale)
    found.dropped = round(found.dropped * scale)
    found.replaced = round(found.replaced * scale)
    return found


def _of_a_cached_dataset(rows: Dataset) -> Lengths:
    lengths = [np.atleast_1d(each) for each in rows['lengths']]
    tokens, longest = int(sum(map(np.sum, lengths))), int(max(map(np.max, lengths), default=0))
    sample = [each.tolist() for each in lengths[:: -(-len(lengths) // SAMPLED_ROWS) or 1]]
    weights = [len(lengths) / len(sample) for _ in sample]
    return Lengths(len(lengths), tokens, longest, media=_has_media(rows), sample=sample, weights=weights)


def _encoding(job: Job, sandbox: Sandbox) -> _Encoding:
    """Return how the job encodes its rows."""
    args: Arguments = sandbox.model
    # The sandbox's arguments have the defaults of `megatron sft`. Pre-training and DPO have their own.
    if 'loss_scale' not in job.flags:
        args.loss_scale = args.loss_scale.replace('default', job['loss_scale'])  # upstream may have added a suffix
    if job['use_chat_template'] is not None:
        args.use_chat_template = job['use_chat_template']
    if job['group_by_length'] and options.is_default(args, 'lazy_tokenize'):
        args.lazy_tokenize = False
    template = sandbox.template(job)
    may_store = scope.flags_allow_storing(args) and not scope.untrusted_file(template, args)
    return _Encoding(template, bool(args.lazy_tokenize), may_store and 'tokenise-once' in swift_guard.active_patches())


def _read(job: Job, sandbox: Sandbox, reads_val_dataset: bool) -> Lengths:
    from swift.pipelines.utils import get_cached_dataset

    os.environ.update(sandbox.caches)
    encoding = _encoding(job, sandbox)
    args = sandbox.model
    args.streaming = False
    args.dataset_num_proc = 1
    args.max_length = encoding.template.max_length
    args.cached_val_dataset = []
    if not reads_val_dataset:
        args.val_dataset = []

    found = Lengths()
    for rows in get_cached_dataset(args)[0]:
        found.add(_of_a_cached_dataset(rows))
    with findings.listed_in(None) as by_the_reader:
        train, validation = args.load_dataset()
    found.dropped += len(by_the_reader.dropped)
    if train:
        found.add(_of_rows(train, encoding))
    if validation:
        of_validation = _of_rows(validation, encoding)
        found.dropped += of_validation.dropped
    return found


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob('*')) if file.is_file())


def measure(job: Job, sandbox: Sandbox, warnings: list[str]) -> Lengths | None:
    """None unless all the training data is on this machine. Nothing is downloaded."""
    names = [(name, flag) for name, flag in traps.dataset_names(job) if flag in ('dataset', 'cached_dataset')]
    if not names or not all(os.path.exists(name) for name, _ in names):
        return None
    size = sum(_size(Path(name)) for name, flag in names if flag == 'dataset')
    if size > MAX_BYTES:
        warnings.append(
            f'The data has over {MAX_BYTES >> 30} GiB and was not read. `swift-guard data` shows its lengths.'
        )
        return None
    validation = [Path(name) for name, flag in traps.dataset_names(job) if flag == 'val_dataset']
    reads_val_dataset = all(path.exists() for path in validation) and size + sum(map(_size, validation)) <= MAX_BYTES
    return forks.call(partial(_read, job, sandbox, reads_val_dataset), sandbox.log)
