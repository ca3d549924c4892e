"""attention-probe: test the attention kernel on every GPU before the weights load, and fall back if it is broken.

Upstream: `_init_attention_backend` hands `--attention_backend` on to Megatron. Transformer Engine's
`get_attention_backend` then chooses among the installed kernels by their versions and features, and tests none of them.

Problem: a kernel can be broken on a single node, for example because it was built for another torch. If it crashes or
hangs, the user finds out only in the first step, after the data and the weights have loaded. If it returns wrong
numbers, the job trains on them without any error.

Fix: while the datasets are prepared, each rank runs the kernel forward and backward in a child process, and compares
the results with fp32. Before the model is built, all ranks agree on a backend that works on every node: the requested
one, then FlashAttention-2, then cuDNN. The job stops if none works, or if a pinned version such as `flash_3` fails.
"""

import copy
import os
from dataclasses import asdict
from importlib import import_module

from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.selection import Choice, Selection, describe_results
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
    fault='An attention kernel that crashes or hangs on one node is noticed only when training starts. A kernel that '
    'returns wrong numbers may never be noticed.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine tests a backend before it selects it.',
    contract={
        'prepare_model': 'If the requested backend has failed its test, `args.attention_backend` holds the fallback.'
    },
    stops_job='No attention backend works on every node, or a pinned version such as `flash_3` fails its test.',
    changes_numbers='If the requested backend fails its test, another backend runs, which rounds differently.',
    tuned_by=(settings.PROBE_TIMEOUT,),
    swaps={backends.UTILS: 'FlashAttentionUtils? get_attention_backend?', backends.DISPATCHER: '_attention_backends?'},
    needs={_CONFIG_MODULE: 'get_mcore_model_config'},
)

# The value of --attention_backend as the user gave it.
_requested_backend = ''
# The selection whose first probe has started, until `choose_backend` takes it.
_pending_selection: Selection | None = None


@PATCH.first_of().wraps(f'{_ARGUMENTS}._init_attention_backend', f'{_ARGUMENTS}.__post_init__')
def remember_requested_backend(original: Original[None], self: Arguments) -> None:
    """Remember the value of `--attention_backend`, before upstream turns a value such as `flash_3` into `flash`."""
    global _requested_backend
    _requested_backend = self.attention_backend
    original(self)


@PATCH.wraps('swift.megatron.pipelines.train.sft:MegatronSft.run')
def start_probe_early(original: Original[T], self: Pipeline) -> T:
    """Start testing the requested attention backend, so that the test runs while upstream prepares the datasets."""
    global _pending_selection
    _pending_selection = _start_selection(self.args, self.template.config)
    try:
        return original(self)
    finally:
        if _pending_selection is not None:  # the job has ended before it built a model
            _pending_selection.cancel()
        _pending_selection = None


@PATCH.wraps(f'{TRAINER}.prepare_model')
def choose_backend(original: Original[None], self: Trainer) -> None:
    """Agree with the other ranks on a backend, and then let upstream build the model with it."""
    global _pending_selection
    selection = _pending_selection
    _pending_selection = None
    if selection is None:  # a script can build a trainer without calling `MegatronSft.run`
        selection = _start_selection(self.args, self.template.config)

    if selection is not None:
        choice = selection.agree()
        if choice.fell_back:
            _switch_backend(self.args, choice.backend)
        _record_and_warn(self.args, selection, choice)
    original(self)


def _start_selection(args: Arguments, hf_config: Config) -> Selection | None:
    """Start probing the requested backend. Return None if the job uses no kernel that the probe can test."""
    if backends.family(_requested_backend) not in ('flash', 'fused', 'auto'):
        return None
    if later_flag(args, 'bridge_backend') != 'mcore-bridge':
        return None
    if not backends.native_te_loaded() or device_type() in ('npu', 'musa'):
        return None

    # Upstream gets copies, so that this additional call cannot change the job's own objects.
    config = imported(_CONFIG_MODULE).get_mcore_model_config(copy.copy(args), copy.deepcopy(hf_config))

    # Attention sinks and sparse attention run other kernels than the probe does.
    has_sinks = config.softmax_type != 'vanilla'
    variant = getattr(config, 'experimental_attention_variant', None)  # new in megatron-core 0.16
    if has_sinks or variant not in (None, 'gated_delta_net'):
        return None
    return Selection(_requested_backend, Geometry.from_config(config, packed=args.padding_free))


def _switch_backend(args: Arguments, backend: str) -> None:
    """Make the model that is about to be built use this backend."""
    backend_enum = type(args.attention_backend)  # Megatron's AttnBackend
    args.attention_backend = backend_enum[backends.family(backend)]

    # Megatron sets these variables from the flag, and raises if they still have values for the old backend.
    for variable in backends.FAMILY_VARIABLES.values():
        os.environ.pop(variable, None)
    restrict_flash_version(backend)


def restrict_flash_version(backend: str) -> None:
    """If `backend` is one version of flash attention, hide the other versions from Transformer Engine.

    The probe's child process calls this too. It is in this file because only a patch may change upstream.
    """
    if backend in backends.FLASH_FLAGS:
        flash_utils = import_module(backends.UTILS).FlashAttentionUtils
        for version, installed_flag in backends.FLASH_FLAGS.items():
            if version != backend:
                setattr(flash_utils, installed_flag, False)

    # Transformer Engine caches its choice, so tell it to choose again.
    import_module(backends.DISPATCHER)._attention_backends['backend_selection_requires_update'] = True


def _record_and_warn(args: Arguments, selection: Selection, choice: Choice) -> None:
    """Save the choice in swift_guard.json. On rank 0, also warn if any probe did not pass."""
    details = {'requested': selection.requested, 'geometry': asdict(selection.geometry), **asdict(choice)}
    record.write(args.output_dir, attention=details)
    if not is_rank_zero():
        return

    if choice.fell_back:
        headline = (
            f'Attention falls back to {choice.backend} on every node, because --attention_backend '
            f'{selection.requested} does not work on some node, or selects different kernels on different nodes.'
        )
    elif any(result['status'] != 'passed' for result in choice.results):
        headline = (
            'The kernel test before training could not confirm that one attention backend works on every node. '
            'The job continues with the backend that Transformer Engine chooses.'
        )
    else:
        return
    logger.warning(f'{headline}\n{describe_results(choice.results)}')
