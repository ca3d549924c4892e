"""The usage text of the `megatron` command, and the search for unknown flags on its command line.

The valid flags are read from upstream's source text, because importing its argument classes takes as long as starting
a rank. A flag's name is written here as in those classes: without its leading dashes, and with underscores.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.patching import source
from swift_guard.settings import did_you_mean

MAX_FLAG_LENGTH = 200  # characters. A longer name is cut before it is compared or printed.
_MAX_REPORTED_FLAGS = 20


class _Command(NamedTuple):
    arguments_class: str  # in swift.megatron.arguments
    purpose: str


_COMMANDS = {
    'sft': _Command('MegatronSftArguments', 'supervised fine-tuning'),
    'pt': _Command('MegatronPretrainArguments', 'pre-training'),
    'rlhf': _Command('MegatronRLHFArguments', 'DPO, KTO, GRPO and other preference training'),
    'export': _Command('MegatronExportArguments', 'convert or merge a checkpoint'),
}

TEXT = '\n'.join(
    [
        'usage: NPROC_PER_NODE=8 megatron COMMAND [CONFIG.yaml] [--flag value ...]',
        '',
        'commands:',
        *(f'  {name:8}{command.purpose}' for name, command in _COMMANDS.items()),
        '',
        "`megatron COMMAND --help` lists a command's flags.",
    ]
)

# People often copy flags from a `swift sft` command. These flags have another name in the `megatron` command.
_MEGATRON_NAMES = {
    'learning_rate': 'lr',
    'per_device_train_batch_size': 'micro_batch_size',
    'per_device_eval_batch_size': 'micro_batch_size',
    'max_steps': 'train_iters',
    'max_epochs': 'num_train_epochs',
    'warmup_ratio': 'lr_warmup_fraction',
    'warmup_steps': 'lr_warmup_iters',
    'lr_scheduler_type': 'lr_decay_style',
    'max_grad_norm': 'clip_grad',
    'adam_epsilon': 'adam_eps',
    'save_only_model': 'no_save_optim',
    'train_type': 'tuner_type',
}
_HOW_TO_RESUME = (
    'To resume, pass --mcore_model CHECKPOINT (with LoRA, --mcore_adapter) and --finetune false, or set '
    'SWIFT_GUARD_RESUME=auto and repeat the command.'
)
# These flags of `swift sft` have no direct equivalent.
_ADVICE = {
    'resume_from_checkpoint': _HOW_TO_RESUME,
    'resume_only_model': _HOW_TO_RESUME,
    'gradient_accumulation_steps': 'Set --global_batch_size, which is the number of samples per step over all ranks.',
    'deepspeed': 'Megatron shards the optimizer itself. See --use_distributed_optimizer and the parallel sizes.',
    'gradient_checkpointing': 'Use --recompute_granularity instead.',
}


def _dataclass_fields(target: str) -> Iterator[ast.AnnAssign]:
    """Yield the fields of the dataclass `module:Class`, with each field after those that it overrides.

    Raise LookupError if the source of the class or of one of its bases cannot be found.
    """
    definition = source.find(target)
    if not isinstance(definition, ast.ClassDef):
        raise LookupError(target)
    module = vars(definition)['module']  # `source.find` adds this attribute: the module that defines the class
    for base in reversed(definition.bases):
        yield from _dataclass_fields(f'{module}:{ast.unparse(base)}')
    for statement in definition.body:
        if isinstance(statement, ast.AnnAssign):
            yield statement


def known_flags(command: str) -> set[str]:
    """Return the names of a command's flags, or an empty set if they cannot all be read from upstream's source."""
    try:
        fields = list(_dataclass_fields(f'swift.megatron.arguments:{_COMMANDS[command].arguments_class}'))
    except LookupError:
        return set()
    defaults = {ast.unparse(field.target): field.value for field in fields}
    flags = set(defaults)
    for name, default in defaults.items():
        # transformers' parser adds --no_NAME for each flag whose default is True.
        if getattr(default, 'value', None) is True:
            flags.add(f'no_{name}')
    return flags


def expand_config_file(words: list[str], read_config_file: Callable[[list[str]], None]) -> list[str]:
    """Return the words, with a leading YAML or JSON file replaced by the flags in that file.

    `read_config_file` is upstream's `parse_yaml_args`. It also sets the variables of the file's ENV block in this
    process.
    """
    import yaml

    result = list(words)
    try:
        read_config_file(result)  # changes the list in place
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise SwiftGuardError(
            f'Cannot read {words[0]}: {error}. Check that the file exists and that it maps flag names to values.'
        ) from None
    return result


def flag_name(word: str) -> str | None:
    """Return the name of the flag in a word such as `--lr` or `--lr=1`, or None if argparse takes it as a value."""
    if not word.startswith('--') or ' ' in word:
        return None
    flag = word.partition('=')[0]
    return flag.removeprefix('--').replace('-', '_')


def flag_names(words: Iterable[str]) -> list[str]:
    """Return the names of all flags among these words."""
    return [name for name in map(flag_name, words) if name]


def _is_accepted(name: str, known: set[str]) -> bool:
    """Return whether the name is a known flag or the beginning of one, which argparse takes as an abbreviation."""
    return name in known or any(flag.startswith(name) for flag in known)


def _flags_to_suggest(unknown: list[str], known: set[str]) -> list[str]:
    """Return the flags, with their dashes, among which the nearest match for an unknown name is looked for."""
    flags = sorted(known)
    # vLLM's flags resemble the trainer's flags, but few jobs use them. So suggest them only if the user typed "vllm".
    if 'vllm' not in ''.join(unknown):
        flags = [flag for flag in flags if not flag.startswith('vllm_')]
    return [f'--{flag}' for flag in flags]


def _describe_unknown_flag(name: str, candidates: list[str]) -> str:
    problem = f'There is no flag --{name}.'
    if name in _MEGATRON_NAMES:
        return f'{problem} Use --{_MEGATRON_NAMES[name]} instead.'
    if name in _ADVICE:
        return f'{problem} {_ADVICE[name]}'
    return problem + did_you_mean(f'--{name}', candidates)


def describe_unknown_flags(words: Iterable[str], known: set[str]) -> list[str]:
    """Return one message for each unknown flag among the words.

    Nothing is reported if `known` is empty, or if --ignore_args_error tells upstream to allow unknown flags.
    """
    names = [name[:MAX_FLAG_LENGTH] for name in flag_names(words)]
    if 'ignore_args_error' in names or not known:
        return []
    unknown = [name for name in names if not _is_accepted(name, known)]
    candidates = _flags_to_suggest(unknown, known)
    without_repeats = dict.fromkeys(unknown[:_MAX_REPORTED_FLAGS])
    return [_describe_unknown_flag(name, candidates) for name in without_repeats]
