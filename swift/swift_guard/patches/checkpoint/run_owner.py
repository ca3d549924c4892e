from pathlib import Path

from swift_guard import settings
from swift_guard.checkpoint import owner, resume
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, Pipeline, T

PATCH = Patch(
    group='supervision',
    fault="Two copies of a job in one folder overwrite and delete each other's checkpoints.",
    retire_when='ms-swift locks its output folder.',
    stops_job='Another running job uses the same output folder.',
    outside={
        'auto-resume': 'a second copy is refused before it touches a checkpoint',
        'watchdog': "a refused copy writes no report into the owner's folder",
        'timeline': 'nor any event',
    },
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_megatron_args')
def refuse_before_writing(original: Original[None], self: Arguments) -> None:
    if is_rank_zero() and (not self.add_version or settings.RESUME.get() == 'auto'):
        for folder in resume.run_folders(resume.output_dir_of(self), self.add_version):
            owner.require_free(folder)
    original(self)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def own_the_folder(original: Original[T], self: Pipeline) -> T:
    if not hasattr(self, 'prepare_trainer') or not is_rank_zero():  # the first is a Megatron training
        return original(self)
    folder = Path(self.args.output_dir)
    owner.claim(folder)
    try:
        if settings.RESUME.get() == 'auto' and self.args.add_version:  # copies that start together each get a folder
            runs = resume.run_folders(folder.parent, versioned=True)
            for started_before in runs[runs.index(folder) + 1 :][:1] if folder in runs else ():
                owner.require_free(started_before)
        return original(self)
    finally:
        owner.release(folder)
