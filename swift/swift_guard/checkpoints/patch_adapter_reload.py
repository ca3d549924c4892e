"""adapter-reload: load everything that a LoRA job has trained, and not only the LoRA matrices.

Upstream: the bridge loads no bias from an adapter in safetensors, except in a vision tower. For an mcore adapter,
`_filter_adapter_state_dict` leaves the biases out of both saving and loading. `--mcore_model` is loaded after
`--adapters`.

Problem: (1) The biases that `--lora_bias all` has trained are lost by `--adapters`, by `megatron export`, and by a
resume in bf16. (2) With `--mcore_model`, the base model overwrites what `--adapters` has loaded for
`--modules_to_save`.

Fix: (1) Load the biases of an adapter that has them, and save them in an mcore adapter. Unpatched ms-swift ignores the
extra tensors. (2) Load `--adapters` again after the base model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from swift_guard.patching import MCORE_BRIDGE, Patch, swapped
from swift_guard.upstream import BRIDGE, Arguments, Json, Model, Optimizer, Original, T, mcore, swift, torch

_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='results',
    fault='The biases that `--lora_bias all` has trained are lost by `--adapters`, by `megatron export` and by a '
    'resume in bf16. `--mcore_model` overwrites the `--modules_to_save` that `--adapters` has loaded.',
    retire_when='ms-swift loads everything that an adapter has trained.',
    contract={'load_weights': 'With `--mcore_model`, an adapter with more than LoRA matrices is loaded a second time.'},
    changes_numbers="A loaded adapter's biases and saved modules.",
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_set_qkv _set_state_dict', _MODULE: '_filter_adapter_state_dict'},
    swaps={BRIDGE: '_peft_format', _MODULE: '_filter_adapter_state_dict'},
    needs={BRIDGE: '_adapter_name _set_weight config', _MODULE: '_load_iteration'},
)

_POLICY = 'default'  # All adapters share the biases, so a reference adapter must not replace those of this adapter.


# An adapter in safetensors.


def _is_loading_policy_adapter(bridge: Any, to_mcore: bool) -> bool:
    return to_mcore and bridge._peft_format and bridge._adapter_name == _POLICY


def _saved_bias(adapter: Json, name: str) -> Any:
    """Return the adapter's lazy tensor for this bias, or None. PEFT moves a module that has LoRA to `base_layer`."""
    module, _, parameter = name.rpartition('.')
    return adapter.get(name) or adapter.get(f'{module}.base_layer.{parameter}')


