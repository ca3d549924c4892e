"""Predict which of an adapter PEFT skips, for the detectors of adapter-targets, adapter-names and expert-adapter.

The patches themselves try to load the adapter, which needs torch. The lists below are the results of such trials with
PEFT 0.20 and transformers 5.19.
"""

from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import Outputs, SavedFolder
from swift_guard.checkpoints import lora_facts, merged_exports
from swift_guard.checkpoints.lora_facts import DOWN, GATE_AND_UP, ROUTED, Part
from swift_guard.patching import Possibly, Versions
from swift_guard.upstream import PEFT_PREFIX

# PEFT replaces these models' targets `gate_proj`, `up_proj` and `down_proj` with the fused experts.
_TARGETS_ARE_REPLACED = (
    'deepseek_v2',
    'deepseek_v3',
    'deepseek_v32',
    'dots1',
    'ernie4_5_moe',
    'glm4_moe',
    'glm4_moe_lite',
    'glm4v_moe',
    'glm_moe_dsa',
    'olmoe',
    'qwen3_moe',
    'qwen3_next',
    'qwen3_omni_moe',
)
# PEFT loads the LoRA of these models' experts only if `target_parameters` names them.
_EXPERTS_NEED_TARGETS = ('hy_v3', 'minimax_m2', 'qwen2_moe')
# PEFT loads the LoRA of these models' experts with no config.
QWEN3_5_MOE = ('qwen3_5_moe',)
TRANSPOSED_EXPERTS = ('qwen3_vl_moe', 'llama4', 'gpt_oss')
# transformers fuses these models' experts too, and PEFT has no rule for their targets. No trial has confirmed the skip.
_UNTRIED = ('deepseek_v4', 'gemma4', 'glm5_next', 'nemotron_h', 'qwen4_exp')

_QWEN2_VL = ('qwen2_vl', 'qwen2_5_vl')
_OLD_QWEN2_VL_NAMES = ('model.layers.', 'model.embed_tokens.', 'visual.')
_OLD_INTERNVL_NAMES = ('language_model.', 'vision_tower.', 'multi_modal_projector.')

_FUSES_EXPERTS = Versions('transformers', '5')  # This release also dropped the checkpoints' names of modules.
_CONVERTS_ADAPTERS = Versions('peft', '0.19')
_COMPARED_LAYERS = 4  # An expert that got no token keeps its weights, so one layer is not enough.

ADVICE = (
    'The adapter is intact, and `swift export` and `swift infer` load it correctly with swift-guard. To get a copy '
    'that plain PEFT loads, run `megatron export --adapters FOLDER --to_hf true --merge_lora false`.'
)


def on_current_releases(job: JobFacts, evidence: str) -> str | Possibly:
    """Return evidence for a fault of current PEFT and transformers. The fault is certain if the job ran on those."""
    if job.releases.within(_FUSES_EXPERTS) and job.releases.within(_CONVERTS_ADAPTERS):
        return evidence
    return Possibly(f'{evidence} This needs transformers 5 and PEFT 0.19 or newer, and the job had an older release.')


def describe(parts: set[Part]) -> str:
    return ' and '.join(sorted({part.owner for part in parts}))


# The targets of a MoE adapter


def replaces_targets(job: JobFacts) -> bool:
    """Return whether PEFT replaces the MLP targets of this job's adapter with the fused experts."""
    family = lora_facts.family(job)
    # For Qwen3-Omni, `all-linear` is saved as a pattern of transformers' linear layers, and so names no MLP.
    if family == 'qwen3_omni_moe' and lora_facts.uses_all_linear(job):
        return False
    return family in _TARGETS_ARE_REPLACED


def has_convertible_experts(job: JobFacts) -> bool:
    """Return whether PEFT can load the LoRA of this model's experts, given the right config."""
    return lora_facts.family(job) in (*_TARGETS_ARE_REPLACED, *_EXPERTS_NEED_TARGETS)


def untargeted_parts(job: JobFacts) -> set[Part]:
    """Return the parts whose LoRA PEFT skips with the config that unpatched ms-swift saves."""
    if not has_convertible_experts(job):
        return set()
    parts = lora_facts.parts_with_lora(job, job.outputs.adapter)
    routed = {part for part in parts if part.owner == ROUTED}
    if not replaces_targets(job):
        return routed
    if routed == {Part(ROUTED, GATE_AND_UP)}:  # PEFT finds `gate_up_proj` only inside the wrapper of `down_proj`.
        return parts
    return parts - routed


