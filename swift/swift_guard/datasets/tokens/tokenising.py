"""Tokenise a dataset once. The result has the usable rows, their lengths and, where that is safe, their tokens."""

import math
import multiprocessing
from collections.abc import Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard import settings
from swift_guard.cluster.children import children_die_with_parent
from swift_guard.common.origins import PLACE
from swift_guard.common.random_state import preserve_random_state
from swift_guard.datasets import cache, media
from swift_guard.datasets.findings import DatasetProblems, Finding
from swift_guard.datasets.tokens import encoder, token_key
from swift_guard.datasets.tokens.encoder import TOKENS, EncodedRow
from swift_guard.log import logger
from swift_guard.upstream import Arguments, Dataset, Features, Row, Table, Template, datasets, pa

BATCH_ROWS = 500
CHECKED_ROWS = 16  # about this many rows of a cache entry are encoded again before the entry is reused


def tokenise(
    dataset: Dataset, template: Template, args: Arguments, shortcuts: encoder.Shortcuts, *, reuse: bool
) -> tuple[Dataset, DatasetProblems]:
    """Return the tokenised dataset, from the cache if `reuse` allows it, and its problems for the caller to report."""
    lazy = bool(args.lazy_tokenize)
    has_media = any(name.endswith(encoder.MEDIA) for name in dataset.column_names)
    # Under lazy tokenisation, media files are first opened in training. Balancing needs those rows' lengths earlier.
    # Opening all of them can take longer than balancing saves, so SWIFT_GUARD_FAST=1 alone does not ask for it.
    measure_lazy_media = lazy and has_media and settings.BALANCE.get() and not settings.BALANCE.is_implied()
    entry = _cache_entry(dataset, template, args, measure_lazy_media)

    # A media file can change and keep its name. So lengths that depend on one are reused only on the user's request.
    opens_media_files = has_media and (measure_lazy_media or not lazy)
    if opens_media_files and not args.load_from_cache_file:
        reuse = False

    # The job must draw the same random numbers whether or not its tokens come from the cache.
    with preserve_random_state():
        problems = entry.stored_problems() if reuse else None
        if problems is not None:
            stored = entry.open()
            if _tokens_are_current(stored, template):
                logger.info(f'Reusing the tokens of {len(stored)} rows from {entry.folder}.')
                return stored, problems

        problems = DatasetProblems(strict=args.strict)
        processes = args.dataset_num_proc or 1
        tokeniser = _BatchTokeniser(
            dataset,
            template,
            shortcuts,
            lazy=lazy,
            skip_media=lazy and not measure_lazy_media,
            batch_rows=min(BATCH_ROWS, math.ceil(len(dataset) / processes)),  # at least one batch for each process
        )
        with entry.writing(problems), closing(_tokenise_all_batches(tokeniser, processes, problems)) as tables:
            entry.write(tables)
    return entry.open(), problems


def is_plain_table(dataset: Dataset) -> bool:
    """Tell whether the dataset is a fixed table. A custom loader may give a stream, or transform rows at each read."""
    return isinstance(dataset, datasets.Dataset) and dataset.format['type'] is None


def stored_lengths(dataset: Dataset) -> list[int] | None:
    """Return the length of each row's longest sequence, or None unless the dataset is a result of `tokenise`."""
    if not is_plain_table(dataset) or TOKENS not in dataset.column_names or dataset._indices is not None:
        return None
    return list(map(max, dataset.data.column('lengths').to_pylist()))


def without_places(dataset: Dataset) -> Dataset:
    """Return the dataset without the column of line numbers. The dataset may be None, or may lack that column."""
    column_names = getattr(dataset, 'column_names', None) or ()
    if PLACE in column_names:
        return dataset.remove_columns(PLACE)
    return dataset


@contextmanager
def forked_pool(count: int) -> Iterator[ProcessPoolExecutor]:
    """Provide a pool of forked processes, which are killed if the block fails."""
    with children_die_with_parent(), ProcessPoolExecutor(count, multiprocessing.get_context('fork')) as pool:
        try:
            yield pool
        except BaseException:
            for process in list(pool._processes.values()):  # the pool itself would wait for them to finish their work
                process.kill()
            raise


def _cache_entry(dataset: Dataset, template: Template, args: Arguments, measure_lazy_media: bool) -> cache.Entry:
    """Return the cache entry for the tokens of these rows under this template."""
    rows_key = token_key.rows_key(dataset)
    template_key = token_key.template_key(template, args.external_plugins)
    # The mode decides which rows are kept, and which rows have a length.
    mode = 'lazy, with the lengths of media' if measure_lazy_media else bool(args.lazy_tokenize)
    source = f'{dataset[0].get("dataset")} ({template.template_meta.template_type})'
    return cache.Entry(cache.TOKENS, source, rows_key, template_key, mode)