@PATCH.wraps(f'{BRIDGE}._set_state_dict')
def load_bias(
    original: Original[None],
    self: Any,
    mg_module: Model,
    mg_key: str,
    hf_state_dict: Json,
    hf_key: str,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> None:
    """Load one bias from an adapter, in the way that the bridge loads it from a full model."""
    original(self, mg_module, mg_key, hf_state_dict, hf_key, to_mcore, *args, **kwargs)
    if not _is_loading_policy_adapter(self, to_mcore) or not hf_key.endswith('bias'):
        return
    bias = _saved_bias(hf_state_dict, hf_key)
    if bias is not None:
        with swapped(self, _peft_format=False):
            original(self, mg_module, mg_key, {hf_key: bias}, hf_key, to_mcore, *args, **kwargs)


@PATCH.wraps(f'{BRIDGE}._set_qkv')
def load_attention_biases(
    original: Original[T], self: Any, mg_attn: Model, hf_state_dict: Json, to_mcore: bool, *args: object, **kwargs: Any
) -> T:
    """Load the biases of the query, key and value, which Megatron holds in one tensor, group after group."""
    result = original(self, mg_attn, hf_state_dict, to_mcore, *args, **kwargs)
    if not _is_loading_policy_adapter(self, to_mcore):
        return result
    saved = [_saved_bias(hf_state_dict, f'{projection}_proj.bias') for projection in 'qkv']
    if not all(saved) or not (self.config.add_qkv_bias or self.config.add_bias_linear):
        return result

    groups = kwargs.get('num_query_groups') or self.config.num_query_groups or self.config.num_attention_heads
    by_group = torch.hstack([bias.load().unflatten(0, (groups, -1)) for bias in saved])
    self._set_weight(mg_attn.linear_qkv.bias, by_group.flatten(), 'linear_qkv.bias')
    return result


# An mcore adapter.


def _is_bias(name: str, entry: object) -> bool:
    """Return whether this entry of a sharded state dict is a bias that PEFT trains. A router's bias is frozen."""
    parameter = name.rpartition('.')[2]
    if 'bias' not in parameter or 'expert_bias' in parameter:
        return False
    belongs_to_one_adapter = any(part in name for part in ('.lora_', '.modules_to_save.', '.original_module.'))
    # FSDP's entries are plain tensors, without a key.
    return not belongs_to_one_adapter and hasattr(entry, 'key')


@contextmanager
def _keeping_biases(is_wanted: Callable[[str], bool]) -> Iterator[None]:
    """Inside this block, an adapter's state dict also has each bias whose key in the checkpoint `is_wanted`."""
    module = swift.megatron.utils.megatron_lm_utils
    keep_only_adapter = module._filter_adapter_state_dict

    def keep_adapter_and_biases(state_dict: Json, peft_format: bool, *args: object, **kwargs: object) -> None:
        biases = []
        for model_key, weights in state_dict.items():
            if peft_format and model_key.startswith('model'):
                biases += [(model_key, name, entry) for name, entry in weights.items() if _is_bias(name, entry)]
        keep_only_adapter(state_dict, peft_format, *args, **kwargs)
        for model_key, name, entry in biases:
            if is_wanted(entry.key):
                state_dict[model_key][name] = entry

    with swapped(module, _filter_adapter_state_dict=keep_adapter_and_biases):
        yield


@PATCH.wraps(f'{_MODULE}:save_mcore_checkpoint')
def save_biases(original: Original[T], args: Arguments, *others: object, **kwargs: object) -> T:
    if args.lora_bias != 'all':
        return original(args, *others, **kwargs)
    with _keeping_biases(lambda key: True):
        return original(args, *others, **kwargs)


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def load_complete_adapter(
    original: Original[T],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    opt_param_scheduler: object = None,
    load_arg: str = 'mcore_model',
    *others: object,
    **kwargs: object,
) -> T:
    """Load the biases that an mcore adapter has. After an mcore base model, restore what `--adapters` had loaded."""
    load = partial(original, args, ddp_models, optimizer, opt_param_scheduler, load_arg, *others, **kwargs)
    if load_arg == 'mcore_adapter':
        saved_keys = cache(lambda: _saved_keys(args.mcore_adapter))
        with _keeping_biases(lambda key: key in saved_keys()):
            return load()

    result = load()
    # Only the trainer passes an optimizer. An export loads its base model first.
    if load_arg == 'mcore_model' and optimizer is not None and _adapter_overlaps_base(args):
        models = mcore.utils.unwrap_model(ddp_models)
        models[0].config.bridge.load_weights(models, args.adapters[0], peft_format=True, adapter_name=_POLICY)
        if args.fp16 or args.bf16:
            optimizer.reload_model_params()  # The optimizer has its own copy of the weights, in fp32.
    return result


def _saved_keys(folder: str) -> set[str]:
    """Return the keys of an mcore checkpoint's tensors. An adapter from unpatched ms-swift has no biases."""
    from torch.distributed.checkpoint import FileSystemReader

    step = swift.megatron.utils.megatron_lm_utils._load_iteration(
        str(Path(folder, 'latest_checkpointed_iteration.txt'))
    )
    reader = FileSystemReader(Path(folder, f'iter_{step:07d}'))
    return set(reader.read_metadata().state_dict_metadata)


def _adapter_overlaps_base(args: Arguments) -> bool:
    """Return whether `--adapters` has loaded weights that the base model has too."""
    if args.tuner_type == 'full' or not args.adapters or args.mcore_adapter:
        return False
    return bool(args.modules_to_save) or args.lora_bias == 'all'
