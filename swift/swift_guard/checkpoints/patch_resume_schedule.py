"""resume-schedule: let the flags in the command override the schedule and the optimizer settings in a checkpoint.

Upstream: `get_optimizer_param_scheduler` builds the scheduler from the flags. On a resume, `load_mcore_checkpoint` then
overwrites the scheduler and the optimizer's parameter groups with the saved ones.

Problem: new values of `--lr`, `--train_iters` and similar flags do not reach the schedule. A finished run that is given
more steps trains at its final learning rate, which is 0 by default. Before megatron-core 0.19, the separate rate of
`--vit_lr` is lost. From 0.19 on, a checkpoint cannot be loaded with another `--lr` at all.

Fix: note the command's values before loading, and put back those whose flags the command names (see lr_schedule.py).
Log each difference between the command and the checkpoint.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import lr_schedule, schedule_evidence
from swift_guard.checkpoints.resume_facts import Resume, resume_with_optimizer
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult, events, swapped
from swift_guard.upstream import Trainer

PATCH = Patch(
    group='results',
    fault="On a resume, the checkpoint's schedule and optimizer settings replace those in the command. A finished run "
    'that is given more steps trains at a learning rate of 0, and `--vit_lr` and `--lr` become one rate. On '
    'megatron-core 0.19, a resume with another `--lr` fails.',
    requires={'given-flags': 'it records which flags the command names'},
    retire_when="ms-swift prefers the command's flags to the checkpoint's values.",
    contract={
        'load_mcore_checkpoint': "After loading, the command's learning-rate schedule replaces the one in the "
        'checkpoint.'
    },
    changes_numbers="After a resume, the command's schedule replaces the checkpoint's schedule.",
    fault_in={'swift.megatron.utils.megatron_lm_utils': 'get_optimizer_param_scheduler'},
    swaps={
        'megatron.core.optimizer.optimizer': 'param_group_identifier_keys',
        'megatron.core.optimizer.distrib_optimizer': 'param_group_identifier_keys?',
    },
)


@PATCH.acts(events.LOAD.during)
def reapply_command_schedule(call: events.TrainerCall) -> Iterator[None]:
    """On a resume, restore the command's scheduler and optimizer settings after loading, and log the differences."""
    trainer = call.trainer
    if trainer.args.finetune:
        yield
        return

    command_schedule = lr_schedule.CommandSchedule(trainer.opt_param_scheduler, trainer.optimizer)
    with _match_groups_without_learning_rates(trainer):
        yield  # Upstream loads the checkpoint.
    samples_trained = trainer.state.iteration * trainer.args.global_batch_size
    outcome = command_schedule.reapply(given.flags, samples_trained)

    if outcome.replaced and is_rank_zero():
        logger.warning(
            f"From step {trainer.state.iteration + 1} the command's schedule replaces the checkpoint's schedule. "
            f'These optimizer settings change (saved value -> new value): {lr_schedule.describe(outcome.replaced)}. '
            'Values whose names end in _steps are counted in samples.'
        )
    if outcome.unchanged and is_rank_zero():
        logger.warning(
            'These learning-rate or weight-decay settings stay as in the checkpoint, because the command does not name '
            'their flags (saved value, which is used -> value without a resume, which is ignored): '
            f'{lr_schedule.describe(outcome.unchanged)}. To change one, add its flag to the command, such as --lr for '
            'max_lr.'
        )


@contextmanager
def _match_groups_without_learning_rates(trainer: Trainer) -> Iterator[None]:
    """Make Megatron ignore the learning rates when it looks for the saved parameter group that matches a new one.

    From 0.19 on, the rates are among the keys that identify a group. With another --lr, no saved group would match.
    """
    from megatron.core.optimizer import distrib_optimizer, optimizer

    # megatron-core 0.21 reads the keys by their position. So do not remove the rates, but repeat another key instead.
    upstream_keys = optimizer.param_group_identifier_keys
    keys = tuple('is_expert_parallel' if key in ('max_lr', 'min_lr') else key for key in upstream_keys)

    # Two groups may differ in nothing but their rates. Only the distributed optimizer can load one saved group into
    # both, so any other optimizer must keep upstream's keys then.
    identifiers = [tuple(map(group.get, keys)) for group in trainer.optimizer.param_groups]
    has_duplicates = len(set(identifiers)) < len(identifiers)
    if has_duplicates and not trainer.args.use_distributed_optimizer:
        keys = upstream_keys

    with ExitStack() as stack:
        for module in (optimizer, distrib_optimizer):
            if hasattr(module, 'param_group_identifier_keys'):
                stack.enter_context(swapped(module, param_group_identifier_keys=keys))
        yield


# From this release on, Megatron tells parameter groups apart by their rates too.
_MATCHES_GROUPS_BY_RATES = Versions('megatron-core', '0.19')
# Earlier releases cannot resume a job with separate rates at all, because their parameter groups lack `lr_mult`.
_CAN_LOAD_SEPARATE_RATES = Versions('ms-swift', '4.3')


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume of the optimizer state with another number of steps, learning rate, schedule, weight decay or '
        'Adam setting',
        consequence="The checkpoint's values stay in use, and the command's values are ignored. So an extended cosine "
        'run trains at `--min_lr`, which is 0 by default.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again. A flag that the command leaves out '
        'keeps its saved value, with the patch too.',
        corrects="the learning rate and the optimizer settings after this job's resume",
    )
)
def saved_schedule_stays_in_use(job: JobFacts) -> str | Possibly | None:
    resume = resume_with_optimizer(job)
    if resume is None:
        return None
    if resume.changed(['lr', 'min_lr']) and _has_not_trained(resume) and job.releases.within(_MATCHES_GROUPS_BY_RATES):
        return None  # The load has failed, so there is no wrong result.
    return schedule_evidence.of_saved_schedule(resume)


def _has_not_trained(resume: Resume) -> bool:
    """Return whether this is a past launch without the patch that has logged no step and saved nothing."""
    job = resume.job
    return job.outputs.folder is not None and not (resume.steps or job.outputs.saves or job.had_on(PATCH.name))


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume of the optimizer state with `--vit_lr` or `--aligner_lr`, on ms-swift 4.3 or newer',
        consequence='The separate learning rates are lost, so the trained parts of the model continue at one rate.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again.',
        corrects="the separate learning rates after this job's resume",
        releases=Versions('megatron-core', below='0.19'),
    )
)
def separate_rates_lost(job: JobFacts) -> str | None:
    if job['vit_lr'] is None and job['aligner_lr'] is None:
        return None
    resume = resume_with_optimizer(job)
    rates = schedule_evidence.rates_of_trained_parts(job)
    if resume is None or len(set(rates.values())) < 2 or not job.releases.within(_CAN_LOAD_SEPARATE_RATES):
        return None
    listed = ' and '.join(f'--{flag} {rate!s:.20}' for flag, rate in rates.items())
    return f'The job resumes {resume.name}, and trains with {listed}.'
