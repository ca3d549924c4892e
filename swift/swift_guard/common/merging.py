"""Decide which saves of a LoRA job can do without the merged copy.

The patch `fewer-merges` acts on these rules. `plan` and the timeline use them too, so that the disk estimate and the
report's advice agree with what the patch does.
"""

from functools import cache
from pathlib import Path

from swift_guard import settings
from swift_guard.patching import Versions, user_code
from swift_guard.upstream import Arguments, Trainer, later_flag, mcore_bridge

SUFFIX = '-merged'  # Upstream appends this to the name of the checkpoint's folder.

_SAVES_ONE_FORMAT = Versions('ms-swift', below='4.2')  # These releases save either a merged copy or an adapter.
_ADAPTER_IS_SAVED_TOO = '_support_hf_grouped_lora'  # Later releases save both if the bridge has this attribute.


def is_last_save(trainer: Trainer) -> bool:
    """Return whether training ends after this step. The end of a stream and an early stop lower `train_iters`."""
    return trainer.state.iteration >= trainer.args.train_iters


def is_best_save(trainer: Trainer) -> bool:
    """Return whether this step's evaluation is the best so far. Only the last rank is sure to know."""
    return trainer.state.best_global_step == trainer.state.iteration


def obstacle(trainer: Trainer) -> str | None:
    """Return why this job has no merged copy that it could leave out, or None if it has."""
    return obstacle_in_flags(trainer.args) or _plugin_that_reads_merged_copies(plugins_in_a_save(trainer))


def obstacle_in_flags(args: Arguments) -> str | None:
    """Return the obstacles that the flags and the installed releases show, without a trainer."""
    if args.tuner_type == 'full':
        return 'this job does not train LoRA'
    if not args.save_safetensors or not args.merge_lora:
        return 'this job saves no merged copies'
    if args.tuner_type == 'lora_llm':
        return 'with --tuner_type lora_llm, the merged copy is the only one that has the trained weights'
    if args.lora_bias == 'all':
        return 'with --lora_bias all, the merged copy can have trained biases that the adapter lacks'
    if not _saves_adapter_beside_merged_copy(args):
        return 'with this ms-swift and this bridge, a job that merges saves no adapter in safetensors'
    return _plugin_that_reads_merged_copies(_plugins_in_on_save(args))


def _saves_adapter_beside_merged_copy(args: Arguments) -> bool:
    if _SAVES_ONE_FORMAT.match() or later_flag(args, 'bridge_backend') != 'mcore-bridge':
        return False
    return hasattr(mcore_bridge.bridge.gpt_bridge.GPTBridge, _ADAPTER_IS_SAVED_TOO)


def plugins_in_a_save(trainer: Trainer) -> list[str]:
    """Return the files of a user's code that runs in each save, or right after it."""
    files = _plugins_in_on_save(trainer.args)
    in_trainer = user_code.in_methods(trainer, ('save_checkpoint', '_rotate_checkpoints'))
    if in_trainer:
        files.append(in_trainer)
    return files


def _plugins_in_on_save(args: Arguments) -> list[str]:
    from swift.megatron.callbacks import megatron_callbacks_map

    files = []
    for name in args.callbacks:
        if name not in megatron_callbacks_map:  # Upstream reports an unknown name.
            continue
        on_save = getattr(megatron_callbacks_map[name], 'on_save', None)
        files += [file for file in user_code.files_of(on_save) if not user_code.is_known(file)]
    return files


def _plugin_that_reads_merged_copies(files: list[str]) -> str | None:
    for file in files:
        if _expects_merged_copies(file):
            return (
                f'{file} runs at each save and seems to use the {SUFFIX} folder. If that code can do without the '
                f'folder, write {settings.MERGE.name} in a comment in that file'
            )
    return None


@cache
def _expects_merged_copies(file: str) -> bool:
    """Return whether a plugin's source names the merged folder, and shows no knowledge of the setting."""
    try:
        source = Path(file).read_text(encoding='utf-8', errors='replace')
    except OSError:  # The code was not loaded from a file.
        return False
    return SUFFIX in source and settings.MERGE.name not in source
