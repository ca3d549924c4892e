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
    retire_when='ms-swift keys its cache by content, and uses it by default.',
    contract={
        'get_dataset_kwargs': 'Where `--load_from_cache_file` is not given, its value is a marker that counts as false.'
    },
    swaps={f'{_MODULE}:DataArguments': f'{_FLAG} __post_init__'},
)


@PATCH.after_import(_MODULE)
def tell_the_default_from_false(module: ModuleType) -> None:
    """Before the argument classes that inherit this field are defined."""
    module.DataArguments.__dataclass_fields__[_FLAG].default = cache.UNSET
    # Whatever the settings say later, the marker must never reach a checkpoint.
    always = Wrap(LenientHooks(PATCH.name), f'{_MODULE}:DataArguments.__post_init__', _note_the_default)
    wrapping.install(module, [always])


def _note_the_default(original: Original[None], self: Arguments) -> None:
    if self.load_from_cache_file is cache.UNSET:
        self.load_from_cache_file = False
        if PATCH.enabled():
            options.note_default(self, _FLAG)
    original(self)


@PATCH.wraps(f'{_MODULE}:DataArguments.get_dataset_kwargs')
def pass_the_default_on(original: Original[Json], self: Arguments) -> Json:
    kwargs = original(self)
    return {**kwargs, _FLAG: cache.UNSET} if options.is_default(self, _FLAG) and not kwargs[_FLAG] else kwargs