def has_corrected_targets(job: JobFacts) -> bool:
    adapter = job.outputs.adapter
    if adapter:
        return bool(adapter.adapter_config.get('target_parameters'))
    return job.had_on('adapter-targets')


# The names of an adapter's tensors


def _saved_with_old_name(adapter: SavedFolder, beginnings: tuple[str, ...]) -> list[str]:
    names = (name.removeprefix(PEFT_PREFIX) for name in adapter.tensor_names)
    return sorted(name for name in names if name.startswith(beginnings))


def old_qwen2_vl_names(job: JobFacts, *, as_saved: bool) -> str | None:
    """Return the evidence for a Qwen2-VL adapter. Without `as_saved`, assume that the adapter has the old names."""
    if lora_facts.family(job) not in _QWEN2_VL:
        return None
    adapter = job.outputs.adapter
    if not adapter or not as_saved:
        return f"Unpatched ms-swift names a {lora_facts.family(job)} adapter's tensors as in the model's checkpoint."
    names = _saved_with_old_name(adapter, _OLD_QWEN2_VL_NAMES)
    if not names:
        return None
    return f'The adapter has {len(names)} tensors with names such as {names[0]:.100}.'


def old_internvl_names(job: JobFacts, *, as_saved: bool) -> str | None:
    """Return the evidence for an InternVL adapter. PEFT converts the names of the language model's LoRA itself."""
    if lora_facts.family(job) != 'internvl':
        return None
    adapter = job.outputs.adapter
    if adapter and as_saved:
        names = _saved_with_old_name(adapter, _OLD_INTERNVL_NAMES)
        names = [name for name in names if not name.startswith('language_model.') or '.lora_' not in name]
        if not names:
            return None
        return f'The InternVL adapter has {len(names)} tensors with names such as {names[0]:.100}.'

    flags = []
    if lora_facts.uses_all_linear(job):
        flags += [f'--{flag} false' for flag in ('freeze_vit', 'freeze_aligner') if job[flag] is False]
    if job['lora_bias'] == 'all':
        flags.append('--lora_bias all')
    if job['modules_to_save']:
        flags.append('--modules_to_save')
    if not flags:
        return None
    return f'The job trains InternVL with {" and ".join(flags)}.'


# What `swift export` and `swift infer` leave out


def unloadable_experts(job: JobFacts, families: tuple[str, ...]) -> str | None:
    """Return the evidence if the model is one of these families, and its routed experts have LoRA."""
    family = lora_facts.family(job)
    if family not in families or not _has_routed_lora(job):
        return None
    return f'The job trains LoRA on the routed experts of {family}, which PEFT cannot load.'


def _has_routed_lora(job: JobFacts) -> bool:
    if job.outputs.adapter:
        return any(part.owner == ROUTED for part in lora_facts.parts_with_lora(job, job.outputs.adapter))
    return any(lora_facts.targets(job, f'mlp.experts.{layer}') for layer in (GATE_AND_UP, DOWN))


def untried_experts(job: JobFacts) -> Possibly | None:
    family = lora_facts.family(job)
    if family not in _UNTRIED or not job.model.is_moe or not _has_routed_lora(job):
        return None
    evidence = when_loaded(job, f'The job trains LoRA on the routed experts of {family}, which PEFT may skip.')
    if not evidence:
        return None
    return Possibly(evidence)


def experts_under_old_peft(job: JobFacts) -> str | None:
    """Return the evidence if the job's transformers fuses the experts, and its PEFT cannot convert their LoRA."""
    if not has_convertible_experts(job) or not _has_routed_lora(job):
        return None
    if job.releases.within(_CONVERTS_ADAPTERS) or not job.releases.within(_FUSES_EXPERTS):
        return None
    return 'The job trains LoRA on routed experts. transformers 5 fuses them, and PEFT before 0.19 skips their LoRA.'


def embedding_names(job: JobFacts) -> str | None:
    if job.model.type != 'qwen3_emb':
        return None
    adapter = job.outputs.adapter
    if adapter and not _saved_with_old_name(adapter, ('layers.',)):
        return None
    return "The tensors of a Qwen3-Embedding adapter lack the prefix `model.`, so PEFT skips all of the adapter's LoRA."


