"""What upstream accepts, and users regret."""

import ipaddress
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace

from swift_guard.activation import installation
from swift_guard.preflight.job import EP, TP, Job
from swift_guard.run.resume import what_is_lost

_OF_ASCEND = re.compile(
    r'(ASCEND|HCCL|TORCH_HCCL|PYTORCH_NPU|NPU|ATB|MINDSPEED)_\w+'
    r'|TASK_QUEUE_ENABLE|COMBINED_ENABLE|CPU_AFFINITY_CONF|MULTI_STREAM_MEMORY_REUSE'
)


def _is_loopback(address: str) -> bool:
    """By its spelling alone: the name is never looked up."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address.lower() in ('', 'localhost')
    return parsed.is_loopback or parsed.is_unspecified


def dataset_names(job: Job) -> list[tuple[str, str]]:
    """Each with its flag, and without a count of rows."""
    flags = ('dataset', 'val_dataset', 'cached_dataset', 'cached_val_dataset')
    return [(os.path.expanduser(re.sub(r'#\d+$', '', name)), flag) for flag in flags for name in job[flag]]


def is_local(name: str, flag: str) -> bool:
    """Or spelled like a local file. Upstream would take a missing one for a hub id."""
    spelled = re.search(r'^[/.~]|\.(jsonl?|csv|tsv|txt|parquet)$', name, re.IGNORECASE)
    return bool(spelled) or flag.startswith('cached') or os.path.exists(name)


def missing_files(job: Job) -> list[str]:
    return [name for name, flag in dataset_names(job) if is_local(name, flag) and not os.path.exists(name)]


def names_ascend(environment: dict[str, str]) -> bool:
    """An empty list of devices is how CPU ranks hide them."""
    return any(value and _OF_ASCEND.fullmatch(name) for name, value in environment.items())


def of_the_command(job: Job, environment: dict[str, str]) -> Iterator[str]:
    yield from filter(None, [installation.caution(), *installation.setting_warnings()])
    if job.nodes > 1 and _is_loopback(address := environment.get('MASTER_ADDR', '')):
        yield (
            f'MASTER_ADDR is {address or "not set"}, so each of the {job.nodes} nodes would wait for the others on '
            'itself. On the cluster, set it to an address of node 0.'
        )
    if job.nodes > 1 and job[TP] > 1 and job.ranks_per_node % job[TP]:
        yield (
            f'--{TP} {job[TP]} spans nodes of {job.ranks_per_node} ranks, so every layer waits for the network. '
            f'Choose a divisor of {job.ranks_per_node}.'
        )
    saving = SimpleNamespace(**{name: job[name] for name in ('save_safetensors', 'no_save_optim', 'no_save_rng')})
    if lost := what_is_lost(saving):
        yield f'This job cannot be resumed exactly: its checkpoints lack {lost}.'
    if job['finetune'] and 'checkpoint-' in (job['mcore_model'] or job['mcore_adapter'] or ''):
        yield 'The checkpoint is loaded, but training starts at step 0. To resume, pass --finetune false.'
    if job['optimizer_cpu_offload'] and not job['use_precision_aware_optimizer']:
        yield 'Offload leaves an fp32 copy of the weights on the device. --use_precision_aware_optimizer true moves it.'
    for name in missing_files(job):
        yield f'The dataset {name} is not on this machine. Make sure that every node has it.'


def of_the_model(job: Job, config: SimpleNamespace, on_ascend: bool) -> Iterator[str]:
    experts = config.num_moe_experts or 0
    if not experts and job[EP] > 1:
        yield f'--{EP} {job[EP]} has no effect: this model has no experts.'
    if on_ascend and experts / job[EP] > 128:
        yield f'MindSpeed takes at most 128 experts a rank, and this layout gives {experts // job[EP]}. Raise --{EP}.'
