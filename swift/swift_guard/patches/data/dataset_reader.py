import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard.data import cache, findings, options
from swift_guard.data.reading import damaged
from swift_guard.patching import Patch
from swift_guard.patching.temporary import swapped

PATCH = Patch(
    'dataset-reader',
    fault='Local dataset files are misread in silence (mojibake, "007" as 7.0, an answer column ignored for a stray '
    'space), or refused with an error that names neither the cause nor the line.',
    retire_when='ms-swift reads local files as they are written.',
)


@PATCH.wraps('swift.dataset.loader:DatasetLoader._load_dataset_path')
def read_the_file(original: Callable[..., Any], self: Any, dataset_path: str, dataset_meta: Any) -> Any:
    from swift.dataset import AutoPreprocessor, RowPreprocessor, loader

    from swift_guard.data.reading import dataset as reading
    from swift_guard.data.reading.source import Source, kind_of

    path, preprocess, load = Path(dataset_path), dataset_meta.preprocess_func, loader.hf_load_dataset

    def read(source: Source) -> Any:
        if self.streaming:
            return reading.streamed(source, strict=self.strict)
        reuse = cache.may_reuse(self.load_from_cache_file)
        return reading.mapped(source, reuse=reuse, strict=self.strict, with_places=options.places_wanted.get())

    def load_by_its_name(file_type: str, data_files: str, **kwargs: Any) -> Any:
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


@PATCH.wraps('swift.dataset.loader:DatasetLoader._load_repo_dataset')
def name_a_folders_damaged_file(
    original: Callable[..., Any], self: Any, dataset_id: str, *args: Any, **kwargs: Any
) -> Any:
    with damaged.named(Path(dataset_id)):
        return original(self, dataset_id, *args, **kwargs)


@PATCH.wraps('swift.pipelines.train.sft:SwiftSft._prepare_dataset')
def list_dropped_rows(original: Callable[..., Any], self: Any) -> Any:
    with findings.listed_in(self.args.output_dir):
        return original(self)
