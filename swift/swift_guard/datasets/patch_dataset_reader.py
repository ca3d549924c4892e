"""dataset-reader: read local dataset files as they are written, and list the rows that cannot be trained on.

Upstream: `DatasetLoader._load_dataset_path` passes a local file to the `datasets` library, which assumes UTF-8 and
infers a type for each column. Upstream's preprocessors then look for columns by their exact names. Under lazy
tokenisation, `LazyLLMDataset.__getitem__` replaces a row that fails to encode with a random one.

Problem: many files are misread with no warning. GBK text is garbled, the response "007" becomes 7.0, a column named
" response" is ignored, and a message with `"weight": 0` is trained. Other files fail with an error that names no line.
The user never learns which rows were dropped or replaced.

Fix: parse JSON, CSV and text files ourselves (`reading/`), and pass each row to upstream's own preprocessors. Upstream
still reads Parquet files, folders and hub datasets, and we only translate their rows from other tools' formats. Every
dropped or replaced row is listed with its reason, and with its line where we have read it (`findings.py`).
"""

import glob
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import __version__, settings
from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.datasets import cache, findings, lazy_rows, misreadings, options
from swift_guard.datasets.reading import damaged_files, upstream_rows
from swift_guard.datasets.reading.standardiser import UPSTREAM_CHECKS
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult, events, swapped
from swift_guard.upstream import PIPELINE, ROLLOUT_METHODS, Arguments, Dataset, Original, Pipeline, T, swift

_LOADER = 'swift.dataset.loader:DatasetLoader'
_LAZY_DATASET = 'swift.dataset.utils:LazyLLMDataset'

PATCH = Patch(
    group='results',
    fault='Local dataset files are misread with no warning: text is garbled, "007" becomes 7.0, a response column is '
    'ignored because of a stray space, or a response with `"weight": 0` is trained. Other files are refused with an '
    'error that names neither the cause nor the line.',
    retire_when='ms-swift reads local files as they are written.',
    contract={
        'LazyLLMDataset': "The dataset's `encode_func` is wrapped. The rows under the dataset have one more column, "
        'which holds their line number.',
        '_load_dataset_path': "A local file is parsed by swift-guard's reader. A plugin's preprocessor gets the file's "
        'columns as they are.',
    },
    stops_job='A dataset file is malformed or has no usable row. With `--strict true`, one unusable row stops the job.',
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
        'swift.dataset:RowPreprocessor': f'standard_keys columns {" ".join(UPSTREAM_CHECKS)} _normalize_tools?',
        'datasets': 'Json List',
        'datasets.builder': 'Key',
        'datasets.iterable_dataset': 'ArrowExamplesIterable',
        'datasets.table': 'MemoryMappedTable',
    },
)


@PATCH.wraps(f'{_LOADER}._load_dataset_path')
def read_local_file(original: Original[T], self: Any, dataset_path: str, dataset_meta: Any) -> T:
    """Read a JSON, CSV or text file with our reader. Leave other files to upstream."""
    from swift.dataset import RowPreprocessor, loader

    from swift_guard.datasets.reading.source import SourceFile, detect_format

    path = Path(dataset_path)
    if not path.is_file():
        return original(self, dataset_path, dataset_meta)

    file_format = detect_format(path)
    if file_format is None:  # Parquet or Arrow, for example
        load_exact_path = partial(_load_exact_path, loader.hf_load_dataset)
        with swapped(loader, hf_load_dataset=load_exact_path), damaged_files.name_damaged_file(path):
            return original(self, dataset_path, dataset_meta)

    preprocessor = dataset_meta.preprocess_func
    if not _uses_default_preprocessing(self, preprocessor):
        # We only decode the file. Upstream then runs the job's own preprocessor on the records.
        raw_source = SourceFile(path, file_format, standardise=False)
        with swapped(loader, hf_load_dataset=lambda *_, **__: _load(self, raw_source)):
            return original(self, dataset_path, dataset_meta)

    source = SourceFile(path, file_format, standardise=True, column_mapping=self.columns or preprocessor.columns)
    if self.remove_unused_columns:
        source.columns_to_keep = frozenset(RowPreprocessor.standard_keys)
    return _load(self, source)


