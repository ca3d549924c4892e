"""auto-resume: with SWIFT_GUARD_RESUME=auto, continue from the newest complete checkpoint of the same job.

Upstream: `MegatronSftArguments._init_megatron_args` creates a new run folder for each launch. A job resumes only if its
command names a checkpoint and has `--finetune false`.

Problem: a scheduler that restarts a failed job runs the same command again, so the job starts at step 0.

Fix: before upstream reads the flags, find the newest complete and intact checkpoint under `--output_dir`, and set the
flags that load it. Refuse a checkpoint that a different job has saved (see job_identity.py). Also make the replacement
of a sample that fails to encode repeatable, so that the resumed run sees the same data.
"""

import copy
from functools import cache
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import checksums, job_identity
from swift_guard.cluster import attempt, barrier, identity
from swift_guard.cluster.store import Store
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.run import completion, resume
from swift_guard.upstream import Arguments, Dataset, Json, Original, T, swift

PATCH = Patch(
    group='supervision',
    fault='Running the same command again starts the training at step 0.',
    report='https://github.com/modelscope/ms-swift/issues/9438',
    retire_when='ms-swift can continue from its own newest checkpoint.',
    contract={'LazyLLMDataset.__getitem__': 'A sample that fails is always replaced by the same other sample.'},
    stops_job='The checkpoints belong to a different job, or all of them are damaged.',
    changes_numbers='The job continues from its newest checkpoint.',
    setting=(settings.RESUME, 'auto'),
    requires={
        'resume-position': 'it restores the step, the schedule and the position in a stream',
        'whole-checkpoints': 'its completion marker says whether a checkpoint is complete, and which job saved it',
    },
    swaps={'swift.dataset.utils:LazyLLMDataset': '_idx'},
    needs={'swift.utils': 'init_process_group check_json_format'},
)

_resumes_automatically = False  # True in a Megatron training job that has the setting.
_command_flags: Json = {}


# The next two wrappers also run without the setting. Every checkpoint then records its job, so a later launch can
# resume from it automatically.


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__', without_setting=True)
def record_command(original: Original[None], self: Arguments) -> None:
    """Remember the command's flags before upstream fills in and derives values, some of them from the checkpoint."""
    global _command_flags
    _command_flags = job_identity.non_default_flags(self)
    original(self)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_megatron_args', without_setting=True)
def resume_from_newest_checkpoint(original: Original[None], self: Arguments) -> None:
    """Record what identifies this job. With SWIFT_GUARD_RESUME=auto, also set the flags that load its checkpoint."""
    global _resumes_automatically
    if identity.is_rank_zero():
        origin = {name: copy.copy(getattr(self, name)) for name in job_identity.ORIGIN_FLAGS}
        job_identity.current = job_identity.describe(origin, vars(self), _command_flags)
    else:
        job_identity.current = None
    _resumes_automatically = PATCH.turned_on()

    # The ranks must be connected to agree on a checkpoint. Upstream would make this same call next.
    swift.utils.init_process_group(backend=self.ddp_backend, timeout=self.ddp_timeout)

    if not _resumes_automatically:
        # Ranks that do have the setting would wait for this rank, so tell them.
        if barrier.has_peers():
            _setting_store().set('off', identity.node_name())
        return original(self)

    checkpoint = _agree_on_checkpoint(self)
    if checkpoint:
        # Keep writing to that run's folder, so that rotation, the best checkpoint and the logs continue too.
        vars(self).update(resume.loading_flags(checkpoint), output_dir=str(checkpoint.parent), add_version=False)
    original(self)

    # Compare the jobs only now, when the flags have their final values, as they do in the saved args.json.
    with barrier.open_barrier('same-job') as ranks:
        if identity.is_rank_zero():
            if checkpoint:
                job_identity.require_same_job(checkpoint, swift.utils.check_json_format(vars(self)))
            _log_starting_point(self, checkpoint)
        ranks.wait_for_all()


