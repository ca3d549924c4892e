"""run-owner: refuse a second job in the same output folder.

Upstream: `MegatronSftArguments._init_output_dir` accepts a folder that another job is using.

Problem: two copies of a job can run at once, for example if a scheduler restarts a job that is still alive. With
`--add_version false` or an automatic resume, they share one folder, and overwrite and delete each other's checkpoints.

Fix: rank 0 locks the run's folder while the job runs (see run/owner.py). A job that finds its folder locked stops with
an error that names the owner.
"""

from collections.abc import Iterator
from pathlib import Path

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.patching import Patch, events
from swift_guard.run import owner, resume
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    group='supervision',
    fault="Two copies of a job in one folder overwrite and delete each other's checkpoints.",
    retire_when='ms-swift locks its output folder.',
    stops_job='Another running job uses the same output folder.',
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_megatron_args')
def check_before_writing(original: Original[None], self: Arguments) -> None:
    """Raise if another job owns a folder that this job might use. Nothing has been written at this point."""
    if is_rank_zero():
        may_use_existing_folder = not self.add_version or settings.RESUME.get() == 'auto'
        if may_use_existing_folder:
            for folder in resume.run_folders(resume.output_dir_of(self), self.add_version):
                owner.require_free(folder)
    original(self)


@PATCH.acts(events.RUN.during)
def lock_run_folder(run: events.PipelineCall) -> Iterator[None]:
    """Lock the run's folder against other jobs for as long as the training runs."""
    if not run.is_megatron_training or not is_rank_zero():
        yield
        return

    args = run.pipeline.args
    folder = Path(args.output_dir)
    owner.claim(folder)
    try:
        if settings.RESUME.get() == 'auto' and args.add_version:
            _require_previous_run_ended(folder)
        yield
    finally:
        owner.release(folder)


def _require_previous_run_ended(folder: Path) -> None:
    """Raise if another job is still running in the run folder that was created just before `folder`.

    Two copies of a job that start together both pass `check_before_writing`, and each gets a new folder. This check
    stops the copy that has the later folder.
    """
    newest_first = resume.run_folders(folder.parent, versioned=True)
    if folder not in newest_first:
        return
    earlier_runs = newest_first[newest_first.index(folder) + 1 :]
    if earlier_runs:
        owner.require_free(earlier_runs[0])
