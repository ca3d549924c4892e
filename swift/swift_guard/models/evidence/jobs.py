"""Read from a job's flags and folders what it loads, trains and saves."""

import re
from pathlib import Path

from swift_guard import files
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.patching.wrong_results import Possibly
from swift_guard.run import completion
from swift_guard.upstream import ROLLOUT_METHODS

Answer = str | Possibly | None

_DATASET_SAMPLE_BYTES = 1 << 16  # 64 KiB from the start of a file, which is usually dozens of rows
_MAX_DATASETS = 16  # that are opened for one job
# Matches a JSON key such as "images" or "rejected_videos" unless its list is empty, and a tag such as <image>.
_MEDIA = re.compile(rb'(image|video)(s|_url)?"\s*:\s*(?!\s|\[\s*\]|null)|<(image|video|img)>')


def uses_bridge(job: JobFacts) -> bool:
    """Return whether mcore-bridge builds the model. The faults of this feature are all in mcore-bridge."""
    return bool(job['bridge_backend'] != 'megatron-bridge')


def has_model(job: JobFacts, *families: str) -> bool:
    """Return whether mcore-bridge builds a model of one of these families for the job."""
    return uses_bridge(job) and job.model.family in families


def overrides(job: JobFacts, key: str) -> object:
    """Return the value that --megatron_extra_kwargs gives to a key of Megatron's config, or None."""
    extra = job['megatron_extra_kwargs']
    return extra.get(key) if isinstance(extra, dict) else None


def base_weights(job: JobFacts) -> SavedFolder | None:
    """Return the folder of `--model`, if its safetensors are on this machine."""
    base = job.model.base
    if base and base.is_model:
        return base
    return None


def after_loading(job: JobFacts, patch: str, evidence: str) -> str | None:
    """Return the evidence for a fault in loading `--model`, as far as it applies to this job.

    A job with `--mcore_model` loads no safetensors. It has the fault only if the job that wrote that folder had it.
    """
    source = job.folder_in('mcore_model')
    if source is None:
        return evidence
    if job.had_on(patch) or source.has(completion.FILE_NAME):
        return None
    return f'{evidence} This applies if unpatched ms-swift made the --mcore_model from that model.'


def saves_model(job: JobFacts) -> bool:
    """Return whether the job writes a complete model as safetensors."""
    if job.outputs.model:
        return True
    return _writes_safetensors(job) and (not job.is_lora or bool(job['merge_lora']))


def saves_adapter(job: JobFacts) -> bool:
    """Return whether the job writes an adapter as safetensors."""
    return bool(job.outputs.adapter) or (job.is_lora and _writes_safetensors(job))


def _writes_safetensors(job: JobFacts) -> bool:
    if job.is_export:
        return bool(job['to_hf'])
    return job['save_safetensors'] is not False


def targets_layer(job: JobFacts, *layers: str) -> bool:
    """Return whether the flags give LoRA to a layer of the language model with one of these names in Megatron."""
    if not job.is_lora:
        return False
    targets = job['target_regex'] or job['target_modules'] or ['all-linear']
    if isinstance(targets, str):  # a regular expression, which can be too slow to run on untrusted input
        return any(layer in targets for layer in layers)
    if 'all-linear' in targets:
        has_towers = job.model.is_multimodal and not job['language_model_only']
        return not (has_towers and job['tuner_type'] == 'lora' and job['freeze_llm'])
    return any(target.rpartition('.')[2] in layers for target in targets)


def with_long_samples(job: JobFacts, tokens: int, evidence: str) -> Answer:
    """Return the evidence for a fault that needs a sample of more than `tokens` tokens, if the job can have one."""
    if job.is_export:
        return None
    limit = job['max_length']
    condition = f'{evidence} This applies if a sample has more than {tokens} tokens'
    if limit is None:
        return Possibly(f'{condition}.')

    allowed_by = '--max_length allows'
    if job['rlhf_type'] in ROLLOUT_METHODS:
        limit += job['max_completion_length'] or 0
        allowed_by = '--max_length and --max_completion_length allow'
    if limit <= tokens:
        return None
    # Without --max_length, ms-swift records the model's own limit, which says nothing about the samples.
    if job['max_length'] == _model_limit(job):
        return Possibly(f'{condition}.')
    return f'{condition}, and {allowed_by} {limit}.'


def _model_limit(job: JobFacts) -> int | None:
    match = re.search(r'\bmax_model_len=(\d{1,12})', str(job['model_info']))
    return int(match[1]) if match else None


def with_media(job: JobFacts, evidence: str) -> Answer:
    """Return the evidence for a fault that needs images or videos, unless the datasets show that there are none."""
    if job.is_export or job['language_model_only']:
        return None
    condition = f'{evidence} This applies to samples with images or videos'
    datasets = job['dataset'] or []
    if not datasets or len(datasets) > _MAX_DATASETS or job['cached_dataset'] or job['columns']:
        return f'{condition}.'

    has_read_all = True
    for dataset in datasets:
        path = Path(re.sub(r'#\d+$', '', dataset))  # ms-swift's way to ask for a number of samples
        if path.suffix not in ('.json', '.jsonl') or not path.is_file():
            return f'{condition}.'
        start = files.sample(path, [0], _DATASET_SAMPLE_BYTES)
        if _MEDIA.search(start):
            return f'{condition}, which {path.name:.80} has.'
        has_read_all = has_read_all and len(start) < _DATASET_SAMPLE_BYTES
    if has_read_all:
        return None
    return Possibly(f'{condition}. The first rows of each dataset have none.')
