"""lora-reshard: load an mcore adapter correctly with another tensor-parallel size than it was saved with.

Upstream: in a gated MLP, each tensor-parallel rank holds its gate rows followed by its up rows. For the base weight,
`LoraParallelLinear.sharded_state_dict` saves the two halves separately. For LoRA's B matrix it only joins the ranks'
parts, so with TP 2 the saved rows are [gate 0, up 0, gate 1, up 1].

Problem: a job with TP 1 reads those rows as [gate 0, gate 1, up 0, up 1]. The adapter is scrambled, and there is no
warning. `megatron export` usually runs with another TP size than the training did.

Fix: reorder the rows after loading, so that checkpoints stay as unpatched ms-swift writes them. The optimizer's state
is not reordered, so a resume that would load it is refused.
"""

import re

from swift_guard import SwiftGuardError
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import SavedFolder
from swift_guard.audit.unknown import Unknown
from swift_guard.checkpoints import lora_facts
from swift_guard.patching import MCORE_BRIDGE, Overlay, Patch, Possibly, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import (
    Arguments,
    Json,
    Model,
    Optimizer,
    Original,
    ProcessGroup,
    T,
    Tensor,
    Tensors,
    dist,
    mpu,
    swift,
    torch,
)

_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='results',
    fault="In an mcore adapter, the order of the gate and up rows of the MLP's LoRA depends on the tensor-parallel "
    'size. Loading it with another size, as `megatron export` usually does, mixes up the rows without a warning.',
    retire_when='mcore-bridge saves these rows in one fixed order, and records that in the checkpoint.',
    stops_job="An adapter's optimizer state was saved with another tensor-parallel size.",
    changes_numbers='An adapter that is loaded with another tensor-parallel size.',
    versions=MCORE_BRIDGE,
    fault_in={'mcore_bridge.tuners.lora:LoraParallelLinear': 'sharded_state_dict'},
    swaps={_MODULE: 'dist_checkpointing'},
)

# LoRA's B matrix of an MLP's first layer. The vision tower and the routed experts are left out: TP splits neither.
_GATE_AND_UP = re.compile(r'(?!.*(visual|\.experts)\.).*\.linear_fc1\.lora_B\.\w+\.weight')


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def reorder_rows_while_loading(
    original: Original[T],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    *others: object,
    **kwargs: object,
) -> T:
    """Reorder LoRA's gate and up rows after upstream has read the checkpoint, and before they go into the model."""
    dist_checkpointing = swift.megatron.utils.megatron_lm_utils.dist_checkpointing

    def load(*load_args: object, **load_kwargs: object) -> Json:
        """Read the checkpoint, and reorder the affected matrices if the tensor-parallel size has changed."""
        state_dict = dist_checkpointing.load(*load_args, **load_kwargs)
        tp_group = mpu.get_tensor_model_parallel_group()
        saved_tp_size = state_dict['args'].tensor_model_parallel_size
        matrices = _find_gate_and_up_matrices(state_dict)
        if not matrices or saved_tp_size == tp_group.size() or not ddp_models[0].config.gated_linear_unit:
            return state_dict

        if optimizer is not None and not args.finetune and not args.no_load_optim:
            raise SwiftGuardError(
                f"This adapter's optimizer state can be loaded only with --tensor_model_parallel_size {saved_tp_size}, "
                f'and this job has {tp_group.size()}. Use the saved size, or pass --no_load_optim true, which keeps '
                'the weights and resets the optimizer.'
            )
        for weights, name in matrices:
            weights[name] = _reorder_rows(weights[name], saved_tp_size, tp_group)
        return state_dict

    with swapped(swift.megatron.utils.megatron_lm_utils, dist_checkpointing=Overlay(dist_checkpointing, load=load)):
        return original(args, ddp_models, optimizer, *others, **kwargs)


def _find_gate_and_up_matrices(state_dict: Json) -> list[tuple[Tensors, str]]:
    """Return (dict, key) for each LoRA matrix that holds an MLP's gate and up rows, in the same order on every rank."""
    matrices = []
    for key, weights in state_dict.items():
        # The weights are under `model`, or with virtual pipeline stages under `model0`, `model1` and so on.
        if not re.fullmatch(r'model\d*', key):
            continue
        for name in sorted(weights):
            if _GATE_AND_UP.fullmatch(name):
                matrices.append((weights, name))
    return matrices


