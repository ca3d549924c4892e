"""mlp-names: save an MLP's gate and up projections under the names that transformers loads.

Upstream: `GPTBridge._set_mlp_state` loads a dense MLP either from `gate_up_proj` or from `gate_proj` and `up_proj`. It
always saves the two separate tensors. `--save_missing_weights true` then copies each tensor of the base model whose
name was not saved.

Problem: (1) GLM-4 and GLM-4V have only `gate_up_proj` in transformers, which initialises that weight at random. PEFT
skips its LoRA. (2) Under tensor parallelism, the bridge splits the LoRA matrix B of a `gate_up_proj` along the wrong
dimension. (3) If the base model has the other format, `--save_missing_weights true` adds its untrained tensors next to
the trained ones. That also happens between fused experts and separate experts.

Fix: (1) Join the two projections when such a model is saved. (2) Split a joined adapter before the bridge loads it.
(3) Treat both formats' names as the same weight. Where a checkpoint already has both, load the trained one.
"""

import re
from functools import partial
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.models import tensor_names
from swift_guard.models.evidence import jobs, weights
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.patching.wrong_results import Possibly
from swift_guard.upstream import BRIDGE, Model, Original, Tensor, Tensors, mcore_bridge, torch

PATCH = Patch(
    group='results',
    fault='A saved dense GLM-4 or GLM-4V has `gate_proj` and `up_proj`, so transformers initialises its `gate_up_proj` '
    "at random, and PEFT skips that layer's LoRA. Under tensor parallelism, the LoRA of a `gate_up_proj` is loaded "
    'wrongly. `--save_missing_weights true` can add untrained MLPs or experts under a second name.',
    retire_when='mcore-bridge saves `gate_up_proj` for the models that have it, and splits its LoRA by rows.',
    contract={'_set_mlp_state': 'During a save of GLM-4 or GLM-4V, the method returns `gate_up_proj`.'},
    changes_numbers='A saved GLM-4 or GLM-4V has its trained MLPs, and an adapter for `gate_up_proj` loads correctly '
    'under tensor parallelism.',
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_set_mlp_state'},
    needs={BRIDGE: 'llm_model_type _is_saving _peft_target_modules', 'mcore_bridge.utils.safetensors': 'LazyTensor'},
)

# The language models whose dense MLP is one `gate_up_proj` in transformers. The loaded checkpoint cannot tell us this:
# there is none after --mcore_model, and one that unpatched ms-swift has saved has the wrong names.
_JOINED_IN_TRANSFORMERS = {'glm', 'glm4', 'glm4v', 'glm4v_text', 'phi3'}
# ms-swift 4.0 asked transformers' model for the names, and saved them correctly.
_SAVES_SEPARATE_NAMES = Versions('ms-swift', '4.1')

_PROJECTION = re.compile(r'\.(gate|up|gate_up)_proj(\.weight)?$')
_DOWN_PROJECTION = re.compile(r'\.down_proj\.weight$')
_EXPERT_INDEX = re.compile(r'\.experts\.\d+(?=\.(gate_up|down)_proj$)')

LazyTensors = dict[str, Any]  # the bridge's `LazyTensor` objects, by name


@PATCH.wraps(f'{BRIDGE}._set_mlp_state')
def use_the_names_of_transformers(
    original: Original[Tensors],
    self: Any,
    mg_mlp: Model | None,
    hf_state_dict: LazyTensors,
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> Tensors:
    """Load or export one MLP, or one rank's experts."""
    is_joined = self.llm_model_type in _JOINED_IN_TRANSFORMERS
    if to_mcore:
        hf_state_dict = _with_split_lora(hf_state_dict, hf_prefix)
        if is_joined and f'{hf_prefix}gate_proj.weight' in hf_state_dict:
            # Only the bridge writes this name. A joined tensor beside it is a copy of the untrained base model's.
            joined_prefix = f'{hf_prefix}gate_up_proj.'
            hf_state_dict = {name: lazy for name, lazy in hf_state_dict.items() if not name.startswith(joined_prefix)}

    # An export that is not a save goes to vLLM, which accepts the separate names.
    if to_mcore or not is_joined or not self._is_saving:
        return original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)

    # The bridge writes this set into the adapter's config. A vision tower may have added the separate names already.
    new_targets = {'gate_proj', 'up_proj'} - self._peft_target_modules
    exported = original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)
    if f'{hf_prefix}gate_proj.lora_A.weight' in exported:
        self._peft_target_modules -= new_targets
        self._peft_target_modules.add('gate_up_proj')
    return _joined(exported, hf_prefix)


