import copy
import os
from dataclasses import asdict
from importlib import import_module

from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.agreement import Choice, Selection, describe
from swift_guard.attention.geometry import Geometry
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.device import device_type
from swift_guard.log import logger
from swift_guard.patching import Patch, imported, one_of
from swift_guard.run import record
from swift_guard.upstream import TRAINER, Arguments, Config, Original, Pipeline, T, Trainer, later_flag

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'
_CONFIG_MODULE = one_of('swift.megatron.model.utils', 'swift.megatron.model.model_config')
PATCH = Patch(
    group='core',
    fault='An attention kernel that crashes, hangs or returns wrong numbers on one node is found only in training, '
    'or never.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine tests a backend before it selects it.',
    contract={'prepare_model': '`args.attention_backend` is another backend if the requested one has failed its test.'},
    stops_job='No attention backend works on every node, or a pinned one fails its test.',
    changes_numbers='If the requested backend fails its test, another backend runs, which rounds differently.',
    tuned_by=(settings.PROBE_TIMEOUT,),
    swaps={backends.UTILS: 'FlashAttentionUtils? get_attention_backend?', backends.DISPATCHER: '_attention_backends?'},
    needs={_CONFIG_MODULE: 'get_mcore_model_config'},
)

_requested = ''
_started: Selection | None = None


@PATCH.first_of().wraps(f'{_ARGUMENTS}._init_attention_backend', f'{_ARGUMENTS}.__post_init__')
def remember_request(original: Original[None], self: Arguments) -> None:
    """Upstream is about to turn `flash_3` into `flash`."""
    global _requested
    _requested = self.attention_backend
    original(self)


@PATCH.wraps('swift.megatron.pipelines.train.sft:MegatronSft.run')
def probe_beside_dataset_preparation(original: Original[T], self: Pipeline) -> T:
    global _started
    _started = _start(self.args, self.template.config)
    try:
        return original(self)
    finally:
        if _started:
            _started.cancel()
        _started = None


@PATCH.wraps(f'{TRAINER}.prepare_model')
def choose_before_loading(original: Original[None], self: Trainer) -> None:
    global _started
    selection, _started = _started or _start(self.args, self.template.config), None
    if selection:
        choice = selection.agree()
        if choice.fell_back:
            _switch(self.args, choice.backend)
        _report(self.args, selection, choice)
    original(self)


def _start(args: Arguments, hf_config: Config) -> Selection | None:
    if backends.family(_requested) not in ('flash', 'fused', 'auto'):
        return None
    if later_flag(args, 'bridge_backend') != 'mcore-bridge':
        return None
    if not backends.native_te_loaded() or device_type() in ('npu', 'musa'):
        return None
    config = imported(_CONFIG_MODULE).get_mcore_model_config(copy.copy(args), copy.deepcopy(hf_config))
    variant = getattr(config, 'experimental_attention_variant', None)  # new in megatron-core 0.16
    if config.softmax_type != 'vanilla' or variant not in (None, 'gated_delta_net'):
        return None  # sinks and sparse attention are not the kernels that the probe runs
    return Selection(_requested, Geometry.of(config, packed=args.padding_free))


def _switch(args: Arguments, backend: str) -> None:
    args.attention_backend = type(args.attention_backend)[backends.family(backend)]
    for variable in backends.SWITCHES.values():
        os.environ.pop(variable, None)
    restrict_flash_version(backend)


def restrict_flash_version(backend: str) -> None:
    for other, flag in backends.FLASH_FLAGS.items():
        if backend in backends.FLASH_FLAGS and other != backend:
            setattr(import_module(backends.UTILS).FlashAttentionUtils, flag, False)
    import_module(backends.DISPATCHER)._attention_backends['backend_selection_requires_update'] = True


def _report(args: Arguments, selection: Selection, choice: Choice) -> None:
    details = {'requested': selection.requested, 'geometry': asdict(selection.geometry), **asdict(choice)}
    record.write(args.output_dir, attention=details)
    if not is_rank_zero():
        return
    if choice.fell_back:
        logger.warning(f'Attention falls back to {choice.backend} on every node.\n{describe(choice.results)}')
    elif any(result['status'] != 'passed' for result in choice.results):
        logger.warning(f'The attention backend is left to Transformer Engine.\n{describe(choice.results)}')
