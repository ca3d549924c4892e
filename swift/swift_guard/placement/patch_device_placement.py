"""device-placement: put every tensor of the Megatron trainers on `get_device()`.

Upstream: the trainers place tensors with `'cuda'`, with `.cuda()`, or with the bare index that `get_current_device()`
returns. The first two ask for CUDA, and the third leaves the type of the device to torch.

Problem: on an NPU, a request for CUDA works only where torch_npu's `transfer_to_npu` happens to rewrite it. Elsewhere
the request fails, or the tensor goes to another device and the job fails with "found at least two devices".

Fix: answer each such request with this rank's full device, such as `npu:3`. There are two kinds of request:

1. Most requests go through a name in upstream's module, such as `torch.zeros(device='cuda')`. In each of `MODULES` we
   replace those names, so no other library is affected.
2. A few are methods of a tensor or a model, such as `model.cuda()`. While one of `MOVERS` runs, we replace the methods.

The regression test scans upstream's source, and fails on any use of CUDA that neither covers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from swift_guard.device import get_device
from swift_guard.patching import Patch, events, swapped
from swift_guard.placement.redirect import TorchOnOwnDevice, on_own_device
from swift_guard.upstream import TEACHER_LOADERS, Model, Original, T

# Upstream's modules that ask for CUDA through one of their own global names.
MODULES = [
    'swift.megatron.callbacks.print',
    'swift.megatron.trainers.base',
    'swift.megatron.trainers.dpo_trainer',
    'swift.megatron.trainers.gkd_trainer',
    'swift.megatron.trainers.kto_trainer',
    'swift.megatron.trainers.rlhf_mixin',
    'swift.megatron.trainers.rollout_mixin',
    'swift.megatron.trainers.trainer',
    'swift.megatron.trainers.utils',
    'swift.megatron.utils.convert_utils',
    'swift.megatron.utils.megatron_lm_utils',
    'swift.megatron.utils.parallel_utils',
    'swift.megatron.utils.utils',
    # Only ms-swift 4.0 has these three. Later releases have moved them to mcore-bridge.
    'swift.megatron.model.gpt_bridge',
    'swift.megatron.model.gpts.olmoe',
    'swift.megatron.tuners.lora',
]
# Upstream's functions that call `.cuda()` or `.to('cuda')`. A name that ends in `?` may be missing.
MOVERS = [
    'swift.megatron.utils.convert_utils:test_convert_precision?',
    # Only ms-swift 4.0 has these three.
    'swift.megatron.model.gpt_bridge:GPTBridge._all_gather_tp?',
    'swift.megatron.model.mm_gpts.utils:HuggingFaceModule.__init__?',
    'swift.megatron.utils.parallel_utils:split_cp_inputs?',
]

PATCH = Patch(
    group='core',
    fault="The Megatron trainers place tensors with `'cuda'` or a bare device index. On an NPU, that works only where "
    '`transfer_to_npu` rewrites it.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift places every tensor through `get_device()`.',
    contract={
        'wrap_model': 'While the function runs, `.cuda()` and `.to("cuda")` move to this rank\'s device.',
        'get_current_device': "In the trainers' own modules, it returns a name such as `npu:3` and not an index.",
    },
    swaps={
        **dict.fromkeys(MODULES, 'torch? get_current_device? to_device?'),
        'swift.megatron.utils.router_replay_utils': 'device_name?',
        'torch:Tensor': 'cuda? to?',
        'torch.nn:Module': 'cuda? to?',
    },
)


@PATCH.after_import(*(f'{module}?' for module in MODULES))
def redirect_global_names(module: ModuleType) -> None:
    """Replace the module's `torch`, `get_current_device` and `to_device` with versions that use this rank's device.

    The replacements stay for good, so each one asks at every call whether the patch is still on.
    """
    names = vars(module)
    if 'torch' in names:
        names['torch'] = TorchOnOwnDevice(names['torch'], PATCH.enabled)
    if 'get_current_device' in names:
        names['get_current_device'] = _while_enabled(get_device, otherwise=names['get_current_device'])
    if 'to_device' in names:  # ms-swift 4.0 calls `to_device(batch, 'cuda')`
        to_device = names['to_device']
        names['to_device'] = _while_enabled(on_own_device(to_device, position=1), otherwise=to_device)


def _while_enabled(replacement: Original[T], otherwise: Original[T]) -> Original[T]:
    def call(*args: object, **kwargs: object) -> T:
        if PATCH.enabled():
            return replacement(*args, **kwargs)
        return otherwise(*args, **kwargs)

    return call


@PATCH.after_import('swift.megatron.utils.router_replay_utils?')
def replace_stored_index(module: ModuleType) -> None:
    """Set the module's `device_name`, which it computes on import as a bare index, to this rank's device."""
    vars(module)['device_name'] = get_device()


@contextmanager
def _redirecting_methods() -> Iterator[None]:
    """Make `.cuda()` and `.to('cuda')` move tensors and models to this rank's device, within the block."""
    from torch import Tensor
    from torch.nn import Module

    def cuda(tensor_or_model: Model, device: object = None, **options: object) -> Model:
        return tensor_or_model.to(get_device(), **options)

    with (
        swapped(Tensor, cuda=cuda, to=on_own_device(Tensor.to, position=1)),
        swapped(Module, cuda=cuda, to=on_own_device(Module.to, position=1)),
    ):
        yield


@PATCH.acts(events.BUILD.during)
def redirect_methods_in_wrap_model(build: events.Build) -> Iterator[None]:
    """Redirect `.cuda()` to this rank's device while upstream's `wrap_model` moves the policy model."""
    with _redirecting_methods():
        yield


@PATCH.wraps(*MOVERS)
@PATCH.first_of(optional=True).wraps(*TEACHER_LOADERS)
def redirect_methods(original: Original[T], *args: object, **kwargs: object) -> T:
    with _redirecting_methods():
        return original(*args, **kwargs)
