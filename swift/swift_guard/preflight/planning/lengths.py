"""Count the rows of a job's local data and measure their lengths, with the job's own template.

Nothing is downloaded, and large data is estimated from a random sample of its rows. Start reading at `measure`.
"""

import os
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import swift_guard
from swift_guard.datasets import findings, media, options
from swift_guard.datasets.tokens import encoder, scope
from swift_guard.datasets.tokens.encoder import MEDIA
from swift_guard.preflight import counting, processes
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import pitfalls
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Arguments, Array, Dataset, Json, Row, Template, np

MAX_DATA_BYTES = 2 << 30  # 2 GiB. Larger data is not read at all
MAX_ENCODING_SECONDS = 60  # for one dataset
SAMPLED_ROWS = 4000  # the random rows that are measured if all rows would take too long
LARGEST_ROWS = 50  # the largest rows, which are measured in addition to that sample
# The limits on the samples that are kept for the speed estimates, for one dataset.
MAX_KEPT_TOKENS = 1 << 24  # 64 MiB of token ids
MAX_ENCODED_CACHED_ROWS = 1000
MAX_CACHED_ENCODING_SECONDS = 5


@dataclass
class Sample:
    """What the speed estimates know about one training sample."""

    lengths: list[int]  # in tokens. A preference pair has two sequences
    supervised: int  # the tokens that count towards the loss. If that is not known, all tokens
    token_ids: list[Array] = field(default_factory=list)  # of each sequence. Empty if the sample was not encoded
    media: bool = False
    weight: float = 1  # how many of the job's samples this one stands for


@dataclass
class Lengths:
    """The number and the lengths of the training rows that the job keeps."""

    rows: int = 0
    tokens: int = 0
    longest: int = 0  # tokens in the longest sequence
    dropped: int = 0  # rows that the reader or the template drops. As in `swift-guard data`, validation rows count too
    exact: bool = True  # False if the figures are estimates
    media: bool = False  # whether any row has images, video or audio
    replaced: int = 0  # dropped training rows for which lazy tokenisation substitutes another row
    samples: list[Sample] = field(default_factory=list)  # all samples or, if the data is large, a random choice

    def summary(self) -> Json:
        """Return the `data` entry of the report."""
        return {
            'rows': self.rows,
            'tokens': self.tokens,
            'longest': self.longest,
            'dropped': self.dropped,
            'exact': self.exact,
            'media': self.media,
            'replaced': self.replaced,
        }

    def add(self, other: 'Lengths') -> None:
        """Add the row counts and the lengths of another dataset to these."""
        self.rows += other.rows
        self.tokens += other.tokens
        self.longest = max(self.longest, other.longest)
        self.dropped += other.dropped
        self.exact = self.exact and other.exact
        self.media = self.media or other.media
        self.replaced += other.replaced
        self.samples += other.samples

    def weigh_samples(self) -> None:
        """Let the samples of one dataset together stand for all its rows."""
        for sample in self.samples:
            sample.weight = self.rows / len(self.samples)


def measure(job: Job, sandbox: Sandbox, warnings: list[str]) -> Lengths | None:
    """Measure the job's training data. Return None if some of it is not on this machine, or if it is too large."""
    sources = pitfalls.dataset_sources(job)
    training_sources = [source for source in sources if source.flag in ('dataset', 'cached_dataset')]
    if not training_sources or not all(os.path.exists(source.name) for source in training_sources):
        return None

    # A cached dataset does not count towards the limit, because its lengths are stored.
    training_bytes = sum(_bytes_on_disk(Path(source.name)) for source in sources if source.flag == 'dataset')
    if training_bytes > MAX_DATA_BYTES:
        warnings.append(
            f'The data was not read, because it is larger than {MAX_DATA_BYTES >> 30} GiB. '
            'Run `swift-guard data` to see its lengths.'
        )
        return None

    validation_paths = [Path(source.name) for source in sources if source.flag == 'val_dataset']
    read_validation = False
    if all(path.exists() for path in validation_paths):
        validation_bytes = sum(_bytes_on_disk(path) for path in validation_paths)
        read_validation = training_bytes + validation_bytes <= MAX_DATA_BYTES
    return processes.call_in_fork(partial(_read_and_measure, job, sandbox, read_validation), sandbox.log)


