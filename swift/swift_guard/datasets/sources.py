"""Find out which datasets a job reads, and which cache folders it writes to."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_guard.upstream import Arguments, datasets, swift


@dataclass(frozen=True)
class DataSources:
    """A job's datasets and caches, as this node sees them. Nodes compare these to elect the leaders."""

    names: list[str]  # an absolute path for local data, otherwise the name on the hub
    file_sizes: dict[str, int]  # in bytes, for the names that are local files
    caches: dict[str, str]  # cache folder -> the environment variable that moves it

    @classmethod
    def from_args(cls, args: Arguments) -> 'DataSources':
        """Collect the sources from the job's dataset flags."""
        # A value of --dataset may have more than a name, as in `hf::name:subset#1000`.
        parse = swift.dataset.dataset_syntax.DatasetSyntax.parse
        specs = [parse(value) for value in (*args.dataset, *args.val_dataset)]
        caches = _find_caches(specs, args.use_hf)

        given_names = [spec.dataset for spec in specs]
        given_names += args.cached_dataset
        given_names += args.cached_val_dataset
        names = [os.path.abspath(name) if os.path.exists(name) else name for name in given_names]
        file_sizes = {name: os.path.getsize(name) for name in names if os.path.isfile(name)}
        return cls(names, file_sizes, caches)


def is_writable(folder: str) -> bool:
    """Tell whether this user can write to `folder`, or can create it if it does not exist yet."""
    path = Path(folder).absolute()
    while not path.exists():
        path = path.parent
    return os.access(path, os.W_OK)


def _find_caches(specs: list[Any], use_hf: bool) -> dict[str, str]:
    """Return the cache folders that loading these datasets writes to, each with the variable that moves it."""
    from modelscope.hub.utils.utils import get_cache_dir

    if not specs:  # the job has only --cached_dataset, which is read in place
        return {}

    caches = {}
    uses_hugging_face = [_uses_hugging_face_cache(spec, use_hf) for spec in specs]
    # If every dataset is in Hugging Face's cache, ModelScope's cache is used where it is writable, but is not required.
    if is_writable(get_cache_dir()) or not all(uses_hugging_face):
        caches[os.path.abspath(get_cache_dir())] = 'MODELSCOPE_CACHE'
    if any(uses_hugging_face):
        caches.setdefault(os.path.abspath(datasets.config.HF_DATASETS_CACHE), 'HF_DATASETS_CACHE')
    return caches


def _uses_hugging_face_cache(spec: Any, use_hf: bool) -> bool:
    """Tell whether upstream caches this dataset in HF_DATASETS_CACHE, as it does for folders and Hugging Face's hub."""
    if os.path.exists(spec.dataset):
        return os.path.isdir(spec.dataset)
    if spec.use_hf is None:
        return use_hf
    return spec.use_hf
