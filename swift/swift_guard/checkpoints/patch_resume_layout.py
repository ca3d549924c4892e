"""resume-layout: refuse a resume that cannot load the saved optimizer state correctly.

Upstream: before it loads the optimizer's state, `load_mcore_checkpoint` compares only the tensor- and pipeline-parallel
sizes with the saved ones.

Problem: many other flags also decide what the saved numbers mean. With another split of the layers, layers get each
other's state. If `--use_precision_aware_optimizer` is removed, the 16-bit remainders of the weights are read as the
weights, and the loss jumps. Other changes, and a checkpoint without optimizer state, cause an obscure error.

Fix: compare all of these flags before anything is loaded (see optimizer_compatibility.py). Stop with a message that
names the changed flags and the remedies.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import layout_evidence, optimizer_compatibility
from swift_guard.checkpoints.resume_facts import resume_with_optimizer
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Overlay, Patch, Possibly, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.upstream import Arguments, Json, Model, Optimizer, Original

PATCH = Patch(
    group='results',
    fault='A resume with another layout or optimizer, or from a checkpoint without optimizer state, fails with an '
    "obscure error or damages the model without a warning. Layers can get each other's state. If "
    '`--use_precision_aware_optimizer` is removed, 16-bit remainders are loaded as weights.',
    report='https://github.com/modelscope/ms-swift/issues/7994',
    retire_when='ms-swift compares all layout flags before it loads.',
    stops_job='The saved optimizer state does not match the parallel layout or the optimizer.',
    swaps={'swift.megatron.utils.megatron_lm_utils': 'dist_checkpointing'},
    needs={'megatron.core.dist_checkpointing': 'load_common_state_dict'},
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def check_before_loading(
    original: Original[int],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    opt_param_scheduler: object = None,
    load_arg: str = 'mcore_model',
    **kwargs: object,
) -> int:
    """Check the saved flags as soon as upstream has read them, which is before it reads any tensor."""
    from swift.megatron.utils import megatron_lm_utils

    dist_checkpointing = megatron_lm_utils.dist_checkpointing
    # With LoRA, the optimizer's state is in the adapter's checkpoint, and not in the base model's.
    flag_with_optimizer_state = 'mcore_model' if args.tuner_type == 'full' else 'mcore_adapter'
    is_resuming_optimizer = optimizer is not None and not args.finetune and not args.no_load_optim
    loads_optimizer_state = is_resuming_optimizer and load_arg == flag_with_optimizer_state

    def load_and_check(folder: str) -> Json:
        """Return the checkpoint's unsharded part, which holds the saved flags. Raise if they are incompatible."""
        common_state = dist_checkpointing.load_common_state_dict(folder)
        if not loads_optimizer_state:
            return common_state
        metadata = common_state.get('content_metadata') or {}
        state_format = metadata.get('distrib_optim_sharding_type')
        reason = optimizer_compatibility.find_incompatibility(vars(common_state['args']), vars(args), state_format)
        if reason:
            raise SwiftGuardError(f'The optimizer state of {getattr(args, load_arg)} cannot be restored: {reason}')
        return common_state

    checking = Overlay(dist_checkpointing, load_common_state_dict=load_and_check)
    with swapped(megatron_lm_utils, dist_checkpointing=checking):
        return original(args, ddp_models, optimizer, opt_param_scheduler, load_arg, **kwargs)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A bf16 or fp32 resume that dropped `--use_precision_aware_optimizer`, added offloading to it, or changed '
        'the precision of its master weights',
        consequence='The master weights are read in the wrong format, and replace the trained weights. In bf16, the '
        'loss jumps to the loss of a random model.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact. Resume from it with its saved flags, or with '
        '`--no_load_optim true`.',
        corrects="this job's resume, by refusing to misread the master weights",
    )
)
def master_weights_misread(job: JobFacts) -> str | None:
    resume = resume_with_optimizer(job)
    if resume is None:
        return None
    return layout_evidence.of_misread_masters(resume)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume of the optimizer state with another split of the layers or the experts, from a checkpoint that '
        'was saved without `--dist_ckpt_optim_fully_reshardable true`',
        consequence="Unless the load fails, parameters get each other's master weights and optimizer state.",
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact. Resume from it with its saved flags, or with '
        '`--no_load_optim true`.',
        corrects="this job's resume, by refusing to load the optimizer state under another layout",
    )
)
def optimizer_state_misplaced(job: JobFacts) -> str | Possibly | None:
    resume = resume_with_optimizer(job)
    if resume is None:
        return None
    return layout_evidence.of_misplaced_state(resume)
