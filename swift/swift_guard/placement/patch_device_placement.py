from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from swift_guard.device import get_device
from swift_guard.patching import Patch, events, swapped
from swift_guard.placement.redirect import TorchOnOwnDevice, on_own_device
from swift_guard.upstream import TEACHER_LOADERS, Model, Original, T

_MODULES = {
    'callbacks': 'print',
    'trainers': 'base dpo_trainer gkd_trainer kto_trainer rlhf_mixin rollout_mixin trainer utils',
    'utils': 'convert_utils megatron_lm_utils parallel_utils utils',
    # Only ms-swift 4.0 has these. They have moved to mcore-bridge.
    'model': 'gpt_bridge gpts.olmoe',
    'tuners': 'lora',
}
MODULES = [f'swift.megatron.{package}.{name}' for package, names in _MODULES.items() for name in names.split()]
# These call .cuda() or .to('cuda'), which no name in their module can intercept. So does the `build` event.
MOVERS = [
    'swift.megatron.utils.convert_utils:test_convert_precision?',
    # Only ms-swift 4.0 has these.
    'swift.megatron.model.gpt_bridge:GPTBridge._all_gather_tp?',
    'swift.megatron.model.mm_gpts.utils:HuggingFaceModule.__init__?',
    'swift.megatron.utils.parallel_utils:split_cp_inputs?',
]
PATCH = Patch(
    group='core',
    fault="The Megatron trainers place tensors with `'cuda'` or a bare index, which on an NPU works only as far as "
    '`transfer_to_npu` rewrites it.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift places everything through `get_device()`.',
    contract={
        'wrap_model': 'While the function runs, `.cuda()` and `.to("cuda")` move to this rank\'s device.',
        'get_current_device': "In the trainers' own modules it returns a name such as `npu:3`, not an index.",
    },
    swaps={
        **dict.fromkeys(MODULES, 'torch? get_current_device? to_device?'),
        'swift.megatron.utils.router_replay_utils': 'device_name?',
        **dict.fromkeys(('torch:Tensor', 'torch.nn:Module'), 'cuda? to?'),
    },
)


@PATCH.after_import(*(f'{module}?' for module in MODULES))
def answer_with_own_device(module: ModuleType) -> None:
    names = vars(module)
    if 'torch' in names:
        names['torch'] = TorchOnOwnDevice(names['torch'], PATCH.enabled)
    if bare_index := names.get('get_current_device'):
        names['get_current_device'] = lambda: get_device() if PATCH.enabled() else bare_index()
    if move := names.get('to_device'):  # ms-swift 4.0 passes it 'cuda'
        move_to_own = on_own_device(move, position=1)
        names['to_device'] = lambda *args, **kwargs: (move_to_own if PATCH.enabled() else move)(*args, **kwargs)


@PATCH.after_import('swift.megatron.utils.router_replay_utils?')
def replace_remembered_index(module: ModuleType) -> None:
    vars(module)['device_name'] = get_device()


@contextmanager
def _moving_to_own_device() -> Iterator[None]:
    from torch import Tensor
    from torch.nn import Module

    def cuda(movable: Model, device: object = None, **options: object) -> Model:
        return movable.to(get_device(), **options)

    with (
        swapped(Tensor, cuda=cuda, to=on_own_device(Tensor.to, position=1)),
        swapped(Module, cuda=cuda, to=on_own_device(Module.to, position=1)),
    ):
        yield


@PATCH.acts(events.BUILD.during)
def build_on_own_device(build: events.Build) -> Iterator[None]:
    with _moving_to_own_device():
        yield


@PATCH.wraps(*MOVERS)
@PATCH.first_of(optional=True).wraps(*TEACHER_LOADERS)
def move_to_own_device(original: Original[T], *args: object, **kwargs: object) -> T:
    with _moving_to_own_device():
        return original(*args, **kwargs)
