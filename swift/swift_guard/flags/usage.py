"""Check a `megatron` command line before any rank starts.

The flags are read from upstream's source, as importing its argument classes takes as long as starting a rank.
"""

import ast
from collections.abc import Callable, Iterable, Iterator

from swift_guard.errors import SwiftGuardError
from swift_guard.patching import source
from swift_guard.settings import did_you_mean

MAX_FLAG_LENGTH = 200
_COMMANDS = {
    'sft': ('MegatronSftArguments', 'supervised fine-tuning'),
    'pt': ('MegatronPretrainArguments', 'pre-training'),
    'rlhf': ('MegatronRLHFArguments', 'DPO, KTO, GRPO and other preference training'),
    'export': ('MegatronExportArguments', 'convert or merge a checkpoint'),
}

_RESUME = (
    'To resume, pass --mcore_model CHECKPOINT (with LoRA, --mcore_adapter) and --finetune false, or set '
    'SWIFT_GUARD_RESUME=auto and repeat the command.'
)
# Flags that people bring from `swift sft`.
_ADVICE = {
    **dict.fromkeys(('resume_from_checkpoint', 'resume_only_model'), _RESUME),
    'gradient_accumulation_steps': 'Set --global_batch_size, the rows of a step over all ranks.',
    'deepspeed': 'Megatron shards the optimizer itself. See --use_distributed_optimizer and the parallel sizes.',
    'gradient_checkpointing': 'Use --recompute_granularity.',
    **{
        theirs: f'Here it is --{ours}.'
        for theirs, ours in {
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
        }.items()
    },
}

TEXT = '\n'.join(
    [
        'usage: NPROC_PER_NODE=8 megatron COMMAND [CONFIG.yaml] [--flag value ...]',
        '',
        'commands:',
        *(f'  {name:8}{purpose}' for name, (_, purpose) in _COMMANDS.items()),
        '',
        "`megatron COMMAND --help` lists a command's flags.",
    ]
)


def _fields(target: str) -> Iterator[ast.AnnAssign]:
    if not isinstance(found := source.find(target), ast.ClassDef):
        raise LookupError(target)
    for base in reversed(found.bases):
        yield from _fields(f'{vars(found)["module"]}:{ast.unparse(base)}')
    yield from (each for each in found.body if isinstance(each, ast.AnnAssign))


def known_flags(command: str) -> set[str]:
    """Without their dashes, and with underscores. Empty if the source does not tell them all."""
    try:
        fields = list(_fields(f'swift.megatron.arguments:{_COMMANDS[command][0]}'))
    except LookupError:
        return set()
    defaults = {ast.unparse(field.target): field.value for field in fields}
    negations = {f'no_{name}' for name, value in defaults.items() if getattr(value, 'value', None) is True}
    return {*defaults, *negations}


def expanded(words: list[str], read_config_file: Callable[[list[str]], None]) -> list[str]:
    """With a leading YAML or JSON file replaced by its flags. Its ENV block is set in this process."""
    import yaml

    flags = list(words)
    try:
        read_config_file(flags)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise SwiftGuardError(f'Cannot read {words[0]} as a mapping of flags to values: {error}') from None
    return flags


def flag_name(word: str) -> str | None:
    """None for what argparse takes as a value."""
    name = word.partition('=')[0]
    return name[2:].replace('-', '_') if name.startswith('--') and ' ' not in word else None


def mistakes(words: Iterable[str], known: set[str]) -> list[str]:
    """One sentence for each flag that neither is a known one nor abbreviates one."""
    names = [name[:MAX_FLAG_LENGTH] for name in filter(None, map(flag_name, words))]
    if 'ignore_args_error' in names or not known:
        return []
    unknown = [name for name in names if name not in known and not any(flag.startswith(name) for flag in known)]
    # vLLM's flags resemble the trainer's, and few jobs mean them.
    flags = [f'--{flag}' for flag in sorted(known) if not flag.startswith('vllm_') or 'vllm' in ''.join(unknown)]
    advice = {
        name: f' {_ADVICE[name]}' if name in _ADVICE else did_you_mean(f'--{name}', flags) for name in unknown[:20]
    }
    return [f'There is no flag --{name}.{text}' for name, text in advice.items()]
