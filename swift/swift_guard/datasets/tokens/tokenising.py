"""Tokenise a dataset once: the rows that can train, with their lengths and, where that is safe, their tokens."""

import multiprocessing
from collections.abc import Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from swift_guard import settings
from swift_guard.cluster.children import children_die_with_parent
from swift_guard.common.origins import PLACE
from swift_guard.datasets import cache, media
from swift_guard.datasets.findings import Finding, Findings
from swift_guard.datasets.tokens import encoder, token_key
from swift_guard.datasets.tokens.encoder import TOKENS
from swift_guard.log import logger
from swift_guard.upstream import Arguments, Dataset, Features, Row, Table, Template, datasets, pa

BATCH_ROWS = 500
CHECKED_ROWS = 16


def _decoded(table: Table, features: Features) -> list[Row]:
    """`datasets` walks the schema for each value, which for a list of messages takes longer than parsing them."""
    lists = {
        name: kind.feature for name, kind in features.items() if type(getattr(kind, 'feature', None)) is datasets.Json
    }
    others = datasets.Features(
        {name: kind for name, kind in features.items() if name not in lists and type(kind) is not datasets.Value}
    )
    rows = table.to_pylist()
    for row in rows:
        row.update(others.decode_example({name: row[name] for name in others}) if others else ())
        row.update(
            {
                name: [each and kind.decode_example(each) for each in row[name]]
                for name, kind in lists.items()
                if row[name] and kind.decode
            }
        )
    return rows


@dataclass
class _Work:
    dataset: Dataset
    template: Template
    lazy: bool
    measures_media: bool  # of lazy rows, whose pictures are otherwise first opened in training
    batch_rows: int
    shortcuts: encoder.Shortcuts

    def batch(self, start: int) -> tuple[Table, list[Finding]]:
        table = self.dataset.with_format('arrow')[start : start + self.batch_rows]
        features = self.dataset.features  # a copy at each use
        rows = _decoded(table, features)
        skip_media = self.lazy and not self.measures_media
        results = encoder.encode_batch(self.template, list(map(encoder.cleaned, rows)), skip_media, self.shortcuts)
        findings, kept = [], []
        for index, (row, result) in enumerate(zip(rows, results, strict=True)):
            if result.error and self.lazy and encoder.has_media(row):  # measuring must not change which rows are kept
                result = encoder.Encoded()
            if result.error:
                findings.append(media.finding_for(result.error, row, start + index))
            # Lazily, upstream puts a random row in the place of one that fails, and the run's length depends on that.
            if not result.error or (self.lazy and not isinstance(result.error, encoder.Unsupervised)):
                kept.append(index)
        old = {name: feature for name, feature in features.items() if name != 'lengths'}
        added = {'lengths': datasets.List(datasets.Value('int64')), TOKENS: datasets.Value('large_binary')}
        schema = datasets.Features({**old, **added}).arrow_schema
        table = table.select(list(old)).take(pa.array(kept, pa.int64()))
        new = [pa.array([results[row][slot] for row in kept], schema.field(len(old) + slot).type) for slot in (0, 1)]
        return pa.Table.from_arrays([*table.columns, *new], schema=schema), findings


_work: _Work | None = None  # forked workers inherit it, so the template need not be picklable


def _batch(start: int) -> tuple[Table, list[Finding]]:
    assert _work
    return _work.batch(start)


@contextmanager
def workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """Give a pool of forked processes, which are killed if the block fails."""
    with children_die_with_parent(), ProcessPoolExecutor(count, multiprocessing.get_context('fork')) as pool:
        try:
            yield pool
        except BaseException:
            for process in list(pool._processes.values()):  # the pool itself would wait for them
                process.kill()
            raise


def _tables(work: _Work, processes: int, findings: Findings) -> Generator[Table, None, None]:
    from tqdm import tqdm

    global _work
    _work, starts = work, range(0, len(work.dataset), work.batch_rows)
    with ExitStack() as stack:
        batches: Iterator[tuple[Table, list[Finding]]] = map(_batch, starts)
        if min(processes, len(starts)) > 1:
            batches = stack.enter_context(workers(min(processes, len(starts)))).map(_batch, starts)
        bar = stack.enter_context(tqdm(total=len(work.dataset), desc='Tokenising', unit=' rows'))
        for table, found in batches:
            for finding in found:
                findings.drop(finding)
            bar.update(min(work.batch_rows, bar.total - bar.n))
            yield table
    _work = None


def is_plain(dataset: Dataset) -> bool:
    """A custom loader may give a stream, or rows that are transformed as they are read."""
    return isinstance(dataset, datasets.Dataset) and dataset.format['type'] is None


def longest_of_each_row(dataset: Dataset) -> list[int] | None:
    """None unless `tokenised` made it."""
    if not is_plain(dataset) or TOKENS not in dataset.column_names or dataset._indices is not None:
        return None
    return list(map(max, dataset.data.column('lengths').to_pylist()))


def without_places(dataset: Dataset) -> Dataset:
    return dataset.remove_columns(PLACE) if PLACE in (getattr(dataset, 'column_names', None) or ()) else dataset


def _is_current(tokenised: Dataset, template: Template) -> bool:
    """The key cannot know of a date in a prompt, a variable or a module that a plugin imports."""
    rows = (tokenised[index] for index in range(0, len(tokenised), max(1, len(tokenised) // CHECKED_ROWS)))
    return all(encoder.still_encodes_to(template, encoder.cleaned(row), row[TOKENS]) for row in rows if row[TOKENS])


def tokenised(
    dataset: Dataset, template: Template, args: Arguments, shortcuts: encoder.Shortcuts, *, reuse: bool
) -> tuple[Dataset, Findings]:
    """The caller announces the findings."""
    lazy = bool(args.lazy_tokenize)
    has_media = any(name.endswith(encoder.MEDIA) for name in dataset.column_names)
    measures_media = has_media and settings.BALANCE.get()
    how = 'lazy, with the lengths of media' if lazy and measures_media else lazy
    inputs = token_key.of_rows(dataset), token_key.of_template(template, args.external_plugins), how
    entry = cache.Entry(cache.TOKENS, f'{dataset[0].get("dataset")} ({template.template_meta.template_type})', *inputs)
    # Media files can change behind their names.
    reuse &= (lazy and not measures_media) or args.load_from_cache_file or not has_media
    with encoder.random_state_kept():
        if reuse and (findings := entry.findings()) and _is_current(stored := entry.open(), template):
            logger.info(f'Reusing the tokens of {len(stored)} rows from {entry.folder}.')
            return stored, findings
        findings = Findings(strict=args.strict)
        processes = args.dataset_num_proc or 1
        work = _Work(dataset, template, lazy, measures_media, min(BATCH_ROWS, -(-len(dataset) // processes)), shortcuts)
        with entry.writing(findings), closing(_tables(work, processes, findings)) as tables:
            entry.write(tables)
    return entry.open(), findings
