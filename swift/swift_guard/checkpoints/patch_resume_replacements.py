"""resume-replacements: after a resume, replace the samples that fail to encode as the uninterrupted run does.

Upstream: `LazyLLMDataset.__getitem__` replaces a sample that fails to encode with the next one from a shuffled list.
Multimodal models are encoded lazily by default.

Problem: no checkpoint holds the position in that list. A resumed run starts the list again, so it trains a second time
on the first replacements, and differs from the uninterrupted run.

Fix: save the indices of the failed samples with the checkpoint, and restore the position from them (replacements.py).
A first launch trains on the same samples as without the patch. SWIFT_GUARD_RESUME=auto has its own rule for
replacements, so this patch leaves such a job alone.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints.replacements import Replacements
from swift_guard.checkpoints.resume_facts import resume_of
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.files import read_json, write_json
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events
from swift_guard.run import completion, record
from swift_guard.upstream import ROLLOUT_METHODS, TRAINER, Arguments, Dataset, Original, T, Trainer, mpu

_DATASET = 'swift.dataset.utils:LazyLLMDataset'
_SAMPLER = 'swift.megatron.trainers.batch_sampler:MegatronPretrainingRandomSampler'

PATCH = Patch(
    group='results',
    fault='After a resume, lazily encoded samples that fail get other replacements than in the uninterrupted run.',
    retire_when='ms-swift saves the position in its list of replacements.',
    changes_numbers='Which samples replace the failed ones after a resume.',
    fault_in={_DATASET: '__getitem__'},
    swaps={_DATASET: '_idx'},
    needs={_DATASET: '_idx_list', _SAMPLER: 'consumed_samples micro_batch_times_data_parallel_size'},
)

FILE_NAME = 'swift_guard_failed_samples.json'
FORMAT_VERSION = 1
_MAX_FILE_BYTES = 1 << 30  # 1 GiB, which is about 100 million indices


def _is_replayable(args: Arguments) -> bool:
    """Return whether the job encodes lazily, and reads each sample through one data loader per rank."""
    has_several_loaders = args.virtual_pipeline_model_parallel_size or args.rlhf_type in ROLLOUT_METHODS
    return bool(args.lazy_tokenize) and not args.streaming and not has_several_loaders


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def track_training_set(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: Any) -> T:
    """Start to record the training set's failed samples. In a resumed run, also restore the positions."""
    args = self.args
    is_training_sampler = type(batch_sampler).__name__ == 'MegatronPretrainingRandomSampler'
    is_tracked = is_training_sampler and hasattr(dataset, '_idx_list') and _is_replayable(args)
    if is_tracked and not run_state.peek(dataset).resumes_automatically:
        replacements = Replacements(
            dataset, args.dataloader_num_workers, workers_persist=args.dataloader_persistent_workers
        )
        run_state.of(dataset).replacements = replacements
        run_state.of(self).replacements = replacements
        failed_samples = _saved_failures(args, len(dataset)) if batch_sampler.consumed_samples else []
        if failed_samples:
            replacements.resume(dataset, batch_sampler, failed_samples)
    return original(self, dataset, batch_sampler)


def _saved_failures(args: Arguments, dataset_length: int) -> list[int]:
    """Return the failed samples in the checkpoint that the job resumes from, unless the dataset has changed."""
    for folder in [args.mcore_adapter, *args.adapters, args.mcore_model, args.model_dir]:
        if folder:
            saved = read_json(Path(folder, FILE_NAME), _MAX_FILE_BYTES) or {}
            if saved.get('format_version') != FORMAT_VERSION or saved.get('samples') != dataset_length:
                return []
            return saved.get('failed', [])
    return []


@PATCH.wraps(f'{_DATASET}.__getitem__')
def note_failed_samples(original: Original[T], self: Dataset, idx: int | str) -> T:
    replacements = run_state.peek(self).replacements
    if replacements is None or isinstance(idx, str):  # A string index asks for a column, and not for a sample.
        return original(self, idx)
    if len(self) != replacements.dataset_length:  # A plugin has changed the dataset.
        return original(self, idx)
    return replacements.fetch(partial(original, self, idx), self, idx)


@PATCH.wraps(f'{_SAMPLER}.__iter__')
def note_new_pass(original: Original[Iterator[list[int]]], self: Any) -> Iterator[list[int]]:
    # This is a generator, because a data loader also creates iterators that it never uses.
    if hasattr(self.dataset, '_idx_list'):
        replacements = run_state.peek(self.dataset).replacements
        if replacements:
            replacements.start_pass()
    yield from original(self)


@PATCH.acts(events.SAVE.before)
def save_failed_samples(call: events.TrainerCall) -> None:
    """Write the failed samples of all data-parallel ranks into the checkpoint, if there are any."""
    trainer = call.trainer
    if not _is_replayable(trainer.args):
        return
    replacements = run_state.of(trainer).replacements
    own_failures = replacements.failed_samples() if replacements else []
    failed = set().union(*all_gather_objects(own_failures, mpu.get_data_parallel_group()))
    if failed and replacements and is_rank_zero():
        folder = completion.folder_of(trainer.args.output_dir, trainer.state.iteration)
        folder.mkdir(parents=True, exist_ok=True)
        content = {'format_version': FORMAT_VERSION, 'samples': replacements.dataset_length, 'failed': sorted(failed)}
        write_json(folder / FILE_NAME, content)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume by hand with `--lazy_tokenize true` or a multimodal model, and samples that fail to encode',
        consequence='The resumed run replaces those samples with others than the uninterrupted run, and trains on some '
        'replacements twice.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        advice='An exact resume needs a checkpoint that was saved with the patch on, and no virtual pipeline stages.',
        corrects="which samples replace the failed ones after this job's resume",
    )
)
def other_replacements_after_resume(job: JobFacts) -> str | Possibly | None:
    # With --strict true, a sample that fails stops the job. GRPO and GKD do not encode through this dataset.
    if not job['lazy_tokenize'] or job['strict'] or job['rlhf_type'] in ROLLOUT_METHODS:
        return None
    if job.had_on('auto-resume') and job.setting(settings.RESUME.name) == 'auto':
        return None
    has_virtual_stages = bool(job['virtual_pipeline_model_parallel_size'])
    if has_virtual_stages and job.had_on(PATCH.name):  # The patch must not be said to correct this job.
        return None
    resume = resume_of(job)
    if resume is None:
        return None

    evidence = f'The job resumes {resume.name}, and encodes its samples lazily.'
    if resume.source.has(FILE_NAME):
        return f"{evidence} The checkpoint's {FILE_NAME} lists samples that have failed."
    marker = completion.marker(resume.source.path) or {}
    saved_with = marker.get(record.MARKER_KEY, {}).get('patches', ())
    if PATCH.name in saved_with and not has_virtual_stages:  # That launch would have written the file.
        return None
    return Possibly(f'{evidence} This applies if samples fail, for example because they are longer than --max_length.')
