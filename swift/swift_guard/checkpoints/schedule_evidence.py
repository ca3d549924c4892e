"""Show, from a job's files, that its learning rates or optimizer settings after a resume are not those of its flags."""

import math

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints.rate_curve import RateCurve, stated_length
from swift_guard.checkpoints.resume_facts import Resume
from swift_guard.patching import Possibly
from swift_guard.run.step_log import LoggedStep

_LOG_RESOLUTION = 1e-8  # Upstream rounds each logged value to 8 decimal places.
_TOLERANCE = 0.02  # A logged rate that is this close to the expected one counts as equal.
_COMPARED_STEPS = 50  # how many steps of two schedules are compared, evenly spaced

_LENGTH_FLAGS = ('train_iters', 'num_train_epochs', 'global_batch_size')
_WARMUP_FLAGS = ('lr_warmup_iters', 'lr_warmup_fraction')
_CURVE_FLAGS = ('lr', 'min_lr', 'lr_decay_style', 'lr_decay_iters', *_WARMUP_FLAGS, *_LENGTH_FLAGS)
# Flags that shape the curve, but that no checkpoint holds. The command's values always apply.
_UNSAVED_FLAGS = ('lr_warmup_init', 'lr_wsd_decay_iters', 'lr_wsd_decay_style')
_GROUP_RATE_FLAGS = ('vit_lr', 'aligner_lr', 'muon_lr')

# Upstream's defaults. args.json cannot tell such a value from a flag that was left out, and a flag that is left out is
# meant to keep its saved value. `--lr` is not listed, because nearly every command names it.
_DEFAULTS = {
    'min_lr': 0,
    'lr_decay_style': 'cosine',
    'lr_warmup_iters': 0,
    'weight_decay': 0.1,
    'weight_decay_incr_style': 'constant',
    'adam_beta1': 0.9,
    'adam_beta2': 0.95,
    'adam_eps': 1e-8,
    'sgd_momentum': 0.9,
    'muon_momentum': 0.9,
}


def of_saved_schedule(resume: Resume) -> str | Possibly | None:
    """Return the evidence that the checkpoint's schedule or optimizer settings override other ones in the command."""
    job = resume.job
    resume.require_saved_flags_or_log()
    ignored = _ignored_curve_flags(resume) + _ignored_optimizer_flags(resume)

    in_log = None
    if not job.had_on('resume-schedule'):
        in_log = _rate_stuck_at_floor(resume)
        if not in_log and (ignored or _only_the_log_can_tell(resume)):
            in_log = other_rate_in_log(resume)
    if not ignored:
        return in_log and f'The job resumes {resume.name}. {in_log}'

    changes = ', '.join(f'--{flag} {job[flag]!s:.30} (saved: {resume.saved[flag]!s:.30})' for flag in ignored)
    evidence = f'The job resumes {resume.name} with {changes}. {in_log or ""}'.strip()
    if all(flag in _DEFAULTS and job[flag] == _DEFAULTS[flag] for flag in ignored):
        return Possibly(f'{evidence} Each new value is the default, so this applies only if the command named it.')
    return evidence


def commanded_curve(resume: Resume) -> RateCurve | None:
    """Return the curve that the job's flags ask for, or None if the number of steps is not known yet."""
    length = stated_length(resume.job.flags)
    if not length and resume.steps:
        length = resume.steps[-1].planned_steps
    if not length or resume.job['lr'] is None:
        return None
    return RateCurve(resume.job.flags, length)


def other_rate_in_log(resume: Resume) -> str | None:
    """Quote the first logged rate after the resume that the job's flags do not explain."""
    job = resume.job
    curve = commanded_curve(resume)
    if curve is None:
        return None
    # The log shows the rate of one parameter group, which can be a group with a rate of its own.
    scales = [1.0]
    if job['lr']:
        scales += [job[flag] / job['lr'] for flag in _GROUP_RATE_FLAGS if job[flag] is not None]

    for line in resume.steps:
        logged = line.number('learning_rate')
        expected = curve.after(line.step)
        if logged is not None and not any(_is_logged_as(expected * scale, logged) for scale in scales):
            return _quote(line, logged, expected)
    return None


def _is_logged_as(rate: float, logged: float) -> bool:
    return math.isclose(rate, logged, rel_tol=_TOLERANCE, abs_tol=_LOG_RESOLUTION)


def _quote(line: LoggedStep, logged: float, expected: float) -> str:
    return f'At step {line.step}, the log has a learning rate of {logged:.3g}, where the flags give {expected:.3g}.'


