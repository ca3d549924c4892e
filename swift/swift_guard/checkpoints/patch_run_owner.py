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
def refuse_before_writing(original: Original[None], self: Arguments) -> None:
    if is_rank_zero() and (not self.add_version or settings.RESUME.get() == 'auto'):
        for folder in resume.run_folders(resume.output_dir_of(self), self.add_version):
            owner.require_free(folder)
    original(self)


@PATCH.acts(events.RUN.during)
def own_the_folder(run: events.PipelineCall) -> Iterator[None]:
    if not run.is_megatron_training or not is_rank_zero():
        yield
        return
    args = run.pipeline.args
    folder = Path(args.output_dir)
    owner.claim(folder)
    try:
        if settings.RESUME.get() == 'auto' and args.add_version:  # copies that start together each get a folder
            runs = resume.run_folders(folder.parent, versioned=True)
            if folder in runs[:-1]:
                started_before = runs[runs.index(folder) + 1]
                owner.require_free(started_before)
        yield
    finally:
        owner.release(folder)