def _tokens_are_current(stored: Dataset, template: Template) -> bool:
    """Tell whether a few evenly spaced rows still encode to their stored tokens.

    This catches what the cache key cannot know: a date in a prompt, an environment variable, or a module that a plugin
    imports.
    """
    stride = max(1, len(stored) // CHECKED_ROWS)
    for index in range(0, len(stored), stride):
        row = stored[index]
        if row[TOKENS] and not encoder.still_encodes_to(template, encoder.for_template(row), row[TOKENS]):
            return False
    return True


class _TokenisedBatch(NamedTuple):
    table: Table  # the rows that are kept, with their lengths and tokens
    failed_rows: list[Finding]


@dataclass
class _BatchTokeniser:
    """Tokenises any batch of one dataset."""

    dataset: Dataset
    template: Template
    shortcuts: encoder.Shortcuts
    lazy: bool  # whether the job runs with --lazy_tokenize true, as it does by default for a multimodal model
    skip_media: bool  # whether rows with media are left for the training loop to encode
    batch_rows: int

    def tokenise_batch(self, start: int) -> _TokenisedBatch:
        """Tokenise the batch that begins at row `start`."""
        table = self.dataset.with_format('arrow')[start : start + self.batch_rows]
        features = self.dataset.features  # read it once, because each read makes a copy
        rows = _decode_rows(table, features)
        template_inputs = [encoder.for_template(row) for row in rows]
        results = encoder.encode_batch(self.template, template_inputs, self.skip_media, self.shortcuts)

        failed_rows = []
        kept_indices = []
        for index, (row, result) in enumerate(zip(rows, results, strict=True)):
            # A lazy row with media is encoded here only to measure it, which must not change the rows that are kept.
            if not result.error or (self.lazy and encoder.has_media(row)):
                kept_indices.append(index)
                continue
            failed_rows.append(media.finding_for(result.error, row, start + index))
            # Under lazy tokenisation, upstream keeps a row that fails, and fetches a random row in its place. The
            # number of steps depends on that, so we keep the row too.
            if self.lazy and not isinstance(result.error, encoder.Unsupervised):
                kept_indices.append(index)

        return _TokenisedBatch(_add_token_columns(table, features, results, kept_indices), failed_rows)


def _decode_rows(table: Table, features: Features) -> list[Row]:
    """Return the table's rows as `datasets` would, but faster.

    `datasets` walks the schema for each value. For a list of messages, that takes longer than parsing their JSON.
    """
    json_lists = {}  # column name -> the feature of its items
    other_encoded = {}
    for name, feature in features.items():
        item_feature = getattr(feature, 'feature', None)
        if type(item_feature) is datasets.Json:
            json_lists[name] = feature.feature
        elif type(feature) is not datasets.Value:  # a plain value needs no decoding
            other_encoded[name] = feature
    other_features = datasets.Features(other_encoded)

    rows = table.to_pylist()
    for row in rows:
        if other_features:
            row.update(other_features.decode_example({name: row[name] for name in other_features}))
        for name, json_feature in json_lists.items():
            if row[name] and json_feature.decode:
                row[name] = [json_feature.decode_example(item) if item else item for item in row[name]]
    return rows


def _add_token_columns(table: Table, features: Features, results: list[EncodedRow], kept_indices: list[int]) -> Table:
    """Return the table's rows at `kept_indices`, with two more columns: their lengths and their tokens."""
    old_features = {name: feature for name, feature in features.items() if name != 'lengths'}
    new_features = {'lengths': datasets.List(datasets.Value('int64')), TOKENS: datasets.Value('large_binary')}
    schema = datasets.Features({**old_features, **new_features}).arrow_schema

    kept_rows = table.select(list(old_features)).take(pa.array(kept_indices, pa.int64()))
    lengths = pa.array([results[index].lengths for index in kept_indices], schema.field('lengths').type)
    tokens = pa.array([results[index].serialised for index in kept_indices], schema.field(TOKENS).type)
    return pa.Table.from_arrays([*kept_rows.columns, lengths, tokens], schema=schema)


# Forked workers inherit this variable, so the template need not be picklable.
_current_tokeniser: _BatchTokeniser | None = None


def _tokenise_batch(start: int) -> _TokenisedBatch:
    assert _current_tokeniser
    return _current_tokeniser.tokenise_batch(start)


def _tokenise_all_batches(
    tokeniser: _BatchTokeniser, processes: int, problems: DatasetProblems
) -> Generator[Table, None, None]:
    """Yield the tokenised batches in order, and add the rows that fail to `problems`."""
    from tqdm import tqdm

    global _current_tokeniser
    _current_tokeniser = tokeniser
    total_rows = len(tokeniser.dataset)
    starts = range(0, total_rows, tokeniser.batch_rows)
    worker_count = min(processes, len(starts))

    with ExitStack() as stack:
        batches: Iterator[_TokenisedBatch]
        if worker_count > 1:
            pool = stack.enter_context(forked_pool(worker_count))
            batches = pool.map(_tokenise_batch, starts)
        else:
            batches = map(_tokenise_batch, starts)

        progress_bar = stack.enter_context(tqdm(total=total_rows, desc='Tokenising', unit=' rows'))
        for batch in batches:
            for finding in batch.failed_rows:
                problems.drop(finding)
            progress_bar.update(min(tokeniser.batch_rows, total_rows - progress_bar.n))
            yield batch.table
    _current_tokeniser = None
