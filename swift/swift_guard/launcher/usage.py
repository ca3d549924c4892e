"""Check a `megatron` command line before any rank starts.

The flags are read from upstream's source, as importing its argument classes takes as long as starting a rank.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.settings import did_you_mean

MAX_FLAG_LENGTH = 200
_COMMANDS = {
    'sft': ('MegatronSftArguments', 'supervised fine-tuning'),
    'pt': ('MegatronPretrainArguments', 'pre-training'),
    'rlhf': ('MegatronRLHFArguments', 'DPO, KTO, GRPO and other preference training'),
    'export': ('MegatronExportArguments', 'convert or merge a checkpoint'),
}
_SOURCES = ('megatron/arguments/*.py', 'arguments/base_args/*.py', 'ray_utils/arguments.py')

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


def _fields(name: str, classes: dict[str, ast.ClassDef]) -> Iterator[ast.AnnAssign]:
    for base in reversed(classes[name].bases):
        yield from _fields(ast.unparse(base), classes)
    yield from (statement for statement in classes[name].body if isinstance(statement, ast.AnnAssign))


def known_flags(command: str, package: Path) -> set[str]:
    """Without their dashes, and with underscores. `package` is upstream's folder."""
    modules = (ast.parse(path.read_bytes()) for pattern in _SOURCES for path in package.glob(pattern))
    classes = {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
    defaults = {ast.unparse(field.target): field.value for field in _fields(_COMMANDS[command][0], classes)}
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
    if 'ignore_args_error' in names:
        return []
    unknown = [name for name in names if name not in known and not any(flag.startswith(name) for flag in known)]
    # vLLM's flags resemble the trainer's, and few jobs mean them.
    flags = [f'--{flag}' for flag in sorted(known) if not flag.startswith('vllm_') or 'vllm' in ''.join(unknown)]
    return [f'There is no flag --{name}.{did_you_mean(f"--{name}", flags)}' for name in unknown[:20]]
