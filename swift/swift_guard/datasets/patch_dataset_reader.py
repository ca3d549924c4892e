"""Read local dataset files as they are written, and list the rows that cannot train.

Upstream hands local files to the `datasets` library, which retypes text and fails without naming a line. We read them
ourselves. Under lazy tokenisation upstream also replaces a failing row without saying which, so we list those rows.
"""

import glob
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import __version__, settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.datasets import cache, findings, lazy_rows, options
from swift_guard.datasets.reading import damaged, elsewhere
from swift_guard.datasets.reading.rows import CHECKS
from swift_guard.patching import Patch, Versions, events, swapped
from swift_guard.upstream import PIPELINE, ROLLOUT_METHODS, Arguments, Dataset, Original, Pipeline, T, swift

_LOADER = 'swift.dataset.loader:DatasetLoader'
_LAZY_DATASET = 'swift.dataset.utils:LazyLLMDataset'
PATCH = Patch(
    group='results',
    fault='Local dataset files are misread in silence (mojibake, "007" as 7.0, an answer column ignored for a stray '
    'space, an answer with `"weight": 0` trained), or refused with an error that names neither the cause nor the line.',
    retire_when='ms-swift reads local files as they are written.',
    contract={
        'LazyLLMDataset': "The dataset's `encode_func` is wrapped, and the rows under it have one more column, with "
        'their line.',
        '_load_dataset_path': "A local file is parsed by our reader. A plugin's preprocessor gets the file's columns "
        'as they are.',
    },
    stops_job='A dataset file is malformed or has no usable row. With `--strict true`, any row is refused.',
    changes_numbers='Misread rows are read correctly, and unusable rows are dropped.',
    tuned_by=(settings.ENCODING,),
    fault_in={_LOADER: '_load_dataset_path'},
    libraries=(Versions('chardet', '7.8'), Versions('xopen', '2.1')),
    swaps={
        'swift.dataset.loader': 'hf_load_dataset',
        'swift.dataset:RowPreprocessor': 'preprocess cache_format_version?',
        _LAZY_DATASET: 'encode_func',
        PIPELINE: '_save_val_dataset',
    },
    needs={
        _LOADER: 'streaming strict columns load_from_cache_file remove_unused_columns disable_auto_column_mapping',
        'swift.dataset': 'AutoPreprocessor AlpacaPreprocessor ResponsePreprocessor LazyLLMDataset',
        _LAZY_DATASET: 'dataset strict',
        'swift.dataset:MessagesPreprocessor': 'repair_messages',
        'swift.dataset:RowPreprocessor': f'standard_keys columns {" ".join(CHECKS)} _normalize_tools?',
        'datasets': 'Json List',
        'datasets.builder': 'Key',
        'datasets.iterable_dataset': 'ArrowExamplesIterable',
        'datasets.table': 'MemoryMappedTable',
    },
)


@PATCH.wraps(f'{_LOADER}._load_dataset_path')
def read_the_file(original: Original[T], self: Any, dataset_path: str, dataset_meta: Any) -> T:
    from swift.dataset import AutoPreprocessor, RowPreprocessor, loader

    from swift_guard.datasets.reading import dataset as reading
    from swift_guard.datasets.reading.source import Source, kind_of

    path, preprocess, load = Path(dataset_path), dataset_meta.preprocess_func, loader.hf_load_dataset

    def read(source: Source) -> Dataset:
        if self.streaming:
            return reading.streamed(source, strict=self.strict)
        reuse = cache.may_reuse(self.load_from_cache_file)
        return reading.mapped(source, reuse=reuse, strict=self.strict, with_places=options.places_wanted.get())

    def load_by_its_name(file_type: str, data_files: str, **kwargs: object) -> Dataset:
        return load(file_type.lower(), data_files=glob.escape(data_files), **kwargs)

    if not path.is_file():
        return original(self, dataset_path, dataset_meta)
    if not (kind := kind_of(path)):
        with swapped(loader, hf_load_dataset=load_by_its_name), damaged.named(path):
            return original(self, dataset_path, dataset_meta)
    usual = type(preprocess) is AutoPreprocessor and not preprocess.kwargs and not self.disable_auto_column_mapping
    if usual and not (self.columns and preprocess.columns) and 'RANDOM_DATASET_RESPONSE' not in os.environ:
        keep = frozenset(RowPreprocessor.standard_keys) if self.remove_unused_columns else None
        return read(Source(path, kind, standard=True, given_columns=self.columns or preprocess.columns, keep=keep))
    with swapped(loader, hf_load_dataset=lambda *_, **__: read(Source(path, kind, standard=False))):
        return original(self, dataset_path, dataset_meta)


