"""Find the checkpoint to continue from, and the flags that load it."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from types import SimpleNamespace

from swift_guard.checkpoint import completion
from swift_guard.files import read_json
from swift_guard.log import logger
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


def newest_whole(output_dir: Path, versioned: bool, but: Container[Path] = ()) -> Path | None:
    for run in run_folders(output_dir, versioned):
        steps = (
            (completion.step_of(path), path) for path in run.glob('checkpoint-*') if path.is_dir() and path not in but
        )
        for _, checkpoint in sorted(((step, path) for step, path in steps if step is not None), reverse=True):
            if not (flaw := completion.flaw_as_a_whole(checkpoint)):
                return checkpoint
            logger.warning(f'Ignoring {checkpoint}: {flaw}.')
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
