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

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts
from swift_guard.patching import MCORE_BRIDGE, Patch, Possibly, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.run import completion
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
    needs={BRIDGE: '_adapter_name _set_weight config'},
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

    # Only the pipeline stages that have a bias get here. Upstream's reader of this file would start a collective.
    step = int(Path(folder, completion.TRACKER).read_bytes())
    reader = FileSystemReader(Path(folder, f'iter_{step:07d}'))
    return set(reader.read_metadata().state_dict_metadata)


def _adapter_overlaps_base(args: Arguments) -> bool:
    """Return whether `--adapters` has loaded weights that the base model has too."""
    if args.tuner_type == 'full' or not args.adapters or args.mcore_adapter:
        return False
    return bool(args.modules_to_save) or args.lora_bias == 'all'


def _loads_biases(job: JobFacts) -> str | None:
    """Return the evidence that the job loads an adapter whose training has changed the model's biases."""
    flag = 'mcore_adapter' if job['mcore_adapter'] else 'adapters'
    source = job.folder_in(flag)
    if source is None or source.flags.get('lora_bias', job['lora_bias']) != 'all':
        return None
    if job.had_on(PATCH.name) and source.is_adapter and not lora_facts.biases_among(source.tensor_names):
        return None  # The patch had nothing to load. The fault is that of the run which saved the adapter.
    # The bridge does load a tower's biases from safetensors.
    if not lora_facts.model_has_biases(job, count_towers=flag == 'mcore_adapter'):
        return None
    return f'The job loads --{flag} {source.path!s:.200}, which was trained with --lora_bias all.'


def _loads_master_weights(job: JobFacts) -> bool:
    """Return whether the job restores the optimizer's state, which has the biases in fp32."""
    if not job.is_resume or not job['mcore_adapter'] or job['no_load_optim']:
        return False
    if job['bf16'] and job['use_precision_aware_optimizer']:  # This optimizer keeps only the bits that bf16 drops.
        return False
    return not (job.resumed_from and job.resumed_from.flags.get('no_save_optim'))


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume with `--lora_bias all` in bf16 or fp16',
        consequence="The resumed run starts with the base model's biases, so it differs from an uninterrupted run.",
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice="The optimizer's state has the trained biases, and restores them after the first step.",
        corrects='the biases that this job resumes with',
    )
)
def resume_starts_with_base_biases(job: JobFacts) -> str | None:
    if not job.is_16_bit or not _loads_master_weights(job):
        return None
    return _loads_biases(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--adapters` or `--mcore_adapter` with an adapter from `--lora_bias all`, unless a resume loads the '
        "optimizer's master weights",
        consequence="The trained biases are not loaded, so the job starts with the base model's biases.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='An adapter from unpatched ms-swift has no biases. Start from the merged copy of that checkpoint.',
        corrects='the biases of the adapter that this job loads',
    )
)
def trained_biases_not_loaded(job: JobFacts) -> str | None:
    if job.is_export or _loads_master_weights(job):
        return None
    return _loads_biases(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`megatron export` with an adapter from `--lora_bias all`',
        consequence="The trained biases are not loaded, so the export has the base model's biases.",
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Only an adapter that was saved with swift-guard has the biases. Otherwise serve the merged copy that '
        'training saved, or train again if there is none.',
        corrects="the biases in exports of this job's adapter",
    )
)
def export_lacks_biases(job: JobFacts) -> str | Possibly | None:
    if job.is_export:
        return _loads_biases(job)
    if job['tuner_type'] != 'lora' or job['lora_bias'] != 'all':
        return None
    is_exported = lora_facts.is_megatron_export(job)
    if not is_exported and job['save_safetensors']:
        return None  # whole-adapter reports what such a run has saved.
    if not lora_facts.model_has_biases(job, count_towers=True):
        return None
    if not is_exported:
        return 'The job has --lora_bias all, and saves only an mcore adapter, which leaves the biases out.'

    adapter = job.outputs.adapter
    if adapter and not job.had_on(PATCH.name) and lora_facts.biases_among(adapter.tensor_names):
        return Possibly('This export has biases. They are untrained if the exported checkpoint had none.')
    return 'This folder is an export of a training with --lora_bias all.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--adapters` with `--mcore_model`, and `--modules_to_save` or a classification head',
        consequence="The base model overwrites the adapter's trained modules, so the job starts without their "
        'training.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects='the trained modules of the adapter that this job loads',
    )
)
def base_overwrites_saved_modules(job: JobFacts) -> str | None:
    if not job['mcore_model'] or not job['adapters'] or job['mcore_adapter'] or job.is_export:
        return None
    modules = list(job['modules_to_save'] or [])
    if job['task_type'] == 'seq_cls':  # Upstream adds the head to the list after it has written args.json.
        modules.append('output_layer')
    if not modules:
        return None
    return f'The job loads --mcore_model after --adapters, which has trained {", ".join(modules):.100}.'
