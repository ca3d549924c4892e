import copy
from functools import cache
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import checksums, job
from swift_guard.cluster import attempt, barrier, identity
from swift_guard.cluster.store import Store
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.run import completion, resume
from swift_guard.upstream import Arguments, Dataset, Json, Original, T, swift

PATCH = Patch(
    group='supervision',
    fault='Starting the same command again begins at step 0.',
    report='https://github.com/modelscope/ms-swift/issues/9438',
    retire_when='ms-swift can continue from its own newest checkpoint.',
    contract={'LazyLLMDataset.__getitem__': 'A sample that fails is always replaced by the same other sample.'},
    stops_job='The checkpoints belong to a different job, or all of them are damaged.',
    changes_numbers='The job continues from its newest checkpoint.',
    setting=(settings.RESUME, 'auto'),
    requires={
        'resume-position': 'it restores the step, the schedule and the place in a stream',
        'whole-checkpoints': 'its completion marker says whether a checkpoint is complete, and of which job',
    },
    swaps={'swift.dataset.utils:LazyLLMDataset': '_idx'},
    needs={'swift.utils': 'init_process_group check_json_format'},
)

_automatic = False
_given: Json = {}


@cache
def _settings_store() -> Store:
    return attempt.store('resume-setting')


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__', without_setting=True)
def note_the_command(original: Original[None], self: Arguments) -> None:
    """Before upstream fills in and derives values, some of them from the checkpoint."""
    global _given
    _given = job.given(self)
    original(self)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_megatron_args', without_setting=True)
def continue_the_run(original: Original[None], self: Arguments) -> None:
    global _automatic
    origin = {name: copy.copy(getattr(self, name)) for name in job.ORIGIN}
    job.current = job.describe(origin, vars(self), _given) if identity.is_rank_zero() else None
    _automatic = PATCH.turned_on()
    swift.utils.init_process_group(backend=self.ddp_backend, timeout=self.ddp_timeout)  # upstream's own next step
    if not _automatic:
        if barrier.has_peers():
            _settings_store().set('off', identity.node_name())
        return original(self)
    if resumed := _find(self):
        # In the run's own folder, so that rotation, the best checkpoint and the logs go on too.
        vars(self).update(resume.loading_flags(resumed), output_dir=str(resumed.parent), add_version=False)
    original(self)
    with barrier.meet('same-job') as ranks:
        if identity.is_rank_zero():
            _announce(self, resumed)
        ranks.barrier()


def _find(args: Arguments) -> Path | None:
    if args.tuner_type == 'lora_llm':
        raise SwiftGuardError('--tuner_type lora_llm saves only merged weights. Unset SWIFT_GUARD_RESUME.')
    output_dir = resume.output_dir_of(args)
    damaged: dict[Path, str] = {}

    def newest(_: list[object]) -> str:
        return str(resume.newest_whole(output_dir, args.add_version, but=damaged) or '')

    with barrier.meet('resume') as ranks:
        while name := ranks.decide(None, newest, waiting=_require_the_setting_everywhere):
            if flaw := completion.flaw_as_a_whole(found := Path(name)):
                raise SwiftGuardError(f'Cannot resume from {found}: {flaw}. Every node must see the same --output_dir.')
            own = next(filter(None, (check(found) for check in resume.checks)), None)
            if not (problem := ranks.decide(own, lambda each: next(filter(None, each), ''))):
                return found
            damaged[found] = problem
            if identity.is_rank_zero():
                logger.warning(f'Ignoring {found}: {problem}.')
                completion.amend(found, **{checksums.DAMAGED: problem})
        for folder, problem in damaged.items():
            raise SwiftGuardError(
                f'Cannot resume from {folder}: {problem}, and no sound checkpoint is before it. Restore that file, or '
                f'move the run away to start at step 0. '
                f'If you changed it on purpose, delete its {completion.FILE_NAME}.'
            )
    return None


def _require_the_setting_everywhere() -> None:
    if node := _settings_store().get('off'):
        raise SwiftGuardError(f'{settings.RESUME.name} is auto here, and off on {node}. Set it alike on every node.')


def _announce(args: Arguments, checkpoint: Path | None) -> None:
    if checkpoint:
        job.require_same(checkpoint, swift.utils.check_json_format(vars(args)))
    logger.info(f'Resuming from {checkpoint}.' if checkpoint else 'No checkpoint to resume from: starting at step 0.')
    if lost := resume.what_is_lost(args):
        logger.warning(f'A resume keeps the weights, step, data position and learning rate, but loses {lost}.')


@PATCH.wraps('swift.dataset.utils:LazyLLMDataset.__init__')
def note_that_it_may_be_resumed(original: Original[None], self: Dataset, *args: object, **kwargs: object) -> None:
    original(self, *args, **kwargs)
    if _automatic:
        run_state.of(self).resumes_automatically = True


@PATCH.wraps('swift.dataset.utils:LazyLLMDataset.__getitem__')
def replace_a_bad_row_alike_each_time(original: Original[T], self: Dataset, idx: int | str) -> T:
    """Upstream takes the next of a shuffled list, and no checkpoint holds its place in that list."""
    if run_state.peek(self).resumes_automatically and not isinstance(idx, str):
        self._idx = int(idx) % len(self)
    return original(self, idx)
