"""Compare the names of a save's tensors with those of the base model."""

import re

from swift_guard.audit.facts import JobFacts
from swift_guard.models import described, routing, tensor_names
from swift_guard.models.evidence import heads, jobs, stated_config
from swift_guard.patching.wrong_results import Possibly

# Each release of transformers puts other wrappers around the same modules.
_WRAPPERS = re.compile(r'^((model|language_model|thinker|llm)\.)+')
_WITHIN_EXPERTS = re.compile(r'(?<=\.experts)\..*')
_LAYER_INDEX = re.compile(r'^layers\.(\d{1,6})\.')
_PACKED = re.compile(r'\.(qweight|qzeros|scales?|g_idx|weight_(packed|shape|g_idx)|SCB|weight_format)$|\.weight\.')
# The ends of the names that a model of transformers is sure to load, as opposed to a leftover of its publisher.
_PARAMETER_ENDS = ('.weight', '.bias', '.experts', '.e_score_correction_bias')

_JOINED_MLP = re.compile(r'(.*\.mlp)\.gate_up_proj\.weight')
_SEPARATE_MLP = re.compile(r'(.*\.mlp)\.gate_proj\.weight')
_FUSED_EXPERTS = re.compile(r'(.*\.experts)\.gate_up_proj')
_SEPARATE_EXPERTS = re.compile(r'(.*\.experts)\.0\.gate_proj\.weight')
# mcore-bridge saves the experts of these families as one tensor per layer, and those of the others one by one.
_SAVED_WITH_FUSED_EXPERTS = {'gpt_oss', 'llama4', 'qwen3_5_moe', 'qwen3_vl_moe'}


def lost_in_save(job: JobFacts) -> jobs.Answer:
    """Return the evidence that the saved model lacks weights of the base model, which no other patch accounts for."""
    saved = job.outputs.model
    base = jobs.base_weights(job)
    if saved is None or base is None:
        return None
    lost = base.tensor_names - saved.tensor_names
    if not lost:
        return None

    lost -= tensor_names.in_mtp_layers(lost)
    saved_weights = set(map(_weight_of, saved.tensor_names))
    if not job.had_on('mlp-names'):  # that patch then declares the names of GLM-4
        saved_weights |= _joined_names(saved_weights)
    not_needed = _not_needed(job)
    layers = job.model.value('num_hidden_layers')
    lost = {name for name in lost if _is_needed(name, not_needed, layers) and not _is_in(name, saved_weights)}
    if not lost:
        return None

    evidence = f"{saved.path.name} lacks {len(lost):,} of the base model's tensors: {tensor_names.listed(lost):.400}."
    is_known_model = job.model.family in described.COMPARED_FAMILIES
    if is_known_model and any(map(_is_surely_loaded, lost)):
        return evidence
    return Possibly(f'{evidence} This applies if transformers reports missing weights when it loads that folder.')


def _is_surely_loaded(name: str) -> bool:
    """Return whether transformers needs this tensor. A tower is transformers' module, and drops only leftovers."""
    return _weight_of(name).endswith(_PARAMETER_ENDS) and not tensor_names.TOWER.search(name)


def _weight_of(name: str) -> str:
    """Return one name for a weight, whatever wraps its module, and for all experts of a layer together."""
    name = _WRAPPERS.sub('', name)
    name = name.replace('.block_sparse_moe.', '.mlp.').replace('.gate.moe_statics.', '.moe_statics.')
    return _WITHIN_EXPERTS.sub('', name)


def _joined_names(weights: set[str]) -> set[str]:
    """Return the name of the `gate_up_proj` for each MLP that has both a gate and an up projection."""
    gates = [weight for weight in weights if '.gate_proj.' in weight]
    complete = [gate for gate in gates if gate.replace('.gate_proj.', '.up_proj.') in weights]
    return {gate.replace('.gate_proj.', '.gate_up_proj.') for gate in complete}


def _is_in(name: str, saved_weights: set[str]) -> bool:
    """Return whether a weight has been saved, by itself or joined into a `gate_up_proj`."""
    weight = _weight_of(name)
    if weight in saved_weights:
        return True
    return re.sub(r'\.(gate|up)_proj\.', '.gate_up_proj.', weight) in saved_weights


def _not_needed(job: JobFacts) -> list[re.Pattern[str]]:
    """Return the patterns of the names that this job may leave out, or whose loss another patch declares."""
    patterns = [tensor_names.HARMLESS, _PACKED]
    if job['language_model_only']:
        patterns.append(tensor_names.TOWER)
    is_untied = job.model.value('tie_word_embeddings') is False
    if not is_untied or not heads.has_lm_head(job) or job.model.family in described.TIED_BY_OUTER_CONFIG:
        patterns.append(tensor_names.OUTPUT_LAYER)
    if job['task_type'] != 'seq_cls':
        patterns.append(re.compile(r'(^|\.)score\.'))

    text = stated_config.of_job(job)
    if job.model.family == 'ernie4_5_moe' or routing.lacks_score_function(text):  # moe-routing
        patterns.append(re.compile(r'\.(e_score_correction_bias|expert_bias)$'))
    if described.family(text) in described.QK_NORM_KEYS:  # config-keys
        patterns.append(re.compile(r'\.[qk]_norm\.weight$'))
    if getattr(text, 'attention_bias', False) or getattr(text, 'use_bias', False):  # model-config
        patterns.append(re.compile(r'(_proj|_proj_with_mqa|lm_head)\.bias$'))
    return patterns


def _is_needed(name: str, not_needed: list[re.Pattern[str]], layers: int | None) -> bool:
    index = _LAYER_INDEX.match(_WRAPPERS.sub('', name))
    if index and layers and int(index[1]) >= layers:  # an MTP layer, which follows the last one
        return False
    return not any(pattern.search(name) for pattern in not_needed)


def in_both_formats(names: set[str]) -> set[str]:
    """Return the MLPs and the layers' experts that have tensors both in the joined and in the separate format."""
    names = {name for name in names if 'gate_' in name}
    both = _modules(_JOINED_MLP, names) & _modules(_SEPARATE_MLP, names)
    return both | (_modules(_FUSED_EXPERTS, names) & _modules(_SEPARATE_EXPERTS, names))


def in_another_format_than_saved(job: JobFacts, names: set[str]) -> set[str]:
    """Return the MLPs and the layers' experts among these names that unpatched ms-swift saves in the other format."""
    if job.model.family not in described.COMPARED_FAMILIES:
        return set()
    names = {name for name in names if 'gate_' in name and not tensor_names.TOWER.search(name)}
    names -= tensor_names.in_mtp_layers(names)

    saves_fused = job.model.family in _SAVED_WITH_FUSED_EXPERTS
    if job.model.family == 'qwen3_5_moe' and job['fp8_param_gather']:
        saves_fused = False
    other_format = _SEPARATE_EXPERTS if saves_fused else _FUSED_EXPERTS
    return _modules(_JOINED_MLP, names) | _modules(other_format, names)


def _modules(pattern: re.Pattern[str], names: set[str]) -> set[str]:
    return {match[1] for match in map(pattern.fullmatch, names) if match}
