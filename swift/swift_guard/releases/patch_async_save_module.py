"""Let ms-swift be imported with a megatron-core that has no background saves of its own.

megatron-core 0.21 has removed `strategies.async_utils`. ms-swift 4.6 imports a queue from it and creates one at once,
so `import swift.megatron` fails, also in jobs that never save in the background.

We supply a module whose queue is always empty, and refuse `--async_save true`, the only flag that would use it.
"""

from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, Versions
from swift_guard.patching.importer import synthetic_spec
from swift_guard.upstream import Arguments, Original

_PACKAGE = 'megatron.core.dist_checkpointing.strategies'
PATCH = Patch(
    group='core',
    fault='With megatron-core 0.21, ms-swift 4.6 cannot be imported: "No module named ...async_utils". This fix lets '
    'it train, and refuses `--async_save true`.',
    retire_when="ms-swift uses nvidia-resiliency-ext's queue.",
    stops_job='`--async_save true` is given.',
    versions=Versions('megatron-core', '0.21'),
    restores={_PACKAGE: 'async_utils'},
    swaps={f'{_PACKAGE}.async_utils': 'AsyncCallsQueue? AsyncRequest?'},
    needs={'swift.megatron.utils.megatron_lm_utils': 'AsyncCallsQueue', _PACKAGE: 'torch'},
)
_REFUSAL = (
    '--async_save true does not work with this megatron-core, which has removed the code that ms-swift uses for it. '
    "Leave the flag out, or run `pip install 'megatron-core<0.21'`."
)


class AsyncRequest:
    """ms-swift uses this name only in annotations."""


class AsyncCallsQueue:
    """A queue of background saves that stays empty."""

    def __init__(self, persistent: bool = False) -> None:
        pass

    def get_num_unfinalized_calls(self) -> int:
        return 0

    def schedule_async_request(self, request: AsyncRequest) -> None:
        raise SwiftGuardError(_REFUSAL)


@PATCH.provides(f'{_PACKAGE}.async_utils')
def supply_the_module(name: str) -> ModuleSpec:
    def fill(module: ModuleType) -> None:
        vars(module).update(AsyncCallsQueue=AsyncCallsQueue, AsyncRequest=AsyncRequest)

    return synthetic_spec(name, fill)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def refuse_the_flag(original: Original[None], self: Arguments) -> None:
    if self.async_save:
        raise SwiftGuardError(_REFUSAL)
    original(self)
