"""Find the checkpoint to continue from, and the flags that load it."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from types import SimpleNamespace

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.run import completion
from swift_guard.upstream import Arguments, Json

_FORMS = {
    **dict.fromkeys(('mcore_model', 'mcore_adapter', 'mcore_ref_model', 'mcore_ref_adapter'), completion.MCORE),
    **dict.fromkeys(('model', 'adapters', 'ref_model', 'ref_adapters'), completion.SAFETENSORS),
}

# Each is run by every rank on the checkpoint that is about to be resumed, and says what is wrong with it.
checks: list[Callable[[Path], str | None]] = []


def named_weights(args: Arguments) -> Iterator[tuple[str, Path, str]]:
    """The flag, folder and form of all weights that the job will load."""
    for flag, form in _FORMS.items():
        value = None if flag == 'model' and args.mcore_model else getattr(args, flag, None)  # only its config is read
        for folder in [value] if isinstance(value, str) else value or ():
            if Path(folder).is_dir():
                yield flag, Path(folder).resolve(), form


def output_dir_of(args: Arguments) -> Path:
    """Return the job's `--output_dir`, before upstream adds a version folder to it."""
    return Path(os.path.abspath(os.path.expanduser(args.output_dir or f'megatron_output/{args.model_suffix}')))


def run_folders(output_dir: Path, versioned: bool) -> list[Path]:
    """Newest first. Upstream names them v0-DATE-TIME, v1-DATE-TIME and so on."""
    if not versioned:
        return [output_dir]
    numbered = ((int(match[1]), path) for path in output_dir.glob('v*') if (match := re.match(r'v(\d+)-', path.name)))
    return [path for _, path in sorted(numbered, reverse=True)]


def _checkpoints_newest_first(output_dir: Path, versioned: bool) -> Iterator[Path]:
    for run in run_folders(output_dir, versioned):
        by_step = {}
        for path in run.glob('checkpoint-*'):
            step = completion.step_of(path)
            if step is not None and path.is_dir():
                by_step[step] = path
        for step in sorted(by_step, reverse=True):
            yield by_step[step]


def newest_whole(output_dir: Path, versioned: bool, but: Container[Path] = ()) -> Path | None:
    """Return the newest complete checkpoint that is not in `but`, or None if the job is to start at step 0."""
    damaged = None
    for checkpoint in _checkpoints_newest_first(output_dir, versioned):
        if checkpoint in but:
            continue
        flaw = completion.flaw_as_a_whole(checkpoint)
        if not flaw:
            return checkpoint
        logger.warning(f'Ignoring {checkpoint}: {flaw}.')
        # A power cut early in a save can leave an empty marker too, but then there is no tracker file to go with it.
        if flaw == completion.DAMAGED_MARKER and (checkpoint / completion.TRACKER).is_file():
            damaged = damaged or checkpoint
    if damaged:
        raise SwiftGuardError(
            f'Cannot resume from {damaged}: {completion.DAMAGED_MARKER}, and there is no intact checkpoint before it. '
            'If you know that its save finished, delete the marker. To start at step 0, move the run away.'
        )
    return None


def loading_flags(checkpoint: Path) -> Json:
    saved = read_json(checkpoint / 'args.json') or {}
    flags: Json = {'finetune': False}
    full = saved.get('tuner_type') == 'full'
    if completion.saved_form(checkpoint) == completion.MCORE:
        flags['mcore_model' if full else 'mcore_adapter'] = str(checkpoint)
        # The command's own values were meant for the weights that it began with.
        flags.update(no_load_optim=bool(saved.get('no_save_optim')), no_load_rng=bool(saved.get('no_save_rng')))
    elif full:
        flags.update(model=str(checkpoint), mcore_model=None)
    else:
        flags.update(adapters=[str(checkpoint)], mcore_adapter=None)
    return flags


def what_is_lost(args: Arguments | SimpleNamespace) -> str | None:
    only_safetensors = args.save_safetensors and args.no_save_optim
    lost = ["the optimizer's state (--no_save_optim true)"] if args.no_save_optim else []
    lost += ['the random state, which dropout uses'] if args.no_save_rng or only_safetensors else []
    return ' and '.join(lost) or None