def _joined(exported: Tensors, prefix: str) -> Tensors:
    """Return an MLP's tensors, with each pair from `gate_proj` and `up_proj` as one tensor of `gate_up_proj`."""
    joined = dict(exported)
    for suffix in ('weight', 'weight_scale_inv', 'lora_A.weight', 'lora_B.weight'):
        if f'{prefix}gate_proj.{suffix}' not in joined:
            continue
        gate = joined.pop(f'{prefix}gate_proj.{suffix}')
        up = joined.pop(f'{prefix}up_proj.{suffix}')
        if suffix == 'lora_A.weight':  # Megatron trains one matrix A for both projections.
            joined[f'{prefix}gate_up_proj.{suffix}'] = gate
        else:
            joined[f'{prefix}gate_up_proj.{suffix}'] = torch.cat([gate, up])
    return joined


def _with_split_lora(saved: LazyTensors, prefix: str) -> LazyTensors:
    """Return the saved tensors, with the LoRA of each `gate_up_proj` under `prefix` as that of two projections."""
    split = {}
    for name, lazy in saved.items():
        if not name.startswith(prefix) or '.gate_up_proj.lora_' not in name:
            split[name] = lazy
            continue
        for half, projection in enumerate(['.gate_proj.', '.up_proj.']):
            part = lazy
            if '.lora_B.' in name:
                part = mcore_bridge.utils.safetensors.LazyTensor(loader=partial(_load_half, lazy, half))
            split[name.replace('.gate_up_proj.', projection)] = part
    return split


def _load_half(lazy: Any, half: int) -> Tensor:
    rows: Tensor = lazy.load()
    return rows.chunk(2)[half]


@PATCH.wraps(f'{BRIDGE}._normalize_missing_weight_key?')
def identify_both_formats(original: Original[str], self: Any, key: str) -> str:
    """Return one name for a projection, whether it is joined or separate, and for one expert or for all."""
    name = original(self, key)
    name = _PROJECTION.sub('.gate_up_proj', name)
    name = _DOWN_PROJECTION.sub('.down_proj', name)
    return _EXPERT_INDEX.sub('.experts', name)


