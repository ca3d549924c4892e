"""Warn of flags and variables that ms-swift accepts, but that are probably not what the user wants."""

import ipaddress
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.activation import installation
from swift_guard.models import config_differences, described
from swift_guard.preflight.job import EP, TP, Job
from swift_guard.run import completion
from swift_guard.run.resume import describe_unsaved_state
from swift_guard.upstream import Arguments, Config

# `verify` recognises the warning about a loopback address by this beginning.
LOOPBACK_WARNING_START = 'MASTER_ADDR is '

_MAX_EXPERTS_PER_NPU = 128  # MindSpeed's limit
_DATASET_FLAGS = ('dataset', 'val_dataset', 'cached_dataset', 'cached_val_dataset')
_ASCEND_VARIABLE = re.compile(
    r'(ASCEND|HCCL|TORCH_HCCL|PYTORCH_NPU|NPU|ATB|MINDSPEED)_\w+'
    r'|TASK_QUEUE_ENABLE|COMBINED_ENABLE|CPU_AFFINITY_CONF|MULTI_STREAM_MEMORY_REUSE'
)


class DatasetSource(NamedTuple):
    name: str  # a path or a hub id
    flag: str  # the flag that names it


def without_row_count(dataset: str) -> str:
    """Remove the suffix in `data.jsonl#500`, with which ms-swift takes 500 rows of a dataset."""
    return re.sub(r'#\d+$', '', dataset)


def dataset_sources(job: Job) -> list[DatasetSource]:
    """Return all training and validation datasets of the job."""
    sources = []
    for flag in _DATASET_FLAGS:
        for dataset in job[flag]:
            sources.append(DatasetSource(os.path.expanduser(without_row_count(dataset)), flag))
    return sources


def is_local(name: str, flag: str) -> bool:
    """Return whether a dataset exists on this machine, or is written like a path.

    A name such as `data.jsonl` counts even if the file is missing. ms-swift would mistake it for a hub id.
    """
    looks_like_a_path = re.search(r'^[/.~]|\.(jsonl?|csv|tsv|txt|parquet)$', name, re.IGNORECASE)
    return bool(looks_like_a_path) or flag.startswith('cached') or os.path.exists(name)


def missing_datasets(job: Job) -> list[str]:
    """Return the job's local datasets that do not exist on this machine."""
    return [name for name, flag in dataset_sources(job) if is_local(name, flag) and not os.path.exists(name)]


def sets_ascend_variable(environment: dict[str, str]) -> bool:
    """Return whether the job seems meant for Ascend.

    Empty variables do not count, because an empty list of devices is the way to hide NPUs from CPU ranks.
    """
    return any(value and _ASCEND_VARIABLE.fullmatch(name) for name, value in environment.items())


def _is_loopback(address: str) -> bool:
    """Return whether this address means the local machine. A host name is never looked up."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address.lower() in ('', 'localhost')
    return parsed.is_loopback or parsed.is_unspecified


def command_warnings(job: Job, environment: dict[str, str]) -> Iterator[str]:
    """Yield the warnings that need only the job's command and its environment."""
    for warning in (installation.caution(), *installation.setting_warnings()):
        if warning:
            yield warning
    if job.nodes > 1:
        yield from _multi_node_warnings(job, environment)
    yield from _checkpoint_warnings(job)

    if job['optimizer_cpu_offload'] and not job['use_precision_aware_optimizer']:
        yield (
            '--optimizer_cpu_offload true still leaves an fp32 copy of the weights on the device. '
            'To offload that copy too, pass --use_precision_aware_optimizer true.'
        )
    for name in missing_datasets(job):
        yield f'The dataset {name} is not on this machine. Make sure that every node has it.'


def _multi_node_warnings(job: Job, environment: dict[str, str]) -> Iterator[str]:
    """Warn if the nodes cannot find each other, or if tensor parallelism crosses the network."""
    address = environment.get('MASTER_ADDR', '')
    if _is_loopback(address):
        yield (
            f'{LOOPBACK_WARNING_START}{address or "not set"}, so each of the {job.nodes} nodes would connect to itself '
            'and never find the others. On the cluster, set MASTER_ADDR to an address of node 0.'
        )
    if job[TP] > 1 and job.ranks_per_node % job[TP] != 0:
        yield (
            f'With --{TP} {job[TP]} and {job.ranks_per_node} ranks per node, a tensor-parallel group spans nodes, '
            f'so every layer waits for the network. Choose a size that divides {job.ranks_per_node}.'
        )


def _checkpoint_warnings(job: Job) -> Iterator[str]:
    """Warn if the job's checkpoints are not enough for a resume, or if it loads a checkpoint without resuming."""
    save_flags = SimpleNamespace(
        save_safetensors=job['save_safetensors'], no_save_optim=job['no_save_optim'], no_save_rng=job['no_save_rng']
    )
    unsaved_state = describe_unsaved_state(save_flags)
    if unsaved_state:
        warning = f'This job cannot be resumed exactly, because its checkpoints lack {unsaved_state}.'
        if job['tuner_type'] != 'lora_llm':  # with lora_llm, ms-swift refuses to save the optimizer
            warning += ' For an exact resume, pass --no_save_optim false --no_save_rng false.'
        yield warning

    loaded_weights = job['mcore_model'] or job['mcore_adapter'] or ''
    if job['finetune'] and completion.FOLDER_PREFIX in loaded_weights:
        yield f'The job loads {loaded_weights}, but starts training at step 0. To resume, pass --finetune false.'


def model_warnings(job: Job, config: SimpleNamespace, on_ascend: bool) -> Iterator[str]:
    """Yield the warnings that need Megatron's config of the model."""
    experts = config.num_moe_experts or 0
    if not experts and job[EP] > 1:
        yield f'--{EP} {job[EP]} has no effect, because this model has no experts. Remove the flag.'
    if on_ascend and experts / job[EP] > _MAX_EXPERTS_PER_NPU:
        yield (
            f'This layout puts {experts // job[EP]} experts on each rank, but MindSpeed supports at most '
            f'{_MAX_EXPERTS_PER_NPU}. Raise --{EP}.'
        )


def config_warnings(config: Config, args: Arguments) -> list[str]:
    """Return a warning for each key of the model's config that Megatron's built model does not follow."""
    differences = config_differences.find(config, described.longest_sample(args))
    return [difference.message for difference in differences]
