import glob
import os
from pathlib import Path
from typing import Any

from swift_guard import __version__, settings
from swift_guard.data import cache, findings, options
from swift_guard.data.reading import damaged, elsewhere
from swift_guard.data.reading.rows import CHECKS
from swift_guard.patching import Patch, Versions, swapped
from swift_guard.upstream import PIPELINE, Dataset, Original, Pipeline, T

_LOADER = 'swift.dataset.loader:DatasetLoader'
PATCH = Patch(
    group='results',
    fault='Local dataset files are misread in silence (mojibake, "007" as 7.0, an answer column ignored for a stray '
    'space, an answer with `"weight": 0` trained), or refused with an error that names neither the cause nor the line.',
    retire_when='ms-swift reads local files as they are written.',
    contract={
        '_load_dataset_path': "A local file is parsed by our reader. A plugin's preprocessor gets the file's columns "
        'as they are.'
    },
    stops_job='A dataset file is malformed or has no usable row. With `--strict true`, any row is refused.',
    changes_numbers='Misread rows are read correctly, and unusable rows are dropped.',
    tuned_by=(settings.ENCODING,),
    fault_in={_LOADER: '_load_dataset_path'},
    libraries=(Versions('chardet', '7.8'), Versions('xopen', '2.1')),
    swaps={
        'swift.dataset.loader': 'hf_load_dataset',
        'swift.dataset:RowPreprocessor': 'preprocess cache_format_version?',
    },
    needs={
        _LOADER: 'streaming strict columns load_from_cache_file remove_unused_columns disable_auto_column_mapping',
        'swift.dataset': 'AutoPreprocessor AlpacaPreprocessor ResponsePreprocessor',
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

    from swift_guard.data.reading import dataset as reading
    from swift_guard.data.reading.source import Source, kind_of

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
        preprocessor.preprocess = elsewhere.Translating(preprocessor.preprocess)
        preprocessor.cache_format_version = f'swift-guard-{__version__}'  # or stock's rows would be reused
    return preprocessor


@PATCH.wraps(f'{_LOADER}._load_repo_dataset')
def name_a_damaged_file(original: Original[T], self: Any, dataset_id: str, *args: object, **kwargs: object) -> T:
    with damaged.named(Path(dataset_id)):
        return original(self, dataset_id, *args, **kwargs)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def list_dropped_rows(original: Original[T], self: Pipeline) -> T:
    with findings.listed_in(self.args.output_dir):
        return original(self)