def _agree_on_checkpoint(args: Arguments) -> Path | None:
    """Return the newest checkpoint that every rank finds intact, or None to start at step 0. All ranks call this."""
    if args.tuner_type == 'lora_llm':
        raise SwiftGuardError(
            'A job with --tuner_type lora_llm cannot be resumed, because it saves only merged weights. '
            'Unset SWIFT_GUARD_RESUME.'
        )
    output_dir = resume.output_dir_of(args)
    damaged: dict[Path, str] = {}  # Each rejected checkpoint -> what is wrong with it. The newest comes first.

    def propose_on_rank_zero(_values: list[object]) -> str:
        newest = resume.newest_complete(output_dir, args.add_version, exclude=damaged)
        return str(newest or '')

    with barrier.open_barrier('resume') as ranks:
        while True:
            proposal = ranks.decide(None, propose_on_rank_zero, waiting=_require_setting_on_every_node)
            if not proposal:
                break
            checkpoint = Path(proposal)
            _require_complete_on_this_node(checkpoint)

            problem = ranks.decide(_run_checks(checkpoint), _first_problem)
            if not problem:
                return checkpoint
            damaged[checkpoint] = problem
            if identity.is_rank_zero():
                logger.warning(f'Ignoring {checkpoint}: {problem}.')
                # With this note, the checkpoint no longer counts towards --save_total_limit.
                completion.amend(checkpoint, **{checksums.DAMAGED: problem})

        if damaged:
            newest_damaged = list(damaged)[0]
            raise SwiftGuardError(
                f'Cannot resume from {newest_damaged}: {damaged[newest_damaged]}, and there is no intact checkpoint '
                'before it. Restore that file from a backup. To start at step 0 instead, choose an empty --output_dir. '
                f"If you changed the weights on purpose, delete the checkpoint's {completion.FILE_NAME}."
            )
    return None


def _require_complete_on_this_node(checkpoint: Path) -> None:
    """Raise if this node does not see the complete checkpoint that rank 0 sees."""
    problem = completion.why_not_resumable(checkpoint)
    if problem:
        raise SwiftGuardError(
            f'Cannot resume from {checkpoint}: {problem}. Make sure that every node sees the same --output_dir.'
        )


def _run_checks(checkpoint: Path) -> str | None:
    """Run each of `resume.checks` on the checkpoint, and return the first problem that this rank finds, or None."""
    for check in resume.checks:
        problem = check(checkpoint)
        if problem:
            return problem
    return None


def _first_problem(problems_by_rank: list[str | None]) -> str:
    for problem in problems_by_rank:
        if problem:
            return problem
    return ''


@cache
def _setting_store() -> Store:
    """Return the store in which a node without SWIFT_GUARD_RESUME=auto leaves its name."""
    return attempt.store('resume-setting')


def _require_setting_on_every_node() -> None:
    node = _setting_store().get('off')
    if node:
        raise SwiftGuardError(
            f'{settings.RESUME.name} is auto here, and off on {node}. Set it to the same value on every node.'
        )


def _log_starting_point(args: Arguments, checkpoint: Path | None) -> None:
    """Log where the job starts, and warn if its checkpoints will not allow an exact resume."""
    if checkpoint:
        logger.info(f'Resuming from {checkpoint}.')
    else:
        logger.info('No checkpoint to resume from: starting at step 0.')

    lost = resume.describe_unsaved_state(args)
    if lost:
        logger.warning(
            f'A resume of this job will not be exact, because it loses {lost}. It keeps the weights, the step, the '
            'data position and the learning rate. For an exact resume, pass --no_save_optim false --no_save_rng false.'
        )


@PATCH.wraps('swift.dataset.utils:LazyLLMDataset.__init__')
def mark_dataset(original: Original[None], self: Dataset, *args: object, **kwargs: object) -> None:
    """Note on the dataset that SWIFT_GUARD_RESUME is auto, because a spawned loader worker lacks our globals."""
    original(self, *args, **kwargs)
    if _resumes_automatically:
        run_state.of(self).resumes_automatically = True


@PATCH.wraps('swift.dataset.utils:LazyLLMDataset.__getitem__')
def make_replacement_repeatable(original: Original[T], self: Dataset, idx: int | str) -> T:
    """Make the replacement for a sample that fails to encode depend only on that sample's index.

    Upstream takes the next sample of a shuffled list. `_idx` is its position in that list, which no checkpoint holds.
    """
    # A string index asks for a column, and not for a sample.
    if run_state.peek(self).resumes_automatically and not isinstance(idx, str):
        self._idx = int(idx) % len(self)
    return original(self, idx)
