"""dataset-reuse: reuse parsed rows and tokens at the next launch, unless the user says not to.

Upstream: `DataArguments.load_from_cache_file` is false by default, so each launch preprocesses the data again. With
`true`, upstream trusts the fingerprints of the `datasets` library, which describe how rows were made and not what they
contain.

Problem: the user must choose between a slow launch and a cache that can be stale.

Fix: our own cache (`cache.py`) is keyed by content, so it is safe to reuse by default. This patch tells a flag that was
not given from `--load_from_cache_file false`. Without the flag, our entries are reused and upstream's caches are still
rebuilt. With `false`, everything is rebuilt.
"""

from types import ModuleType

from swift_guard.datasets import cache, options
from swift_guard.patching import LenientHooks, Patch, wrapping
from swift_guard.patching.wrapping import Wrap
from swift_guard.upstream import Arguments, Json, Original

_MODULE = 'swift.arguments.base_args.data_args'
_FLAG = 'load_from_cache_file'

PATCH = Patch(
    group='speed',
    fault='Each launch reads and tokenises the same data again, unless it is told to trust a cache that can be stale.',
    retire_when='ms-swift keys its cache by content, and uses the cache by default.',
    contract={
        'get_dataset_kwargs': 'Where `--load_from_cache_file` is not given, its value is a marker that counts as false.'
    },
    swaps={f'{_MODULE}:DataArguments': f'{_FLAG} __post_init__'},
)


@PATCH.after_import(_MODULE)
def make_the_default_a_marker(module: ModuleType) -> None:
    """Make `cache.UNSET` the default of `--load_from_cache_file`, before upstream defines classes that inherit it."""
    module.DataArguments.__dataclass_fields__[_FLAG].default = cache.UNSET
    # The marker must never be saved in a checkpoint. So the wrapper that removes it does not belong to PATCH, and runs
    # even if the patch is disabled later.
    always_on = Wrap(LenientHooks(PATCH.name), f'{_MODULE}:DataArguments.__post_init__', _replace_the_marker)
    wrapping.install(module, [always_on])


def _replace_the_marker(original: Original[None], self: Arguments) -> None:
    """Turn `cache.UNSET` back into False, and remember that the user did not give `--load_from_cache_file`."""
    if self.load_from_cache_file is cache.UNSET:
        self.load_from_cache_file = False
        if PATCH.enabled():
            options.record_default(self, _FLAG)
    original(self)


@PATCH.wraps(f'{_MODULE}:DataArguments.get_dataset_kwargs')
def pass_the_marker_to_the_loader(original: Original[Json], self: Arguments) -> Json:
    """Pass `cache.UNSET` to the dataset loader if `--load_from_cache_file` was not given.

    The loader does not see the arguments object, so it cannot find that out itself.
    """
    loader_options = original(self)
    if options.is_default(self, _FLAG) and not loader_options[_FLAG]:
        return {**loader_options, _FLAG: cache.UNSET}
    return loader_options