def _reorder_rows(loaded: Tensor, saved_tp_size: int, tp_group: ProcessGroup) -> Tensor:
    """Return this rank's gate rows followed by its up rows. All tensor-parallel ranks must call this together."""
    parts = [torch.empty_like(loaded) for _ in range(tp_group.size())]
    dist.all_gather(parts, loaded.detach().contiguous(), group=tp_group)

    as_saved = torch.cat(parts).unflatten(0, (saved_tp_size, 2, -1))  # [saved rank, gate or up, row, LoRA rank]
    gate_and_up = as_saved.transpose(0, 1).flatten(1, 2)  # [gate or up, row, LoRA rank]
    local_part = gate_and_up.chunk(tp_group.size(), dim=1)[tp_group.rank()]
    return local_part.flatten(0, 1)


def _has_split_rows(job: JobFacts, adapter: SavedFolder | None) -> bool:
    """Return whether a gated MLP that TP splits has LoRA on its first layer."""
    if lora_facts.family(job) == 'nemotron_h':  # Its MLPs have no gate.
        return False
    parts = lora_facts.parts_with_lora(job, adapter)
    return any(part.layer == lora_facts.GATE_AND_UP and part.owner != lora_facts.ROUTED for part in parts)


def _loads_other_tp_size(job: JobFacts, flag: str) -> str | None:
    """Return the evidence if the mcore adapter that this flag names was saved with another TP size."""
    source = job.folder_in(flag)
    if source is None or not _has_split_rows(job, source):
        return None
    saved_flags = source.flags
    if not saved_flags and source.step is not None:  # Rotation deletes a checkpoint, but not its run's args.json.
        saved_flags = SavedFolder(source.path.parent).flags
    if not saved_flags:
        raise Unknown(f'the adapter that --{flag} names is gone, or has no args.json')
    saved_tp_size = saved_flags.get('tensor_model_parallel_size') or 1
    if saved_tp_size == job.tp:
        return None
    return f'The job has TP {job.tp}, and --{flag} {source.path!s:.200} was saved with TP {saved_tp_size!s:.10}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--mcore_adapter` or `--mcore_ref_adapter` in a job, with another TP size than it was saved with',
        consequence='In dense MLPs and shared experts, the LoRA rows of the gate and up projections are mixed up, so '
        'the job trains with a scrambled adapter.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that the job loaded is intact.',
        corrects='the adapter that this job loads',
    )
)
def job_loads_scrambled_adapter(job: JobFacts) -> str | None:
    if job.is_export:
        return None
    return _loads_other_tp_size(job, 'mcore_adapter') or _loads_other_tp_size(job, 'mcore_ref_adapter')


@PATCH.detects(
    WrongResult(
        topic=Topic.LORA,
        when='`--mcore_adapter` in `megatron export`, with another TP size than it was saved with',
        consequence="In the export's dense MLPs and shared experts, the LoRA rows of the gate and up projections are "
        'mixed up.',
        severity=Severity.SERIOUS,
        remedy=Remedy.EXPORT_AGAIN,
        advice='The checkpoint is intact. An export with `--to_hf` does not record its TP size, so check its command.',
        corrects="exports of this job's mcore adapter with another TP size",
    )
)
def export_has_scrambled_adapter(job: JobFacts) -> str | Possibly | None:
    if job.is_export:
        return _loads_other_tp_size(job, 'mcore_adapter')
    saves_mcore_adapter = not (job['save_safetensors'] and job['no_save_optim'])
    if job['tuner_type'] != 'lora' or job.tp == 1 or not saves_mcore_adapter:
        return None

    if lora_facts.is_megatron_export(job):
        condition = 'This folder is an export, and is affected if it came from --mcore_adapter with another TP size.'
    elif not job['save_safetensors']:
        condition = 'Only `megatron export` gives a model. An export with another TP size is affected.'
    else:
        return None  # The run has saved safetensors itself, so it needs no export.
    if not _has_split_rows(job, job.outputs.adapter):
        return None
    return Possibly(f'The training saves an mcore adapter with TP {job.tp}. {condition}')
