"""device-binding: bind every rank, thread and worker to its device before it can use one.

Upstream: a rank sets its current device while Megatron initialises, which is after its imports and plugins have run.
The threads that read a checkpoint never set one. The worker process of `--async_save` takes CUDA device
`rank % device_count`.

Problem: the current device belongs to a thread. On an NPU, a thread without one fails with "Could not compute stream ID
on device -1". On a GPU, that thread silently uses device 0 and wastes memory there.

Fix: call `bind_thread` before Megatron or a plugin is imported, in each reader thread, and in the save worker.
"""

import os
import sys
from types import ModuleType

from swift_guard.device import bind_thread
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Original, mcore

PATCH = Patch(
    group='core',
    fault='A rank binds its device only after imports and plugins have run, and its checkpoint readers never bind it. '
    'The result is "Could not compute stream ID on device -1", or wasted memory on device 0.',
    report='https://github.com/Ascend/pytorch/issues/20',
    retire_when='ms-swift binds the device before its imports, and in every thread and child process.',
    contract={'_import_external_plugins': 'The device is bound before a plugin is imported.'},
    stops_job='A local rank has no device.',
    swaps={'swift.megatron.init': 'concurrent', 'megatron.core.dist_checkpointing.strategies.async_utils': 'torch?'},
)


def _bind_if_this_is_a_rank() -> None:
    """Bind the device, unless this is a launcher or a data loader's worker, where that would only waste memory."""
    started_by_torchrun = 'RANK' in os.environ and 'LOCAL_RANK' in os.environ
    # A spawned worker inherits those variables. Only its command line shows that it is no rank.
    is_spawned_worker = '--multiprocessing-fork' in sys.orig_argv
    if started_by_torchrun and not is_spawned_worker:
        bind_thread()


@PATCH.before_import('swift.megatron')
def bind_before_megatron() -> None:
    _bind_if_this_is_a_rank()


@PATCH.wraps('swift.arguments.base_args.base_args:BaseArguments._import_external_plugins')
def bind_before_plugins(original: Original[None], self: Arguments) -> None:
    _bind_if_this_is_a_rank()
    original(self)


@PATCH.after_import('swift.megatron.init')
def bind_checkpoint_readers(module: ModuleType) -> None:
    """Make each thread bind its device when it starts, in the thread pools that this one module creates."""
    futures = module.concurrent.futures

    def create_pool(*args: object, **kwargs: object) -> object:
        initializer = bind_thread if PATCH.enabled() else None
        return futures.ThreadPoolExecutor(*args, initializer=initializer, **kwargs)

    binding_futures = Overlay(futures, ThreadPoolExecutor=create_pool)
    vars(module)['concurrent'] = Overlay(module.concurrent, futures=binding_futures)


@PATCH.wraps('megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller.async_loop?')
def bind_save_worker(original: Original[None], *args: object, **kwargs: object) -> None:
    """Bind the save worker to its own rank's device, and ignore upstream's choice.

    Upstream chooses `rank % device_count`, which is another rank's device if a node's devices are not all in use.
    """
    bind_thread()
    torch = mcore.dist_checkpointing.strategies.async_utils.torch
    # On an NPU, CUDA's device count is 0, and upstream would divide by it.
    already_bound = Overlay(torch.cuda, device_count=lambda: 1, set_device=lambda device: None)
    with swapped(mcore.dist_checkpointing.strategies.async_utils, torch=Overlay(torch, cuda=already_bound)):
        original(*args, **kwargs)