def fault_of_saved_adapter(job: JobFacts) -> str | None:
    """Return the evidence if the adapter has a fault that adapter-targets or adapter-names would have prevented."""
    if not has_corrected_targets(job):
        parts = untargeted_parts(job)
        if parts:
            return f"The adapter's config does not target the LoRA of the {describe(parts)}."
    if job.had_on('adapter-names') and not job.outputs.adapter:
        return None
    return old_qwen2_vl_names(job, as_saved=True) or old_internvl_names(job, as_saved=True)


def when_loaded(job: JobFacts, evidence: str | None) -> str | None:
    """Add to the evidence which uses of the job's files are affected. Return None if the job has no adapter."""
    if not evidence or not lora_facts.has_adapter(job):
        return None
    unaffected = 'A model that the trainer or `megatron export` has merged is not affected.'
    return f'{evidence} {lora_facts.USES_OF_AN_ADAPTER} {unaffected}'


def if_loaded_by_swift(job: JobFacts) -> Possibly | None:
    """Return the evidence for an adapter whose fault another patch reports. No file says who has loaded it."""
    is_at_risk = has_convertible_experts(job) or lora_facts.family(job) in (*_QWEN2_VL, 'internvl')
    if not is_at_risk or not lora_facts.has_adapter(job):
        return None
    evidence = fault_of_saved_adapter(job)
    if not evidence:
        return None
    return Possibly(f'{evidence} A model is affected if `swift export` or `swift infer` has loaded this adapter.')


def fault_of_export(job: JobFacts, export: SavedFolder) -> str | Possibly | None:
    """Return the evidence that a model from `swift export --merge_lora true` lacks some of its adapter."""
    if not job.model.is_moe and lora_facts.family(job) not in (*_QWEN2_VL, 'internvl') and not embedding_names(job):
        return None
    name = f'{export.path.resolve().name:.60}'
    parts = lora_facts.parts_with_lora(job, _source_adapter(job))
    is_unchanged = _compare_with_base(job, export, parts)
    unchanged = {part for part, answer in is_unchanged.items() if answer}
    if unchanged:
        return (
            f"In the folder {name}, the sampled weights of the {describe(unchanged)} equal the base model's, although "
            'the adapter has LoRA for them.'
        )

    # The comparison covers only the language model, whose LoRA PEFT does load for InternVL.
    if parts and is_unchanged.keys() == parts and lora_facts.family(job) != 'internvl':
        return None
    if job.had_on('expert-adapter'):  # The export has probably run in the same environment as the training.
        return None

    condition = f'`swift export` has merged {name}. That model is affected, unless the export ran with swift-guard.'
    evidence = unloadable_experts(job, QWEN3_5_MOE + TRANSPOSED_EXPERTS)
    evidence = evidence or embedding_names(job) or experts_under_old_peft(job)
    if evidence:
        return f'{evidence} {condition}'
    evidence = fault_of_saved_adapter(job)
    if evidence:
        return on_current_releases(job, f'{evidence} {condition}')
    return None


def _source_adapter(job: JobFacts) -> SavedFolder | None:
    """Return an adapter of the training that an export came from."""
    if job.outputs.adapter or not isinstance(job['output_dir'], str):
        return job.outputs.adapter
    run_folder = Path(job['output_dir'])
    if not run_folder.is_dir():
        return None
    adapter = Outputs(run_folder).adapter
    if adapter and adapter.flags == job.flags:
        return adapter
    return None


def _compare_with_base(job: JobFacts, export: SavedFolder, parts: set[Part]) -> dict[Part, bool]:
    """Return for each part whether the export has the base model's values. Leave out what cannot be compared."""
    base = job.model.base
    if base is None or not base.is_model or base.path.resolve() == export.path.resolve():
        return {}
    in_base = lora_facts.mlp_tensors(base.tensor_names)
    in_export = lora_facts.mlp_tensors(export.tensor_names)
    keys = []
    for part in parts:
        keys += sorted(key for key in in_base.keys() & in_export.keys() if key[0] == part)[:_COMPARED_LAYERS]
    base_samples = merged_exports.read_samples(base, [in_base[key] for key in keys])
    export_samples = merged_exports.read_samples(export, [in_export[key] for key in keys])

    is_unchanged: dict[Part, bool] = {}
    for key in keys:
        part, _ = key
        is_same = merged_exports.have_same_values(base_samples.get(in_base[key]), export_samples.get(in_export[key]))
        if is_same is not None:
            is_unchanged[part] = is_unchanged.get(part, True) and is_same
    return is_unchanged
