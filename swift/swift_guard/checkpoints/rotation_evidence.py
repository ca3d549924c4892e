"""Show, from a run's files, that a save did not finish, or that rotation has lost the best checkpoint."""

import json
from pathlib import Path

from swift_guard import files
from swift_guard.audit.saved import SavedFolder
from swift_guard.checkpoints.resume_facts import Resume
from swift_guard.patching import Possibly
from swift_guard.run import completion, step_log

_MAX_LOG_BYTES = 32 << 20  # 32 MiB, which is about 100,000 logged steps


def why_unfinished(checkpoint: SavedFolder) -> str | None:
    """Return what shows that this checkpoint's save did not finish, or None.

    Unlike `completion.why_not_resumable`, this accepts a checkpoint from which the user has deleted one format.
    """
    if checkpoint.has(completion.FILE_NAME):
        if completion.is_unfinished(checkpoint.path):
            return 'its completion marker says that the save did not finish'
        return None

    # Upstream saves the mcore weights first, then the tracker file, then the safetensors, and then their config.
    has_config = _has_config(checkpoint)
    has_tracker = checkpoint.has(completion.TRACKER)
    if not has_tracker and not has_config and any(checkpoint.path.glob('iter_*')):
        return f'it has no {completion.TRACKER}'
    has_mcore_weights = any(checkpoint.path.glob('iter_*/*.distcp'))
    if has_tracker and has_mcore_weights and completion.why_not_loadable(checkpoint.path, completion.MCORE):
        return 'its Megatron weights have no metadata'
    if has_tracker and not has_config and checkpoint.flags.get('save_safetensors') and not _is_export(checkpoint):
        merged_copy = SavedFolder(Path(f'{checkpoint.path}-merged'))  # Some LoRA jobs save only this.
        if not _has_config(merged_copy):
            return 'it has no config, which is written after the safetensors'
    return None


def _has_config(folder: SavedFolder) -> bool:
    return folder.has('config.json') or folder.has('adapter_config.json')


def _is_export(folder: SavedFolder) -> bool:
    """Return whether `--to_mcore` wrote the folder. Such an export has no safetensors, whatever its flags say."""
    return bool(folder.flags.get('to_mcore'))


def of_lost_best_checkpoint(resume: Resume) -> str | Possibly | None:
    """Return the evidence that the best checkpoint is from before the resume, so that rotation does not protect it."""
    job = resume.job
    if not resume.is_in_same_folder or not job['save_total_limit'] or not resume.step:
        return None

    folder = job.outputs.folder
    if folder is None:
        if not (job['val_dataset'] or job['cached_val_dataset'] or job['split_dataset_ratio']):
            return None
        return Possibly(
            f'The job resumes {resume.name} in the same folder, with --save_total_limit {job["save_total_limit"]}. '
            'This applies if no later checkpoint is better than the best one so far.'
        )

    metric = f'eval_{job["metric_for_best_model"]}'
    scores = _scores_of_checkpoints(resume, folder, metric)
    if not scores:
        return None
    choose = max if job['greater_is_better'] else min
    best_step = choose(sorted(scores, reverse=True), key=scores.__getitem__)  # Of equal scores, the later one wins.
    if best_step > resume.step:
        return None

    evidence = f'The job resumes {resume.name}, and the best {metric} is {scores[best_step]:.4g}, at step {best_step}.'
    if not completion.folder_of(folder, best_step).exists():
        return f'{evidence} That checkpoint is gone.'
    return evidence if job.had_on('whole-checkpoints') else None


def _scores_of_checkpoints(resume: Resume, folder: Path, metric: str) -> dict[int, float]:
    """Return the metric at each step that was both evaluated and saved."""
    path = folder / step_log.FILE_NAME
    if not path.is_file() or path.stat().st_size > _MAX_LOG_BYTES:
        return {}
    # With --save_strategy epoch, every evaluation is at a save.
    save_steps = 1 if resume.job['save_strategy'] == 'epoch' else resume.job['save_steps']

    scores = {}
    key = json.dumps(metric).encode()
    for text in files.sample(path, [0], path.stat().st_size).splitlines():
        line = _parse(text) if key in text else None
        if line is None:
            continue
        score = line.number(metric)
        is_saved = line.step == line.planned_steps or (save_steps and line.step % save_steps == 0)
        if score is not None and is_saved:
            scores[line.step] = score
    return scores


def _parse(text: bytes) -> step_log.LoggedStep | None:
    """Return a line of the log with its step, or None if the line is damaged or belongs to no step."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return step_log.as_step(line) if isinstance(line, dict) else None
