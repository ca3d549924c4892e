"""`Resume`: what a job's files say about its resume. The patches' declarations of wrong results share this."""

from collections.abc import Iterable
from functools import cached_property

from swift_guard import files
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.saved import Outputs, SavedFolder, is_checkpoint_name
from swift_guard.audit.unknown import Unknown
from swift_guard.run import completion
from swift_guard.run.step_log import LoggedStep
from swift_guard.upstream import Flags

_MAX_STEP_DIGITS = 12


def resume_of(job: JobFacts) -> 'Resume | None':
    """Return the job's resume, or None if the job starts at step 0, which it can also do with `--finetune false`."""
    source = job.resumed_from
    if source is None:
        return None
    has_adapter = job['mcore_adapter'] or job['adapters']
    if job.is_lora and job['mcore_model'] and not has_adapter:  # Upstream takes no state from a base model.
        return None

    resume = Resume(job, source)
    # Upstream always logs step 1, so a log that begins later shows a resume, even if its checkpoint is gone.
    begins_later = resume.step is None and resume.steps and resume.steps[0].step > 1
    if not (resume.step or resume.is_from_mcore or begins_later):
        return None
    if resume.saved.get('to_mcore'):  # A converted model has a step, but no training to continue.
        return None
    return resume


def resume_with_optimizer(job: JobFacts) -> 'Resume | None':
    """Return the job's resume if it loads the optimizer's state, which includes the learning-rate schedule."""
    resume = resume_of(job)
    if resume and resume.loads_optimizer:
        return resume
    return None


class Resume:
    """A job that continues from the checkpoint `source`. That checkpoint may have been deleted since."""

    def __init__(self, job: JobFacts, source: SavedFolder) -> None:
        self.job = job
        self.source = source

    @property
    def is_from_mcore(self) -> bool:
        """Whether the trained weights are loaded in Megatron's format. Only that format has more than the weights."""
        flag = 'mcore_adapter' if self.job.is_lora else 'mcore_model'
        return bool(self.job[flag])

    @property
    def loads_optimizer(self) -> bool:
        return self.is_from_mcore and not self.job['no_load_optim']

    @cached_property
    def step(self) -> int | None:
        """The checkpoint's step, or None if no file or name gives it."""
        if self.source.step is not None:
            return self.source.step
        tracker = self.source.path / completion.TRACKER
        if self._link_has_moved or not tracker.is_file():
            return None
        text = files.sample(tracker, [0], _MAX_STEP_DIGITS).strip()
        return int(text) if text.isdigit() else None

    @property
    def is_in_same_folder(self) -> bool:
        """Whether the job writes to the run folder that holds the checkpoint."""
        return str(self.source.path.parent) == self.job['output_dir']

    @property
    def _link_has_moved(self) -> bool:
        """Whether the job names a link such as `last-checkpoint`, which by now points to one of its own saves."""
        return self.job.outputs.folder is not None and self.is_in_same_folder and self.source.path.is_symlink()

    @property
    def name(self) -> str:
        """The checkpoint, as the evidence names it."""
        return f'step {self.step}' if self.step else 'a checkpoint'

    @cached_property
    def saved(self) -> Flags:
        """The flags of the launch that saved the checkpoint. They are empty if no file has them any more."""
        if self._link_has_moved:
            return {}
        if self.source.flags or self.source.step is None:
            return self.source.flags
        # Rotation leaves the run's own args.json. If this job writes to the same folder, it has replaced that file.
        run_flags = SavedFolder(self.source.path.parent).flags
        if self.is_in_same_folder or _names(run_flags, self.source):
            return {}
        return run_flags

    def changed(self, flags: Iterable[str]) -> list[str]:
        """Return those of the flags whose values are not the saved ones. A flag that a release lacks is left out."""
        known = [flag for flag in flags if flag in self.saved and flag in self.job.flags]
        return [flag for flag in known if self.saved[flag] != self.job[flag]]

    def require_saved_flags_or_log(self) -> None:
        """Raise if neither the checkpoint nor the log can show what the resume has changed."""
        if not self.saved and not self.steps:
            raise Unknown('the checkpoint that the job resumed has no args.json, and no log shows the resumed steps')

    @cached_property
    def log(self) -> Outputs:
        """The outputs that hold the job's log. A checkpoint uses its run's log, if their flags are the same."""
        folder = self.job.outputs.folder
        if folder and is_checkpoint_name(folder.name) and SavedFolder(folder.parent).flags == self.job.flags:
            return Outputs(folder.parent)
        return self.job.outputs

    @cached_property
    def steps(self) -> list[LoggedStep]:
        """The training steps that this launch has logged, in order. Of a long log, only the two ends are read."""
        resumed_step = self.step or 0
        first = training_steps(self.log.first_steps)
        last = training_steps(self.log.last_steps)

        # A launch in an earlier launch's folder appends to that log. Its lines begin where the step falls back.
        start = len(last) - 1
        while start > 0 and last[start - 1].step < last[start].step:
            start -= 1
        by_step = {line.step: line for line in last[start:]}
        if start == 0 and first and first[0].step > resumed_step:
            by_step.update({line.step: line for line in first})

        # A lone checkpoint is not affected by the steps that came after it.
        folder = self.job.outputs.folder
        own_step = SavedFolder(folder).step if folder else None
        wanted = [step for step in sorted(by_step) if resumed_step < step <= (own_step or step)]
        return [by_step[step] for step in wanted]


def training_steps(lines: list[LoggedStep]) -> list[LoggedStep]:
    """Return the lines without those of evaluations."""
    return [line for line in lines if 'loss' in line.line]


def _names(flags: Flags, checkpoint: SavedFolder) -> bool:
    """Return whether these flags load the checkpoint, so that they cannot be the flags that saved it."""
    loaded = [flags.get('mcore_model'), flags.get('mcore_adapter'), flags.get('model'), *(flags.get('adapters') or [])]
    return str(checkpoint.path) in loaded
