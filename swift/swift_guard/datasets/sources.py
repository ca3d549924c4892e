"""What a job reads its data from, and which caches that involves."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_guard.upstream import Arguments, datasets, swift


def is_writable(folder: str) -> bool:
    """It need not exist yet."""
    path = Path(folder).absolute()
    return os.access(next(each for each in (path, *path.parents) if each.exists()), os.W_OK)


def _uses_hugging_face_cache(syntax: Any, use_hf: bool) -> bool:
    if os.path.exists(syntax.dataset):
        return os.path.isdir(syntax.dataset)
    return use_hf if syntax.use_hf is None else syntax.use_hf


@dataclass(frozen=True)
class Sources:
    names: list[str]  # absolute where they are local
    file_sizes: dict[str, int]
    caches: dict[str, str]  # folder -> the variable that moves it

    @classmethod
    def of(cls, args: Arguments) -> 'Sources':
        from modelscope.hub.utils.utils import get_cache_dir

        raw = [swift.dataset.dataset_syntax.DatasetSyntax.parse(name) for name in (*args.dataset, *args.val_dataset)]
        in_hugging_faces = [_uses_hugging_face_cache(syntax, args.use_hf) for syntax in raw]
        caches = {}
        if raw and (is_writable(get_cache_dir()) or not all(in_hugging_faces)):
            caches[os.path.abspath(get_cache_dir())] = 'MODELSCOPE_CACHE'
        if any(in_hugging_faces):
            caches.setdefault(os.path.abspath(datasets.config.HF_DATASETS_CACHE), 'HF_DATASETS_CACHE')
        given = (*(syntax.dataset for syntax in raw), *args.cached_dataset, *args.cached_val_dataset)
        names = [os.path.abspath(name) if os.path.exists(name) else name for name in given]
        return cls(names, {name: os.path.getsize(name) for name in names if os.path.isfile(name)}, caches)
