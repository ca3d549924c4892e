import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard.checkpoint import completion, job
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.patching.temporary import swapped

PATCH = Patch(
    'whole-checkpoints',
    fault='A checkpoint whose save was cut off looks finished. It can be loaded, and rotation deletes whole ones, '
    'or after a resume the best one, in its favour.',
    report='https://github.com/modelscope/ms-swift/issues/9188',
    retire_when='ms-swift marks a checkpoint as complete, and heeds the mark.',
)
_TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'
_FORMS = {
    **dict.fromkeys(('mcore_model', 'mcore_adapter', 'mcore_ref_model', 'mcore_ref_adapter'), completion.MCORE),
    **dict.fromkeys(('model', 'adapters', 'ref_model', 'ref_adapters'), completion.SAFETENSORS),
}


@PATCH.wraps(f'{_TRAINER}.save_checkpoint')
def mark_first_and_last(original: Callable[..., None], self: Any) -> None:
    """Upstream moves its link once every rank has written everything, in an async save too."""
    from swift.megatron.trainers import base

    if is_rank_zero():
        completion.begin(Path(self.args.output_dir, f'checkpoint-{self.state.iteration}'))
    best = {'step': self.state.best_global_step, 'metric': self.state.best_metric}
    facts = {'best': best, 'job': job.current}
    with swapped(base, update_last_checkpoint_symlink=partial(_finish, base.update_last_checkpoint_symlink, facts)):
        original(self)


def _finish(link: Callable[[str], Any], facts: dict[str, Any], folder: str) -> Any:
    completion.finish(Path(folder), **facts)
    return link(folder)


@PATCH.wraps(f'{_TRAINER}._sorted_checkpoints')
def rotate_whole_ones(original: Callable[..., list[str]], self: Any, output_dir: str) -> list[str]:
    """Upstream deletes from the front of this list."""
    whole = []
    for folder in original(self, output_dir):
        if (completion.marker(Path(folder)) or {}).get('complete') is False:
            for debris in (folder, f'{folder}-merged'):
                shutil.rmtree(debris, ignore_errors=True)
        elif not completion.flaw_as_a_whole(Path(folder)) or completion.marker(Path(folder)):
            whole.append(folder)
    return sorted(
        whole, key=lambda folder: folder in (self.state.last_model_checkpoint, self.state.best_model_checkpoint)
    )


@PATCH.wraps(f'{_TRAINER}._load_checkpoint')
def remember_the_best(original: Callable[..., None], self: Any) -> None:
    original(self)
    resumed = Path(self.args.output_dir, f'checkpoint-{self.state.iteration}')
    if self.state.iteration and (best := (completion.marker(resumed) or {}).get('best')):
        self.state.best_global_step, self.state.best_metric = best['step'], best['metric']


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def refuse_unfinished(original: Callable[..., None], self: Any) -> None:
    for flag, form in _FORMS.items():
        value = getattr(self, flag, None)
        if flag == 'model' and self.mcore_model:
            continue  # only its config is read
        for folder in [value] if isinstance(value, str) else value or ():
            if Path(folder).is_dir() and (flaw := completion.flaw(Path(folder).resolve(), form)):
                raise SwiftGuardError(
                    f'Cannot load --{flag} {folder}: {flaw}. Name a whole checkpoint, or let SWIFT_GUARD_RESUME=auto '
                    'find one. Load safetensors with --model or --adapters, and Megatron weights with --mcore_*. '
                    f'If you changed its weight files on purpose, delete its {completion.FILE_NAME}.'
                )
    original(self)