def _uses_default_preprocessing(dataset_loader: Any, preprocessor: Any) -> bool:
    """Tell whether upstream would preprocess the file in its default way, which our reader reproduces."""
    from swift.dataset import AutoPreprocessor

    if type(preprocessor) is not AutoPreprocessor or preprocessor.kwargs or dataset_loader.disable_auto_column_mapping:
        return False
    if dataset_loader.columns and preprocessor.columns:  # upstream would rename the columns twice
        return False
    # With this variable, upstream may draw one of several responses at random, so the rows must not be cached.
    return 'RANDOM_DATASET_RESPONSE' not in os.environ


def _load(dataset_loader: Any, source: Any) -> Dataset:
    """Load the `SourceFile` as a stream if `dataset_loader.streaming` is set, and otherwise through our cache."""
    from swift_guard.datasets.reading import loading

    if dataset_loader.streaming:
        return loading.load_as_stream(source, strict=dataset_loader.strict)
    return loading.load_through_cache(
        source,
        reuse=cache.may_reuse(dataset_loader.load_from_cache_file),
        strict=dataset_loader.strict,
        with_places=options.keep_line_numbers.get(),
    )


def _load_exact_path(hf_load_dataset: Original[Dataset], file_type: str, data_files: str, **kwargs: object) -> Dataset:
    """Load a file with any name, such as `a[1].PARQUET`. `datasets` expects a lower-case type and a glob pattern."""
    return hf_load_dataset(file_type.lower(), data_files=glob.escape(data_files), **kwargs)


@PATCH.wraps('swift.dataset.preprocessor.core:AutoPreprocessor._get_preprocessor')
def translate_rows_that_upstream_reads(original: Original[Any], self: Any, dataset: Dataset) -> Any:
    """Make upstream's default preprocessor understand other tools' formats, as our reader does."""
    preprocessor = original(self, dataset)
    if not self.kwargs:
        upstream_rows.require_unambiguous_pairs(dataset)
        preprocessor.preprocess = upstream_rows.TranslatingPreprocess(preprocessor.preprocess)
        # Otherwise upstream would reuse rows that it, or an earlier version of the reader, has cached.
        preprocessor.cache_format_version = f'swift-guard-{__version__}-{cache.code_digest()}'
    return preprocessor


@PATCH.wraps(f'{_LOADER}._load_repo_dataset')
def name_damaged_file_in_folder(
    original: Original[T], self: Any, dataset_id: str, *args: object, **kwargs: object
) -> T:
    """If loading a dataset folder fails, name the Parquet or Arrow file that is damaged."""
    with damaged_files.name_damaged_file(Path(dataset_id)):
        return original(self, dataset_id, *args, **kwargs)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def list_dropped_rows(original: Original[T], self: Pipeline) -> T:
    """Collect the rows that are dropped during upstream's preparation, and list them in the output folder."""
    from swift_guard.datasets.tokens.tokenising import without_places

    if not _encodes_at_each_fetch(self.args):
        with findings.collect_problems(self.args.output_dir):
            return original(self)

    # Each row keeps its line number until it is fetched. The saved validation split must not show that column.
    save_validation = self._save_val_dataset

    def save_without_places(validation: Dataset) -> None:
        save_validation(without_places(validation))

    token = options.keep_line_numbers.set(True)
    try:
        with findings.collect_problems(self.args.output_dir), swapped(self, _save_val_dataset=save_without_places):
            return original(self)
    finally:
        options.keep_line_numbers.reset(token)


