"""Show, from a job's files, that its resume has misread the saved optimizer state."""

import math

from swift_guard.audit.saved import Outputs
from swift_guard.checkpoints import optimizer_compatibility
from swift_guard.checkpoints.resume_facts import Resume, training_steps
from swift_guard.patching import Possibly

# The first step still has the loaded weights, and a logged loss is a mean over several steps. So damage shows in full
# by the third line.
_LINES_AFTER_RESUME = 3
_JUMP = 1.0  # nats. The loss of a healthy run does not rise by this much from one line to the next
_NEARLY = 0.97  # A loss of this share of ln(vocab_size) is the loss of a model that has learned nothing.


def of_misread_masters(resume: Resume) -> str | None:
    """Return the evidence that the job takes the saved master weights for another format than they have."""
    job = resume.job
    resume.require_saved_flags_or_log()
    if resume.saved:
        changes = optimizer_compatibility.describe_misread_masters(resume.saved, job.flags)
        if not changes:
            return None
        return f'The job resumes {resume.name}, which was saved with {changes}. {_quote_jump(resume)}'.strip()

    # The checkpoint is gone, so only the log can tell. With the patch on, such a resume would have been refused.
    jump = _find_jump(resume)
    if jump is None or job.had_on('resume-layout') or not job['bf16']:
        return None
    vocabulary_size = job.model.value('vocab_size')
    if not vocabulary_size or jump[1] < _NEARLY * math.log(vocabulary_size):
        return None
    return f'The job resumes {resume.name}. {_quote_jump(resume)} That is the loss of a random model.'


def of_misplaced_state(resume: Resume) -> str | Possibly | None:
    """Return the evidence that the job loads flat buffers of optimizer state under another split of the layers."""
    job = resume.job
    if not resume.saved or resume.changed(['tensor_model_parallel_size', 'pipeline_model_parallel_size']):
        return None  # Upstream itself refuses a change of these two sizes.
    changes = optimizer_compatibility.describe_moved_state(resume.saved, job.flags)
    if not changes:
        return None

    evidence = f'The job resumes {resume.name}, which was saved with {changes:.300}.'
    if _find_jump(resume):
        return f'{evidence} {_quote_jump(resume)}'
    return Possibly(f'{evidence} Most such resumes fail. If this one trains, check that its loss does not jump.')


def _find_jump(resume: Resume) -> tuple[float, float] | None:
    """Return the loss before and after a sharp rise at the resume, or None if the logs show no such rise."""
    lines = resume.steps[:_LINES_AFTER_RESUME]
    if not lines or not resume.step:
        return None
    if lines[0].step > resume.step + (resume.job['logging_steps'] or 1):  # The lines at the resume were not read.
        return None

    earlier = training_steps(Outputs(resume.source.path.parent).last_steps)
    just_before = [line for line in earlier if line.step <= resume.step][-1:]
    losses = [line.number('loss') for line in just_before + lines]
    lowest = math.inf
    for loss in losses:
        if loss is None:
            continue
        if loss >= lowest + _JUMP:
            return lowest, max(each for each in losses if each is not None)
        lowest = min(lowest, loss)
    return None


def _quote_jump(resume: Resume) -> str:
    jump = _find_jump(resume)
    if jump is None:
        return ''
    return f'The logged loss jumps from {jump[0]:.3g} to {jump[1]:.3g}.'