@PATCH.wraps('swift.dataset.preprocessor.core:AutoPreprocessor._get_preprocessor')
def translate_what_upstream_reads(original: Original[Any], self: Any, dataset: Dataset) -> Any:
    preprocessor = original(self, dataset)
    if not self.kwargs:
        elsewhere.require_clear_pairs(dataset)
        preprocessor.preprocess = elsewhere.Translating(preprocessor.preprocess)
        # Otherwise upstream would reuse rows that it, or an earlier version of the reader, has cached.
        preprocessor.cache_format_version = f'swift-guard-{__version__}-{cache.own_source()}'
    return preprocessor


@PATCH.wraps(f'{_LOADER}._load_repo_dataset')
def name_a_damaged_file(original: Original[T], self: Any, dataset_id: str, *args: object, **kwargs: object) -> T:
    with damaged.named(Path(dataset_id)):
        return original(self, dataset_id, *args, **kwargs)


def _encodes_at_each_fetch(args: Arguments) -> bool:
    """Tell whether a lazy dataset is the first to encode the job's rows. GRPO and GKD encode theirs in the trainer."""
    if getattr(args, 'rlhf_type', None) in ROLLOUT_METHODS or getattr(args, 'to_cached_dataset', False):
        return False
    return bool(args.lazy_tokenize)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def list_dropped_rows(original: Original[T], self: Pipeline) -> T:
    from swift_guard.datasets.tokens.tokenising import without_places

    if not _encodes_at_each_fetch(self.args):
        with findings.listed_in(self.args.output_dir):
            return original(self)

    # Each row carries its line until it is fetched. The saved validation split must not show that column.
    save = self._save_val_dataset
    token = options.places_wanted.set(True)
    try:
        with (
            findings.listed_in(self.args.output_dir),
            swapped(self, _save_val_dataset=lambda validation: save(without_places(validation))),
        ):
            return original(self)
    finally:
        options.places_wanted.reset(token)


@PATCH.wraps(f'{PIPELINE}._post_process_datasets')
def watch_the_lazy_rows(original: Original[list[Dataset]], self: Pipeline, datasets: list[Dataset]) -> list[Dataset]:
    from swift_guard.datasets.tokens.tokenising import without_places

    args = self.args
    looks_for_media = args.lazy_tokenize and args.model_meta.is_multimodal and not args.strict and is_rank_zero()
    prepared = original(self, datasets)
    for position, dataset in enumerate(prepared):
        lazy = dataset.dataset if args.packing and hasattr(dataset, 'packed_idx') else dataset
        if not isinstance(lazy, swift.dataset.LazyLLMDataset):
            prepared[position] = without_places(dataset)
            continue
        lazy.encode_func = lazy_rows.WatchedEncode(lazy.encode_func, args.output_dir)
        if looks_for_media:
            lazy_rows.list_missing_media(lazy, self.template)
    return prepared


@PATCH.wraps(f'{_LAZY_DATASET}.__getitem__')
def record_the_rows_that_fail(original: Original[Any], self: Dataset, idx: int | str) -> Any:
    if isinstance(idx, str) or not isinstance(self.encode_func, lazy_rows.WatchedEncode):
        return original(self, idx)
    return lazy_rows.fetch(partial(original, self, idx), self, int(idx) % len(self))


@PATCH.observes(events.TRAIN.during)
def list_the_rows_that_failed(call: events.TrainerCall) -> Iterator[None]:
    """Write the rows that failed in the training thread, which must not open a file within a step."""
    try:
        yield
    finally:
        lazy_rows.flush()
