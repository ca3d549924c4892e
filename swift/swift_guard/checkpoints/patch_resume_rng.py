"""resume-rng: save and restore the random state of every data-parallel rank.

Upstream: unless `--data_parallel_random_init` is set, `_get_rng_state` saves only the first data-parallel rank's random
state, and `load_mcore_checkpoint` gives that state to all of them.

Problem: the ranks start with the same state, but dropout draws one number per value, so batches of different lengths
move the states apart. After a resume, the other ranks draw other dropout masks than in an uninterrupted run.

Fix: save a list with every rank's state, which is upstream's own format for `--data_parallel_random_init`. Unpatched
ms-swift can still load such a checkpoint, and uses the first entry. When loading, give each rank its own entry.
"""

import io
from typing import Any

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.unknown import Unknown
from swift_guard.checkpoints.resume_facts import resume_of
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.patching import Overlay, Patch, Remedy, Severity, Topic, Versions, WrongResult, swapped
from swift_guard.upstream import Arguments, Json, Original, T, mpu, swift, torch

_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='results',
    fault="A checkpoint keeps only the first data-parallel rank's random state, although batches of different lengths "
    'make the states differ. After a resume, the other ranks draw other dropout masks than in an uninterrupted run.',
    retire_when="ms-swift saves every rank's random state.",
    changes_numbers='The dropout masks after a resume.',
    fault_in={_MODULE: '_get_rng_state'},
    swaps={_MODULE: 'dist_checkpointing'},
)


@PATCH.wraps(f'{_MODULE}:_get_rng_state')
def gather_states_of_all_ranks(original: Original[Any], *args: object, **kwargs: object) -> Any:
    """Replace upstream's list of one random state with a list of every data-parallel rank's state."""
    sharded_object = original(*args, **kwargs)
    states = getattr(sharded_object, 'data', None)  # FSDP's checkpoints have another format, without `data`.
    if isinstance(states, list) and len(states) == 1 and mpu.get_data_parallel_world_size() > 1:
        # Send bytes, because some releases of torch and Megatron refuse to unpickle a tensor that was gathered.
        serialised_states = all_gather_objects(_to_bytes(states[0]), mpu.get_data_parallel_group())
        sharded_object.data = [_from_bytes(serialised) for serialised in serialised_states]
    return sharded_object


def _to_bytes(rng_state: Json) -> bytes:
    buffer = io.BytesIO()
    torch.save(rng_state, buffer)
    return buffer.getvalue()


def _from_bytes(serialised: bytes) -> Json:
    return torch.load(io.BytesIO(serialised), weights_only=False)  # NumPy's random state is not a tensor.


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def restore_state_of_this_rank(original: Original[T], args: Arguments, *others: object, **kwargs: object) -> T:
    """Make upstream restore this rank's own state, if the checkpoint has one state per data-parallel rank."""
    dist_checkpointing = swift.megatron.utils.megatron_lm_utils.dist_checkpointing

    def load(*load_args: object, **load_kwargs: object) -> Json:
        state_dict = dist_checkpointing.load(*load_args, **load_kwargs)
        rng_states = state_dict.get('rng_state') or []
        dp_size = mpu.get_data_parallel_world_size()
        if len(rng_states) == dp_size:
            # Upstream reads either the first entry or this rank's entry, so fill the list with this rank's state.
            state_dict['rng_state'] = [rng_states[mpu.get_data_parallel_rank()]] * dp_size
        return state_dict

    with swapped(swift.megatron.utils.megatron_lm_utils, dist_checkpointing=Overlay(dist_checkpointing, load=load)):
        return original(args, *others, **kwargs)


# Megatron's LoRA layers ignore --lora_dropout from this release of PEFT on, until this release of mcore-bridge.
_PEFT_WITH_DROPOUT = Versions('peft', below='0.19')
_BRIDGE_WITH_DROPOUT = Versions('mcore-bridge', '1.8')


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume of the random state, with dropout and DP',
        consequence="All replicas get the first replica's random state, so they draw other dropout masks than in an "
        'uninterrupted run.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='An exact resume needs a checkpoint that was saved with the patch on, and without '
        '`--use_megatron_fsdp`.',
        corrects="the dropout masks after this job's resume",
    )
)
def replicas_share_random_state(job: JobFacts) -> str | None:
    if job.dp == 1 or job['no_load_rng'] or job['data_parallel_random_init']:
        return None
    if job['use_megatron_fsdp'] and job.had_on(PATCH.name):  # The patch must not be said to correct this job.
        return None
    resume = resume_of(job)
    if resume is None or not resume.is_from_mcore or resume.saved.get('no_save_rng'):
        return None
    # Under another layout, the replicas have no saved state of their own to get back.
    if resume.changed(['tensor_model_parallel_size', 'pipeline_model_parallel_size', 'data_parallel_size']):
        return None
    dropout = _dropout_of(job)
    if dropout is None:
        return None
    return f'The job resumes {resume.name} with DP {job.dp} and {dropout}.'


def _dropout_of(job: JobFacts) -> str | None:
    """Name a dropout that takes effect in the job, with its rate. Return None if there is none."""
    extra = job['megatron_extra_kwargs'] or {}
    try:
        rates = {'attention_dropout': job.model.value('attention_dropout')}
    except Unknown:  # Hardly any published config has dropout, so a missing one is not worth a line in the report.
        rates = {}
    rates.update({name: extra[name] for name in ('attention_dropout', 'hidden_dropout') if name in extra})
    for name, rate in rates.items():
        if rate:
            return f'{name} {rate!s:.20}'

    if not job.is_lora or not job['lora_dropout']:
        return None
    is_applied = job.had_on('lora-flags') and job.setting(settings.LORA_FLAGS.name) == 'apply'
    if is_applied or job.releases.within(_PEFT_WITH_DROPOUT) or job.releases.within(_BRIDGE_WITH_DROPOUT):
        return f'--lora_dropout {job["lora_dropout"]!s:.20}'
    return None
