import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.checkpoint import completion, job, resume
from swift_guard.cluster import identity, meeting
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch

PATCH = Patch(
    'auto-resume',
    fault='Starting the same command again begins at step 0. This fix acts only with `SWIFT_GUARD_RESUME=auto`.',
    report='https://github.com/modelscope/ms-swift/issues/9438',
    retire_when='ms-swift can continue from its own newest checkpoint.',
)
_TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'

_resumed: Path | None = None


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_megatron_args')
def continue_the_run(original: Callable[..., None], self: Any) -> None:
    global _resumed
    origin = {name: copy.copy(getattr(self, name)) for name in job.ORIGIN}
    job.current = job.describe(origin, vars(self)) if identity.is_rank_zero() else None
    _resumed = None
    if settings.RESUME.get() != 'auto':
        return original(self)
    if _resumed := _find(self):
        # In the run's own folder, so that rotation, the best checkpoint and the logs go on too.
        vars(self).update(resume.loading_flags(_resumed), output_dir=str(_resumed.parent), add_version=False)
    original(self)
    with meeting.meet('same-job') as ranks:
        if identity.is_rank_zero():
            _announce(self, _resumed)
        ranks.barrier()


def _find(args: Any) -> Path | None:
    from swift.utils import init_process_group, to_abspath

    if args.tuner_type == 'lora_llm':
        raise SwiftGuardError('--tuner_type lora_llm saves only merged weights. Unset SWIFT_GUARD_RESUME.')
    init_process_group(backend=args.ddp_backend, timeout=args.ddp_timeout)
    output_dir = Path(to_abspath(args.output_dir or f'megatron_output/{args.model_suffix}'))
    with meeting.meet('resume') as ranks:
        found = ranks.decide(None, lambda _: str(resume.newest_whole(output_dir, args.add_version) or ''))
        if found and (flaw := completion.flaw_as_a_whole(Path(found))):
            raise SwiftGuardError(f'Cannot resume from {found}: {flaw}. Every node must see the same --output_dir.')
        ranks.barrier()
    return Path(found) if found else None


def _announce(args: Any, checkpoint: Path | None) -> None:
    from swift.utils import check_json_format

    if checkpoint:
        job.require_same(checkpoint, check_json_format(vars(args)))
        for link in (checkpoint.with_name('last'), checkpoint.with_name('best')):
            if args.create_checkpoint_symlink and link.is_symlink():
                link.unlink()  # upstream makes them anew at the end, and fails if they exist
    logger.info(f'Resuming from {checkpoint}.' if checkpoint else 'No checkpoint to resume from: starting at step 0.')
    if lost := resume.what_is_lost(args):
        logger.warning(f'A resume keeps the weights, step, data position and learning rate, but loses {lost}.')


@PATCH.wraps(f'{_TRAINER}._load_checkpoint')
def restore_step_and_schedule(original: Callable[..., None], self: Any) -> None:
    """Upstream restores the schedule only with the optimizer, and lets LoRA's --mcore_model reset the step."""
    original(self)
    if _resumed:
        self.state.iteration = completion.step_of(_resumed)
        if not self.opt_param_scheduler.num_steps:
            self.opt_param_scheduler.step(increment=self.state.iteration * self.args.global_batch_size)


@PATCH.wraps(f'{_TRAINER}._prepare_data_iterator')
def skip_what_was_streamed(original: Callable[..., Any], self: Any, *others: Any, **kwargs: Any) -> Any:
    batches, validation = original(self, *others, **kwargs)
    if _resumed and self.args.streaming:
        if self.args.rlhf_type in ('grpo', 'gkd'):
            logger.warning('The stream starts again from its beginning.')
        else:
            for _ in range(self.state.iteration * self.args.num_microbatches):
                next(batches)
    return batches, validation
