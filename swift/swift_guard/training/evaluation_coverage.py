"""Work out which validation samples unpatched ms-swift scores in a job, from the job's flags and its log."""

from typing import NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.run import job_datasets
from swift_guard.upstream import ROLLOUT_METHODS


class WrongCoverage(NamedTuple):
    evidence: str
    varies: bool  # whether the job's evaluations score different samples


def of(job: JobFacts) -> WrongCoverage | None:
    """Describe what the job's evaluations score. Return None if they score the right samples."""
    if not job_datasets.has_validation(job.flags) or job['rlhf_type'] in ROLLOUT_METHODS or job.is_export:
        return None
    batch_size = job['global_batch_size']
    requested = max(0, job['eval_iters'] or 0) * batch_size  # 0 stands for the entire validation set
    size = job_datasets.size(job.flags, 'val_dataset', job.outputs.folder)
    if size is None:
        return _of_unknown_size(job, requested)

    # The sampler drops the samples that do not fill one micro-batch on every rank, and then starts again.
    cycle = size - size % (job['micro_batch_size'] * job.dp)
    if cycle == 0:
        return WrongCoverage(f'The validation set has {size} samples, which is too few to be evaluated.', varies=False)
    scored = requested or max(1, cycle // batch_size) * batch_size
    evidence = f'The validation set has {size} samples, and unpatched ms-swift scores {scored} per evaluation.'

    if scored % cycle and not _evaluates_once(job):
        return WrongCoverage(evidence, varies=True)
    scores_all_equally = scored % cycle == 0 and cycle == size
    scores_what_was_asked = 0 < requested <= cycle
    if scores_all_equally or scores_what_was_asked:
        return None
    return WrongCoverage(evidence, varies=False)


def _of_unknown_size(job: JobFacts, requested: int) -> WrongCoverage | None:
    varies = not _evaluates_once(job)
    if requested and varies:
        return WrongCoverage(
            f'The job has --eval_iters {job["eval_iters"]}. It is affected unless the validation set has exactly '
            f'{requested} samples.',
            varies,
        )
    if requested or job['global_batch_size'] == 1:
        return None
    return WrongCoverage(
        'The job has a validation set. It is affected unless the size of that set is a multiple of '
        f'{job["global_batch_size"]}.',
        varies,
    )


def _evaluates_once(job: JobFacts) -> bool:
    """Return whether the job's only evaluation is the one after its last step."""
    if job['save_strategy'] == 'epoch':
        return job['num_train_epochs'] == 1
    planned_steps = job['train_iters']
    if job['num_train_epochs']:  # Upstream derives the number of steps only after it has saved args.json.
        logged = job.outputs.last_steps
        planned_steps = logged[-1].planned_steps if logged else None
    if not job['eval_steps']:
        return job['eval_steps'] == 0
    return planned_steps is not None and planned_steps <= job['eval_steps']
