"""weight-names: warn of weights that are lost between a checkpoint, Megatron and transformers.

Upstream: mcore-bridge's `GPTBridge.load_weights` reads the tensors that it knows by name, and `save_weights` writes the
names that it knows. Neither compares those names with anything.

Problem: a tensor that the bridge does not know is dropped, so the job trains another model than the one that it was
given. A weight that is saved under a wrong name is drawn at random when transformers loads the model. In both cases the
loss curve looks healthy.

Fix: note which tensors a load reads, and warn of those that no rank has read (unused_tensors.py). After the first save,
compare the saved names and shapes with those of transformers' model (saved_names.py). The patch only warns, and starts
no collective.
"""

from pathlib import Path
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.models import saved_names, unused_tensors
from swift_guard.models.evidence import jobs, weights
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import BRIDGE, Json, Model, Original, T

_LOADER = 'mcore_bridge.utils.safetensors:SafetensorLazyLoader'

PATCH = Patch(
    group='results',
    fault='Nothing warns if a tensor of the checkpoint is not loaded, or if a saved model lacks a weight that '
    'transformers then draws at random.',
    retire_when='mcore-bridge reports unused tensors, and checks what it saves against transformers.',
    versions=MCORE_BRIDGE,
    swaps={'torch.nn.modules.module:Module': 'load_state_dict'},
    needs={
        BRIDGE: 'config',
        'transformers.modeling_utils:PreTrainedModel': '_keys_to_ignore_on_load_missing '
        '_keys_to_ignore_on_load_unexpected',
    },
)

_current_load: unused_tensors.Load | None = None


@PATCH.wraps(f'{BRIDGE}.load_weights')
def watch_load(
    original: Original[T], self: Any, mg_models: list[Model], hf_model_dir: str, *args: object, **kwargs: object
) -> T:
    """Record what this rank reads of the checkpoint, and afterwards report what no rank has used."""
    global _current_load
    load = unused_tensors.Load(str(hf_model_dir))
    _current_load = load
    try:
        result = original(self, mg_models, hf_model_dir, *args, **kwargs)
    finally:
        _current_load = None
    _report_load(load, self)
    return result


@PATCH.observer
def _report_load(load: unused_tensors.Load, bridge: Any) -> None:
    unused_tensors.report(load, bridge.config)


@PATCH.wraps(f'{_LOADER}.get_state_dict')
def note_offered_names(original: Original[Json], self: object) -> Json:
    lazy_tensors = original(self)
    if _current_load:
        _current_load.offered.update(lazy_tensors)
    return lazy_tensors


@PATCH.wraps(f'{_LOADER}._load_tensor', f'{_LOADER}._load_tensor_slice?')
def note_read_name(original: Original[T], self: object, key: str, *args: object, **kwargs: object) -> T:
    if _current_load:
        _current_load.read.add(key)
    return original(self, key, *args, **kwargs)


@PATCH.wraps(f'{BRIDGE}._set_module')
def note_refused_names(
    original: Original[T],
    self: object,
    mg_module: Model,
    hf_state_dict: Json,
    hf_prefix: str,
    *args: object,
    **kwargs: object,
) -> T:
    """Note the tensors that a module such as a vision tower has no weight for. The bridge reads and drops those."""
    load = _current_load
    if load is None or not hasattr(mg_module, 'load_state_dict'):
        return original(self, mg_module, hf_state_dict, hf_prefix, *args, **kwargs)

    load_state_dict = mg_module.load_state_dict

    def load_and_note(*load_args: object, **load_kwargs: object) -> object:
        outcome = load_state_dict(*load_args, **load_kwargs)
        for name in getattr(outcome, 'unexpected_keys', ()):
            load.refused.add(hf_prefix + name)
        return outcome

    with swapped(mg_module, load_state_dict=load_and_note):
        return original(self, mg_module, hf_state_dict, hf_prefix, *args, **kwargs)


@PATCH.wraps(f'{BRIDGE}.save_weights')
def watch_save(
    original: Original[T], self: Any, mg_models: list[Model], output_dir: str, *args: object, **kwargs: object
) -> T:
    result = original(self, mg_models, output_dir, *args, **kwargs)
    peft_format = args[0] if args else kwargs.get('peft_format')
    _report_first_save(self, output_dir, bool(peft_format))
    return result


@PATCH.observer
def _report_first_save(bridge: Any, output_dir: str, is_adapter: bool) -> None:
    """Compare the first saved model and the first saved adapter with transformers. Later saves have the same names."""
    compared_formats = run_state.of(bridge).compared_formats
    if is_rank_zero() and is_adapter not in compared_formats:
        compared_formats.add(is_adapter)
        saved_names.report(Path(output_dir), bridge.config, is_adapter=is_adapter)


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A saved model that lacks weights of the base model',
        consequence='transformers draws the missing weights at random or resets them.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Do not serve this model before you have checked its output. To copy weights that Megatron does not '
        'train from the base model, export again with `--save_missing_weights true`.',
        corrects=None,
    )
)
def saved_model_lacks_weights(job: JobFacts) -> jobs.Answer:
    return weights.lost_in_save(job)
