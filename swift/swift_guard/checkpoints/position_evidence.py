"""Show, from a job's files, that its resume continues at another place in the data than the uninterrupted run."""

import re
from pathlib import Path

from swift_guard import files
from swift_guard.checkpoints.resume_facts import Resume
from swift_guard.patching import Possibly
from swift_guard.run import completion, step_log
from swift_guard.upstream import ROLLOUT_METHODS

# Upstream ends its log with statistics of the training set, which include the number of samples.
_DATASET_SIZE = re.compile(rb'"train_dataset": "[^"]*\bsize=(\d{1,12})"')


def restarts_at_step_zero(resume: Resume) -> bool:
    """Return whether upstream loses the step, because it loads an mcore base model after an adapter's safetensors."""
    job = resume.job
    return job.is_lora and bool(job['mcore_model']) and not job['mcore_adapter']


def have_same_file_names(saved_datasets: list[str], datasets: list[str]) -> bool:
    """Compare two values of --dataset by their file names, because the same files may be mounted in another place."""
    return [Path(name).name for name in saved_datasets] == [Path(name).name for name in datasets]


def of_restarted_stream(resume: Resume) -> str | None:
    """Return the evidence that the job reads the stream again on which its checkpoint has trained."""
    job = resume.job
    if not job['streaming']:
        return None
    evidence = f'The job resumes {resume.name} with --streaming true'
    if 'dataset' not in resume.saved:
        return f'{evidence}. This applies unless --dataset has changed, which the files no longer show.'
    if have_same_file_names(resume.saved['dataset'], job['dataset']):
        return f'{evidence}, on the same --dataset.'
    return None


def of_lost_sample_count(resume: Resume) -> str | Possibly | None:
    """Return the evidence that a resume from safetensors finds no common.pt, which holds the count of samples."""
    source = resume.source
    if resume.is_from_mcore or resume.job['streaming'] or not source.has(completion.TRACKER):
        return None
    if any(source.path.glob('iter_*/common.pt')):
        return None
    evidence = f'The job resumes {resume.name} from safetensors, and that checkpoint has no iter_*/common.pt.'
    if resume.job.outputs.folder is None or any(source.path.glob('iter_*')):
        return evidence
    return Possibly(f'{evidence} This applies unless that folder was deleted only after the resume.')


def of_skipped_leftover(resume: Resume) -> str | Possibly | None:
    """Return the evidence that the job resumes at the end of an epoch whose leftover samples fill a micro-batch."""
    job = resume.job
    if job.dp == 1 or job['streaming'] or job['rlhf_type'] in ROLLOUT_METHODS or not resume.step:
        return None
    if job['data_sharding'] and job['train_dataloader_shuffle'] and not job['group_by_length']:
        return None  # Each rank then has a share of the same size, and nothing is left over.

    samples_per_round = job['micro_batch_size'] * job.dp
    size = _dataset_size(resume)
    if size is None:
        if job['save_strategy'] != 'epoch' or not _fills_a_micro_batch(resume, samples_per_round - 1):
            return None
        return Possibly(
            f'The job resumes {resume.name} with DP {job.dp} and --save_strategy epoch. This applies if an epoch ends '
            "with that step, and its leftover samples fill one rank's micro-batch."
        )

    leftover = size % samples_per_round
    samples_per_epoch = size - leftover
    consumed = resume.step * resume.saved.get('global_batch_size', job['global_batch_size'])
    if samples_per_epoch <= samples_per_round or consumed % samples_per_epoch:
        return None
    if not _fills_a_micro_batch(resume, leftover):
        return None
    return f'The job resumes {resume.name}, which ends an epoch that leaves {leftover} of {size:,} samples over.'


def _fills_a_micro_batch(resume: Resume, leftover: int) -> bool:
    """Return whether the first rank gets a full micro-batch when these samples are assigned to the ranks in turn."""
    job = resume.job
    micro_batch_size = job['micro_batch_size']
    if not job['group_by_length']:  # The sampler first cuts the dataset to a multiple of the micro batch size.
        leftover -= leftover % micro_batch_size
    return leftover > (micro_batch_size - 1) * job.dp


def _dataset_size(resume: Resume) -> int | None:
    """Return the number of training samples, from the job's log or from the log of the run that it resumes."""
    for folder in (resume.log.folder, resume.source.path.parent):
        if folder is None or not (folder / step_log.FILE_NAME).is_file():
            continue
        path = folder / step_log.FILE_NAME
        start = max(0, path.stat().st_size - step_log.SAMPLE_BYTES)
        sizes = _DATASET_SIZE.findall(files.sample(path, [start], step_log.SAMPLE_BYTES))
        if sizes:
            return int(sizes[-1])
    return None
