"""async-save-module: let ms-swift be imported with a megatron-core that has no background saves of its own.

Upstream: ms-swift 4.6's `megatron_lm_utils` imports `AsyncCallsQueue` from Megatron's `strategies.async_utils`, and
creates a queue at once.

Problem: megatron-core 0.21 has removed that module. `import swift.megatron` fails with "No module named
...async_utils", even for a job that never saves in the background.

Fix: provide a module whose queue is always empty, and refuse `--async_save true`, the only flag that would use it.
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
    fault='With megatron-core 0.21, ms-swift 4.6 cannot be imported: "No module named ...async_utils". This patch '
    'lets ms-swift train, but refuses `--async_save true`.',
    retire_when="ms-swift uses nvidia-resiliency-ext's queue for background saves.",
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
    """An empty class, because ms-swift uses this name only in type annotations."""


class AsyncCallsQueue:
    """A queue of background saves that is always empty, and that refuses every request."""

    def __init__(self, persistent: bool = False) -> None:
        pass

    def get_num_unfinalized_calls(self) -> int:
        return 0

    def schedule_async_request(self, request: AsyncRequest) -> None:
        raise SwiftGuardError(_REFUSAL)


@PATCH.provides(f'{_PACKAGE}.async_utils')
def provide_async_utils(name: str) -> ModuleSpec:
    """Return a spec for a module that has only the two names that ms-swift imports."""

    def fill(module: ModuleType) -> None:
        vars(module).update(AsyncCallsQueue=AsyncCallsQueue, AsyncRequest=AsyncRequest)

    return synthetic_spec(name, fill)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def refuse_async_save(original: Original[None], self: Arguments) -> None:
    """Refuse `--async_save true` at launch, so that the job does not train until its first save and fail there."""
    if self.async_save:
        raise SwiftGuardError(_REFUSAL)
    original(self)
