"""Find what an adapter from unpatched ms-swift lacks, for the detectors of whole-adapter."""

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lora_facts, skipped_lora
from swift_guard.patching import Possibly

EMBEDDING = 'word_embeddings'
OUTPUT_LAYER = 'output_layer'

_PATCH = 'whole-adapter'
_WITH_LINEAR_ATTENTION = ('qwen3_next', 'qwen3_5', 'qwen3_5_moe', 'qwen4_exp')


def tied_modules_in(modules_to_save: list[str]) -> set[str]:
    """Return which of the embedding and the output layer `--modules_to_save` names."""
    requested = set()
    for name in modules_to_save:
        if name == 'all-embedding':
            requested.add(EMBEDDING)
        elif name.endswith((EMBEDDING, OUTPUT_LAYER)):
            requested.add(name.rpartition('.')[2])
    return requested


def _requested(job: JobFacts) -> set[str]:
    # Classifiers and embedding models have no output layer that could be tied.
    if not job.is_lora or job['task_type'] in ('seq_cls', 'embedding'):
        return set()
    return tied_modules_in(job['modules_to_save'] or [])


def _is_tied(job: JobFacts) -> bool:
    # A config leaves out a key that has its class's default, which is true only for Gemma.
    return bool(job.model.value('tie_word_embeddings', lora_facts.family(job).startswith('gemma')))


def tied_head(job: JobFacts) -> str | Possibly | None:
    requested = _requested(job)
    # Under pipeline parallelism, the patch trains both modules if the flag names one.
    if EMBEDDING not in requested and not (requested and job.pp > 1):
        return None
    files = lora_facts.affected_files(job)
    if not files:
        return None

    adapter = job.outputs.adapter
    if adapter and not job.had_on(_PATCH):
        if any(name.endswith('lm_head.weight') for name in adapter.tensor_names):
            return None
        if OUTPUT_LAYER in requested:  # Only a tied output layer is left out, so the config is not needed.
            return (
                f'--modules_to_save names the embedding and the output layer, but the adapter has no lm_head. {files}'
            )
    if not _is_tied(job):
        return None
    evidence = f"The job trains the embedding, and the model's config ties the output layer to it. {files}"
    if not lora_facts.has_adapter(job):
        return Possibly(f"{evidence} Check whether the export's lm_head equals its embedding.")
    return evidence


def untrained_head(job: JobFacts) -> str | None:
    if _requested(job) != {OUTPUT_LAYER} or job.pp > 1 or job.is_export or not _is_tied(job):
        return None
    return "--modules_to_save names only the output layer, and the model's config ties that layer to the embedding."


def biases(job: JobFacts) -> str | None:
    if job['lora_bias'] != 'all':
        return None
    files = lora_facts.affected_files(job)
    if not files:
        return None
    adapter = job.outputs.adapter
    if adapter and not job.had_on(_PATCH) and lora_facts.biases_among(adapter.tensor_names):
        return None
    if not lora_facts.model_has_biases(job, count_towers=True):
        return None
    evidence = 'The job has --lora_bias all, and the model has biases.'
    if adapter and not lora_facts.biases_among(adapter.tensor_names):
        evidence += ' The saved adapter has none.'
    return f'{evidence} {files}'


def dt_bias(job: JobFacts) -> str | None:
    # Without the patch, the adapter has no bias at all, which `biases` reports.
    if job['lora_bias'] != 'all' or not job.had_on(_PATCH) or lora_facts.family(job) not in _WITH_LINEAR_ATTENTION:
        return None
    files = lora_facts.affected_files(job)
    if not files:
        return None
    return f'The job trains {lora_facts.family(job)} with --lora_bias all. {files}'


def refused_dropout(job: JobFacts) -> str | Possibly | None:
    if job['tuner_type'] != 'lora' or not skipped_lora.replaces_targets(job) or not lora_facts.has_adapter(job):
        return None
    adapter = job.outputs.adapter
    dropout = job['lora_dropout']
    if adapter and not job.had_on(_PATCH):
        dropout = adapter.adapter_config.get('lora_dropout', dropout)
    if not dropout or not lora_facts.parts_with_lora(job, adapter):
        return None
    evidence = f'The {lora_facts.family(job)} adapter has LoRA on MLPs, and a `lora_dropout` of {dropout!s:.20}.'
    return skipped_lora.on_current_releases(job, evidence)