def _encodes_at_each_fetch(args: Arguments) -> bool:
    """Tell whether the job's rows are not encoded until a lazy dataset fetches them.

    The result is false for GRPO and GKD, which encode their rows in the trainer.
    """
    if getattr(args, 'rlhf_type', None) in ROLLOUT_METHODS or getattr(args, 'to_cached_dataset', False):
        return False
    return bool(args.lazy_tokenize)


@PATCH.wraps(f'{PIPELINE}._post_process_datasets')
def watch_lazy_datasets(original: Original[list[Dataset]], self: Pipeline, datasets: list[Dataset]) -> list[Dataset]:
    """Make each lazy dataset record the rows that fail to encode. Remove the line-number column from the others."""
    from swift_guard.datasets.tokens.tokenising import without_places

    args = self.args
    checks_media = args.lazy_tokenize and args.model_meta.is_multimodal and not args.strict and is_rank_zero()
    processed = original(self, datasets)
    for position, dataset in enumerate(processed):
        lazy_dataset = dataset
        if args.packing and hasattr(dataset, 'packed_idx'):  # a packed dataset wraps the lazy one
            lazy_dataset = dataset.dataset
        if not isinstance(lazy_dataset, swift.dataset.LazyLLMDataset):
            processed[position] = without_places(dataset)
            continue
        lazy_dataset.encode_func = lazy_rows.RecordingEncoder(lazy_dataset.encode_func, args.output_dir)
        if checks_media:
            lazy_rows.list_missing_media(lazy_dataset, self.template)
    return processed


@PATCH.wraps(f'{_LAZY_DATASET}.__getitem__')
def record_rows_that_fail(original: Original[Any], self: Dataset, idx: int | str) -> Any:
    """Fetch a sample, and record each row that upstream replaces on the way. A string index selects a column."""
    if isinstance(idx, str) or not isinstance(self.encode_func, lazy_rows.RecordingEncoder):
        return original(self, idx)
    return lazy_rows.fetch(partial(original, self, idx), self, int(idx) % len(self))


@PATCH.observes(events.TRAIN.during)
def list_failed_rows_after_training(call: events.TrainerCall) -> Iterator[None]:
    """Write the rows that failed in the training thread, which must not open a file within a step."""
    try:
        yield
    finally:
        lazy_rows.flush()


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='A question or response column with an unusual name, such as `" response"`, or with a competing '
        'column, such as `text` beside `answer`',
        consequence='The column is ignored or misread, so the samples lack their question or their response.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='To see how swift-guard reads a dataset, run `swift-guard data`. If two columns compete, choose one '
        'with `--columns`.',
        corrects="the columns of this job's dataset",
    )
)
def column_is_ignored(job: JobFacts) -> str | Possibly | None:
    return misreadings.ignored_column(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='Messages with `weight`, `train` or another mask',
        consequence='The masks and weights are ignored, so the masked responses are trained on.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the loss masks in this job's dataset",
    )
)
def masked_responses_are_trained(job: JobFacts) -> str | Possibly | None:
    return misreadings.ignored_mask(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='Messages with a `function_call` or with a role such as `developer`, or a file that mixes row formats',
        consequence='Those rows are dropped, or are trained without their function call.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the rows of this job's dataset that are in other tools' formats",
    )
)
def rows_of_other_formats_are_lost(job: JobFacts) -> str | Possibly | None:
    return misreadings.lost_row(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='Text such as `007` in a column of numbers, or a column of dates in JSON',
        consequence='The text is read as a number, so those samples are changed or dropped.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the numbers and dates in this job's dataset",
    )
)
def text_is_read_as_a_number(job: JobFacts) -> str | Possibly | None:
    return misreadings.retyped_text(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.DATASETS,
        when='A dataset file in an encoding other than UTF-8',
        consequence='The file is read as UTF-8, which stops the job or garbles the text.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the encoding of this job's dataset",
    )
)
def encoding_is_not_utf8(job: JobFacts) -> str | Possibly | None:
    return misreadings.other_encoding(job)