def _in_language_model(names: set[str], part: str) -> list[str]:
    """Return the sorted names that contain `part`. A vision tower's MLPs keep their own names, so they are left out."""
    return sorted(name for name in names if part in name and not tensor_names.TOWER.search(name))


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A dense GLM-4 or GLM-4V, from ms-swift 4.1 on',
        consequence='The saved model or adapter has `gate_proj` and `up_proj`, so transformers initialises '
        '`gate_up_proj` at random, and PEFT skips its LoRA.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='Megatron loads such a save. To rename its tensors, run `megatron export --model FOLDER --to_hf '
        'true`. For an adapter, pass `--adapters FOLDER` in place of `--model`.',
        corrects="the names of the MLPs in this job's saves",
        also_in_exports=True,
    )
)
def glm_saved_with_separate_names(job: JobFacts) -> str | None:
    if not jobs.has_model(job, *_JOINED_IN_TRANSFORMERS):
        return None
    saves = list(filter(None, [job.outputs.model, job.outputs.adapter]))
    for save in saves:
        separate = _in_language_model(save.tensor_names, '.mlp.gate_proj.')
        if separate and not job.had_on(PATCH.name):
            return f'{save.path.name} has {separate[0]:.120}.'
    if saves and not job.had_on(PATCH.name):
        return None

    saves_mlps = jobs.saves_model(job) or (jobs.saves_adapter(job) and jobs.targets_layer(job, 'linear_fc1'))
    if not saves_mlps or not job.releases.within(_SAVES_SEPARATE_NAMES):
        return None
    return f'The job saves the MLPs of a {job.model.family} as safetensors.'


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='`--save_missing_weights true`, with a base model that stores its MLPs or experts in another format '
        'than the save',
        consequence="The save also has the base model's untrained tensors under a second name, and these can be loaded "
        'in place of the trained ones.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='For GLM-4, run `megatron export --model FOLDER --to_hf true`. For experts, export the checkpoint '
        "with `--mcore_model` or `--mcore_adapter`, or delete the MLP tensors that have the base model's "
        'names.',
        corrects='what --save_missing_weights copies in this job',
        also_in_exports=True,
    )
)
def untrained_copies_saved(job: JobFacts) -> str | None:
    # An export has the flags of its training, so its tensors are checked whatever this flag says.
    saved = job.outputs.model
    may_have_copies = job['save_missing_weights'] or (saved and saved.step is None)
    if not may_have_copies or not jobs.uses_bridge(job):
        return None
    if saved and not job.had_on(PATCH.name):
        doubled = weights.in_both_formats(saved.tensor_names)
        if not doubled:
            return None
        return f'{saved.path.name} has both formats of {tensor_names.listed(doubled):.200}.'

    base = jobs.base_weights(job)
    if not job['save_missing_weights'] or base is None or not jobs.saves_model(job):
        return None
    doubled = weights.in_another_format_than_saved(job, base.tensor_names)
    if not doubled:
        return None
    return f'The base model has another format of {tensor_names.listed(doubled):.200} than the save.'


@PATCH.detects(
    WrongResult(
        topic=Topic.MODELS,
        when='A GLM-4 or GLM-4V as `--model` that unpatched ms-swift saved with `--save_missing_weights true`',
        consequence='The job loads the untrained `gate_up_proj`, so the earlier training of that weight is lost.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects='which MLP weights this job loads',
    )
)
def untrained_copies_loaded(job: JobFacts) -> str | None:
    if not jobs.has_model(job, *_JOINED_IN_TRANSFORMERS):
        return None
    base = jobs.base_weights(job)
    if base is None or not weights.in_both_formats(base.tensor_names):
        return None
    return jobs.after_loading(job, PATCH.name, 'The base model has both gate_up_proj and gate_proj.')


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--adapters` with LoRA on a `gate_up_proj`, and TP',
        consequence='The LoRA of that layer is loaded scrambled.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The adapter itself is intact. If the job was an export, export again.',
        corrects="the loading of this job's adapter",
    )
)
def joined_lora_loaded_scrambled(job: JobFacts) -> jobs.Answer:
    if max(job.tp, job.etp) == 1 or not jobs.uses_bridge(job):
        return None
    for flag, replaced_by in [('adapters', 'mcore_adapter'), ('ref_adapters', 'mcore_ref_adapter')]:
        adapter = job.folder_in(flag)
        if adapter is None or job[replaced_by]:
            continue
        if not adapter.is_adapter:
            if job.tp > 1 and job.model.family in _JOINED_IN_TRANSFORMERS:
                return Possibly(f'The job has TP {job.tp}. This applies if its --{flag} has LoRA on gate_up_proj.')
            continue
        for name in _in_language_model(adapter.tensor_names, '.gate_up_proj.lora_B.'):
            ranks = job.etp if '.experts.' in name else job.tp
            if ranks > 1:
                return f'The job splits {name:.120} from --{flag} over {ranks} ranks.'
    return None