def _bytes_on_disk(path: Path) -> int:
    """Return the size of a file, or of all files under a folder."""
    return sum(file.stat().st_size for file in (path, *path.rglob('*')) if file.is_file())


def _read_and_measure(job: Job, sandbox: Sandbox, read_validation: bool) -> Lengths:
    """Load the job's datasets and measure them. This function changes the sandbox's arguments, so it runs in a fork."""
    from swift.pipelines.utils import get_cached_dataset

    os.environ.update(sandbox.cache_variables)
    row_encoder = _make_row_encoder(job, sandbox)
    args = sandbox.model_args
    args.streaming = False
    args.dataset_num_proc = 1
    args.max_length = row_encoder.template.max_length
    args.cached_val_dataset = []
    if not read_validation:
        args.val_dataset = []

    total = Lengths()
    for cached_dataset in get_cached_dataset(args)[0]:
        total.add(_measure_cached_dataset(cached_dataset, row_encoder))

    with findings.collect_problems(None) as reader_problems:
        train, validation = args.load_dataset()
    total.dropped += len(reader_problems.dropped)
    if train:
        total.add(_measure_dataset(train, row_encoder))
    if validation:
        total.dropped += _measure_dataset(validation, row_encoder).dropped
    return total


@dataclass
class _RowEncoder:
    """Encodes rows as the job does, and drops the rows that the job would drop."""

    template: Template
    lazy: bool  # whether the job substitutes another row for a row that fails
    stores_tokens: bool  # whether the patch `tokenise-once` applies, which drops rows without a supervised token

    def measure(self, row: Row) -> Lengths:
        """Return the lengths of the samples that one row gives: none if it is dropped, and several if it is split."""
        template = self.template
        if media.has_url(row):  # nothing is downloaded, so the row is assumed to have the maximum length
            sequence_count = 2 if template.mode == 'rlhf' else 1
            lengths = [template.max_length] * sequence_count
            assumed = Sample(lengths, supervised=sum(lengths), media=True)
            return Lengths(rows=1, tokens=sum(lengths), longest=template.max_length, exact=False, samples=[assumed])

        try:
            encoded = template.encode(encoder.for_template(row), return_length=True)
            if self.stores_tokens and not (self.lazy and encoder.has_media(row)):
                encoder.require_supervised_token(template, encoded)
        except encoder.Unsupervised:
            return Lengths(dropped=1)
        except Exception:
            return Lengths(dropped=1, replaced=1 if self.lazy else 0)

        samples = encoded if isinstance(encoded, list) else [encoded]
        result = Lengths()
        for sample in samples:
            count = counting.count_sample_tokens(sample)
            result.rows += 1
            result.tokens += count.total
            result.longest = max(result.longest, *sample['lengths'])
            result.samples.append(
                Sample(sample['lengths'], count.supervised, _token_ids(sample), media=encoder.has_media(row))
            )
        return result


def _token_ids(sample: Row) -> list[Array]:
    """Return the token ids of each sequence of an encoded sample."""
    sequences = []
    for name, value in sample.items():
        if not name.endswith('input_ids') or value is None or not len(value):
            continue
        if isinstance(value[0], list):  # a reranker's sample has one sequence for each document
            sequences += value
        else:
            sequences.append(value)
    return [np.asarray(sequence, dtype=np.int32) for sequence in sequences]


def _make_row_encoder(job: Job, sandbox: Sandbox) -> _RowEncoder:
    """Return an encoder that treats rows as this job does."""
    args: Arguments = sandbox.model_args
    # The sandbox's arguments have the defaults of `megatron sft`. Pre-training and DPO have other defaults.
    if 'loss_scale' not in job.flags:
        args.loss_scale = args.loss_scale.replace('default', job['loss_scale'])  # ms-swift may have added a suffix
    if job['use_chat_template'] is not None:
        args.use_chat_template = job['use_chat_template']
    if job['group_by_length'] and options.is_default(args, 'lazy_tokenize'):
        args.lazy_tokenize = False

    template = sandbox.template(job)
    may_store_tokens = scope.flags_allow_storing(args) and not scope.untrusted_file(template, args)
    return _RowEncoder(
        template,
        lazy=bool(args.lazy_tokenize),
        stores_tokens=may_store_tokens and 'tokenise-once' in swift_guard.active_patches(),
    )