def _rate_stuck_at_floor(resume: Resume) -> str | None:
    """Quote the first logged rate that is --min_lr too early. The end of a decay is meant to reach that rate."""
    curve = commanded_curve(resume)
    has_group_rates = any(resume.job[flag] is not None for flag in _GROUP_RATE_FLAGS)
    if curve is None or has_group_rates:
        return None
    for line in resume.steps:
        logged = line.number('learning_rate')
        if logged is None or line.step <= curve.warmup_end or abs(logged - curve.floor) > _LOG_RESOLUTION / 2:
            continue
        expected = curve.after(line.step)
        if not _is_logged_as(expected, logged):
            return f'{_quote(line, logged, expected)} The saved schedule has ended.'
    return None


def _only_the_log_can_tell(resume: Resume) -> bool:
    """Return whether the flags cannot show a change of the schedule, and nothing else explains a different rate."""
    job = resume.job
    # fp16 skips steps without moving the schedule, and a plugin may set the rate. With another batch size, the position
    # in the schedule, which is counted in samples, is no longer the step.
    if job['fp16'] or job['external_plugins'] or resume.changed(['global_batch_size']):
        return False
    # With --num_train_epochs, the number of steps also changes with the size of the dataset.
    return not resume.saved or stated_length(job.flags) is None


def _ignored_curve_flags(resume: Resume) -> list[str]:
    """Return the changed flags of the learning-rate schedule, unless they give the remaining steps the same rates."""
    job = resume.job
    changed = _named(job, resume.changed(_CURVE_FLAGS))
    if not changed:
        return []

    commanded = commanded_curve(resume)
    saved_length = stated_length(resume.saved)
    if commanded and saved_length and resume.step:
        return changed if _curves_differ(resume, commanded, saved_length, resume.step) else []

    # A length is unknown, so leave out the flags that are known to have no effect.
    harmless = {'global_batch_size'}
    if stated_length(job.flags) is None:
        harmless.add('train_iters')
    if job['lr_decay_style'] == 'constant':
        harmless.update(['min_lr', 'lr_decay_iters', *_LENGTH_FLAGS])
    if job['lr_decay_iters']:
        harmless.update(_LENGTH_FLAGS)
    return [flag for flag in changed if flag not in harmless]


def _named(job: JobFacts, flags: list[str]) -> list[str]:
    """Return the flags that the command can have named. A flag whose value is None was left out."""
    return [flag for flag in flags if job[flag] is not None]


def _curves_differ(resume: Resume, commanded: RateCurve, saved_length: int, resumed_step: int) -> bool:
    """Return whether the saved schedule gives any remaining step another rate than the command's schedule."""
    job = resume.job
    saved_flags = dict(resume.saved)
    saved_flags.update({flag: job[flag] for flag in _UNSAVED_FLAGS if job[flag] is not None})
    saved = RateCurve(saved_flags, saved_length)

    # The schedule counts samples, so a larger batch moves through the saved schedule in fewer steps.
    speed = (job['global_batch_size'] or 1) / (resume.saved.get('global_batch_size') or 1)
    remaining = range(resumed_step, commanded.length)
    stride = max(1, len(remaining) // _COMPARED_STEPS)
    for step in [*remaining[::stride], *remaining[-1:]]:
        used = saved.after(resumed_step + (step - resumed_step) * speed)
        if not math.isclose(used, commanded.after(step), rel_tol=1e-6):
            return True
    return False


def _ignored_optimizer_flags(resume: Resume) -> list[str]:
    """Return the changed flags of weight decay, of separate rates and of the optimizer that the job uses."""
    job = resume.job
    flags = ['weight_decay_incr_style']
    if job['weight_decay_incr_style'] in (None, 'constant'):
        flags.append('weight_decay')
    else:
        flags += ['start_weight_decay', 'end_weight_decay']

    optimizer = job['optimizer'] or 'adam'
    if optimizer == 'sgd':
        flags.append('sgd_momentum')
    else:  # Muon leaves the parameters that are not matrices to Adam.
        flags += ['adam_beta1', 'adam_beta2', 'adam_eps']
    if 'muon' in optimizer:
        flags += ['muon_momentum', 'muon_lr', 'muon_min_lr']
    flags += [flag for flag in rates_of_trained_parts(job) if flag != 'lr']
    return _named(job, resume.changed(flags))


def rates_of_trained_parts(job: JobFacts) -> dict[str, float]:
    """Return the flag and the value of each learning rate that a trained part of a multimodal model has."""
    rates: dict[str, float] = {}
    if not job.model.is_multimodal:
        return rates
    for frozen_flag, rate_flag in (('freeze_llm', 'lr'), ('freeze_vit', 'vit_lr'), ('freeze_aligner', 'aligner_lr')):
        if job[frozen_flag]:
            continue
        flag = rate_flag if job[rate_flag] is not None else 'lr'
        rates[flag] = job[flag]
    return rates
