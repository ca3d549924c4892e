"""Find a job's run folders, the checkpoint to resume from, and the flags that load it.

Upstream's layout, with the default `--add_version true`:

    OUTPUT_DIR/v0-DATE-TIME/checkpoint-100
    OUTPUT_DIR/v0-DATE-TIME/checkpoint-200
    OUTPUT_DIR/v1-DATE-TIME/checkpoint-100

Each `v...` folder is a run folder. With `--add_version false`, OUTPUT_DIR itself is the only run folder.
"""

import os
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.run import completion
from swift_guard.upstream import Arguments, Json

# The flags that can name a checkpoint. A LoRA job names its base model too, so the adapter's flags come first.
CHECKPOINT_FLAGS = ('mcore_adapter', 'adapters', 'mcore_model', 'model')

# Each flag that loads weights -> the format in which it loads them.
_FORMAT_OF_FLAG = {
    'mcore_model': completion.MCORE,
    'mcore_adapter': completion.MCORE,
    'mcore_ref_model': completion.MCORE,
    'mcore_ref_adapter': completion.MCORE,
    'model': completion.SAFETENSORS,
    'adapters': completion.SAFETENSORS,
    'ref_model': completion.SAFETENSORS,
    'ref_adapters': completion.SAFETENSORS,
}

# Patches add their checks to this list. Before an automatic resume, every rank calls each check with the checkpoint's
# folder. A check returns what is wrong with the checkpoint, or None.
checks: list[Callable[[Path], str | None]] = []


@contextmanager
def also_checking(check: Callable[[Path], str | None]) -> Iterator[None]:
    """Inside this block, make an automatic resume also skip the checkpoints in which `check` finds a problem."""
    checks.append(check)
    try:
        yield
    finally:
        checks.remove(check)


class Weights(NamedTuple):
    """A local folder from which a job loads weights."""

    flag: str  # The flag that names the folder, without dashes.
    folder: Path
    weight_format: str  # completion.MCORE or completion.SAFETENSORS.


def named_weights(args: Arguments) -> Iterator[Weights]:
    """Yield every local folder from which the job will load weights."""
    for flag, weight_format in _FORMAT_OF_FLAG.items():
        if flag == 'model' and args.mcore_model:  # Only the config is read from --model then.
            continue
        folders = getattr(args, flag, None) or []
        if isinstance(folders, str):
            folders = [folders]
        for folder in folders:
            if Path(folder).is_dir():
                yield Weights(flag, Path(folder).resolve(), weight_format)


def output_dir_of(args: Arguments) -> Path:
    """Return the job's `--output_dir`, before upstream adds a version folder to it."""
    output_dir = args.output_dir or f'megatron_output/{args.model_suffix}'  # Upstream's default.
    return Path(os.path.abspath(os.path.expanduser(output_dir)))


def run_folders(output_dir: Path, versioned: bool) -> list[Path]:
    """Return the run folders of an `--output_dir`, newest first. `versioned` is the value of `--add_version`."""
    if not versioned:
        return [output_dir]
    versions_and_folders = []
    for path in output_dir.glob('v*'):
        match = re.match(r'v(\d+)-', path.name)
        if match:
            versions_and_folders.append((int(match[1]), path))
    return [path for _, path in sorted(versions_and_folders, reverse=True)]


def checkpoints_in(run_folder: Path) -> list[Path]:
    """Return the run's checkpoints, complete or not, in no particular order. Merged LoRA copies are left out."""
    return list(run_folder.glob(f'{completion.FOLDER_PREFIX}*[0-9]'))


def has_checkpoints(run_folder: Path) -> bool:
    """Return whether the folder holds any checkpoint or merged LoRA copy, complete or not."""
    return any(run_folder.glob(f'{completion.FOLDER_PREFIX}*'))


def _checkpoints_newest_first(output_dir: Path, versioned: bool) -> Iterator[Path]:
    """Yield the checkpoints of the newest run from the highest step down, then those of the run before it."""
    for run_folder in run_folders(output_dir, versioned):
        by_step = {}
        for path in checkpoints_in(run_folder):
            step = completion.step_of(path)
            if step is not None and path.is_dir():
                by_step[step] = path
        for step in sorted(by_step, reverse=True):
            yield by_step[step]


def newest_complete(output_dir: Path, versioned: bool, exclude: Container[Path] = ()) -> Path | None:
    """Return the newest complete checkpoint that is not in `exclude`, or None if the job is to start at step 0.

    Raise if there is none, but a checkpoint with a damaged marker may hold progress that starting again would lose.
    """
    newest_damaged = None
    for checkpoint in _checkpoints_newest_first(output_dir, versioned):
        if checkpoint in exclude:
            continue
        problem = completion.why_not_resumable(checkpoint)
        if not problem:
            return checkpoint
        logger.warning(f'Ignoring {checkpoint}: {problem}.')

        # A power cut early in a save can leave an empty marker too, but then there is no tracker file to go with it.
        may_be_complete = problem == completion.DAMAGED_MARKER and (checkpoint / completion.TRACKER).is_file()
        if may_be_complete and newest_damaged is None:
            newest_damaged = checkpoint

    if newest_damaged:
        raise SwiftGuardError(
            f'Cannot resume from {newest_damaged}: {completion.DAMAGED_MARKER}, and there is no intact checkpoint '
            'before it. If you know that its save finished, delete that marker file and start the job again. To start '
            'at step 0 instead, choose an empty --output_dir.'
        )
    return None


def loading_flags(checkpoint: Path) -> Json:
    """Return the flags that make upstream resume from this checkpoint."""
    saved_flags = read_json(checkpoint / 'args.json') or {}
    is_full_training = saved_flags.get('tuner_type') == 'full'
    flags: Json = {'finetune': False}

    if completion.format_to_resume_from(checkpoint) == completion.MCORE:
        weights_flag = 'mcore_model' if is_full_training else 'mcore_adapter'
        flags[weights_flag] = str(checkpoint)
        # Load all that was saved. The command's own --no_load_* flags were meant for the weights that it began with.
        flags['no_load_optim'] = bool(saved_flags.get('no_save_optim'))
        flags['no_load_rng'] = bool(saved_flags.get('no_save_rng'))
    elif is_full_training:
        flags.update(model=str(checkpoint), mcore_model=None)
    else:
        flags.update(adapters=[str(checkpoint)], mcore_adapter=None)
    return flags


def describe_unsaved_state(args: Arguments | SimpleNamespace) -> str | None:
    """Name the state that this job's checkpoints do not save, or return None if they save everything."""
    lost = []
    if args.no_save_optim:
        lost.append("the optimizer's state (--no_save_optim true)")
    saves_only_safetensors = args.save_safetensors and args.no_save_optim
    if args.no_save_rng or saves_only_safetensors:
        lost.append('the random state, which dropout uses')
    if not lost:
        return None
    return ' and '.join(lost)