def _measure_dataset(rows: Dataset, row_encoder: _RowEncoder) -> Lengths:
    """Encode every row if that is quick enough. Otherwise, estimate the totals from a random sample."""
    result = Lengths(media=_has_media(rows))
    start_time = time.monotonic()
    measured_rows = 0
    for index in np.random.default_rng(0).permutation(len(rows)):
        measured = row_encoder.measure(rows[int(index)])
        if result.tokens > MAX_KEPT_TOKENS:
            measured.samples = []
        result.add(measured)
        measured_rows += 1

        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > MAX_ENCODING_SECONDS:
            break
        projected_seconds = elapsed_seconds * len(rows) / measured_rows
        if measured_rows == SAMPLED_ROWS and projected_seconds > MAX_ENCODING_SECONDS:
            break

    if measured_rows == len(rows):
        result.weigh_samples()
        return result

    # The longest rows decide the memory, and a random sample would probably miss them.
    for index in _largest_row_indices(rows):
        longest = row_encoder.measure(rows[index]).longest
        if not longest:  # the row is dropped, so other rows are likely to come close to the limit
            longest = row_encoder.template.max_length
        result.longest = max(result.longest, longest)

    scale = len(rows) / measured_rows
    result.exact = False
    result.rows = round(result.rows * scale)
    result.tokens = round(result.tokens * scale)
    result.dropped = round(result.dropped * scale)
    result.replaced = round(result.replaced * scale)
    result.weigh_samples()
    return result


def _largest_row_indices(rows: Dataset) -> list[int]:
    """Return the indices of the rows that have the most characters."""
    columns = [name for name in rows.column_names if name.endswith(('messages', 'rejected_response'))]
    character_counts = []
    for batch in rows.select_columns(columns).with_format('arrow').iter(batch_size=1000):
        character_counts += [len(str(row)) for row in batch.to_pylist()]
    return np.argsort(character_counts)[-LARGEST_ROWS:].tolist()


def _measure_cached_dataset(rows: Dataset, row_encoder: _RowEncoder) -> Lengths:
    """Measure a --cached_dataset from its `lengths` column. Only the speed estimates need some rows to be encoded."""
    lengths = [np.atleast_1d(row_lengths) for row_lengths in rows['lengths']]
    result = Lengths(
        rows=len(lengths),
        tokens=int(sum(map(np.sum, lengths))),
        longest=int(max(map(np.max, lengths), default=0)),
        media=_has_media(rows),
    )
    random_order = np.random.default_rng(0).permutation(len(rows)).tolist()
    if not result.media:  # the media need not be on this machine
        result.samples = _encode_some_rows(rows, random_order[:MAX_ENCODED_CACHED_ROWS], row_encoder)
    if not result.samples:
        for index in random_order[:SAMPLED_ROWS]:
            result.samples.append(Sample(lengths[index].tolist(), int(lengths[index].sum()), media=result.media))
    result.weigh_samples()
    return result


def _encode_some_rows(rows: Dataset, indices: list[int], row_encoder: _RowEncoder) -> list[Sample]:
    """Return the samples of as many of these rows as can be encoded in a few seconds."""
    start_time = time.monotonic()
    samples = []
    for index in indices:
        samples += row_encoder.measure(rows[index]).samples
        if time.monotonic() - start_time > MAX_CACHED_ENCODING_SECONDS:
            break
    return samples


def _has_media(rows: Dataset) -> bool:
    """Return whether any row has a value in a media column."""
    media_columns = [name for name in MEDIA if name in rows.column_names]
    return any(rows.data.column(name).null_count < rows.data.num_rows for name in media_columns)
