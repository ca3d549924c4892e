import os
import sys
from types import ModuleType

from swift_guard.device import bind_thread
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Original, mcore

PATCH = Patch(
    group='core',
    fault='A rank binds its device only after imports and plugins, and its checkpoint readers never do: '
    '"Could not compute stream ID on device -1", or stray memory on device 0.',
    report='https://github.com/Ascend/pytorch/issues/20',
    retire_when='ms-swift binds first, and in every thread and child process.',
    contract={'_import_external_plugins': 'The device is bound before a plugin is imported.'},
    stops_job='A local rank has no device.',
    swaps={'swift.megatron.init': 'concurrent', 'megatron.core.dist_checkpointing.strategies.async_utils': 'torch?'},
)


def _bind_rank() -> None:
    # Not in a launcher, and not in a spawned data worker, where a device context would only waste memory.
    if 'RANK' in os.environ and 'LOCAL_RANK' in os.environ and '--multiprocessing-fork' not in sys.orig_argv:
        bind_thread()


PATCH.before_import('swift.megatron')(_bind_rank)


@PATCH.wraps('swift.arguments.base_args.base_args:BaseArguments._import_external_plugins')
def bind_before_plugins(original: Original[None], self: Arguments) -> None:
    _bind_rank()
    original(self)


@PATCH.after_import('swift.megatron.init')
def bind_checkpoint_readers(module: ModuleType) -> None:
    futures = module.concurrent.futures

    def pool(*args: object, **kwargs: object) -> object:
        return futures.ThreadPoolExecutor(*args, initializer=bind_thread if PATCH.enabled() else None, **kwargs)

    vars(module)['concurrent'] = Overlay(module.concurrent, futures=Overlay(futures, ThreadPoolExecutor=pool))


@PATCH.wraps('megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller.async_loop?')
def bind_save_worker(original: Original[None], *args: object, **kwargs: object) -> None:
    """Upstream's fresh process takes CUDA device `rank % count`: another rank's if a node is not fully used."""
    bind_thread()
    torch = mcore.dist_checkpointing.strategies.async_utils.torch
    already_bound = Overlay(torch.cuda, device_count=lambda: 1, set_device=lambda device: None)
    with swapped(mcore.dist_checkpointing.strategies.async_utils, torch=Overlay(torch, cuda=already_bound)):
        original(*args, **kwargs)
