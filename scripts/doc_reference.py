"""Render the manual's lists of settings, commands, flags and remedies. Each function returns lines of Markdown."""

import argparse
from collections.abc import Iterable

from scripts.doc_sections import code_list, table
from swift_guard import settings
from swift_guard.checkpoints import changeable
from swift_guard.cli.main import build_parser
from swift_guard.flags import effects, ledger
from swift_guard.run.remedies import ON_AN_NPU, REMEDIES


def settings_table() -> list[str]:
    """Render the table of SWIFT_GUARD_* variables."""
    rows = []
    for setting in settings.ALL:
        default = f'`{setting.default}`' if setting.default else 'empty'
        rows.append([f'`{setting.name}`', setting.accepts, default, setting.meaning])
    return [
        *table(['Variable', 'Values', 'Default', 'Meaning'], rows),
        '',
        f'A value may have at most {settings.MAX_VALUE_LENGTH:,} characters.',
    ]


def commands() -> list[str]:
    """Render each subcommand of `swift-guard` with its usage and its options."""
    lines = []
    for name, parser in _subcommand_parsers().items():
        # argparse wraps the usage to the width of the terminal, and the page must not depend on that.
        usage = ' '.join(parser.format_usage().removeprefix('usage:').split())
        description = ' '.join((parser.description or '').split())
        lines += [f'### swift-guard {name}', '', description, '', '```text', usage, '```', '']
        lines += [*_options_table(parser), '']
    return lines[:-1]


def _subcommand_parsers() -> dict[str, argparse.ArgumentParser]:
    """Return the parser of each subcommand."""
    parser = build_parser()
    # argparse has no public way to list a parser's arguments.
    (subcommands,) = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return subcommands.choices


def _options_table(parser: argparse.ArgumentParser) -> list[str]:
    """Render the arguments of one subcommand that have a help text, except --help."""
    rows = []
    for action in parser._actions:
        if action.dest == 'help' or action.help in (None, argparse.SUPPRESS):
            continue
        placeholder = action.metavar or action.dest.upper()
        if not action.option_strings:
            spellings = [placeholder]
        elif action.nargs == 0:
            spellings = action.option_strings
        else:
            spellings = [f'{option} {placeholder}' for option in action.option_strings]
        meaning = action.help % vars(action)  # as argparse fills in %(default)s
        rows.append([code_list(spellings), meaning[0].upper() + meaning[1:]])
    return table(['Argument', 'Meaning'], rows)


def resume_changes_table() -> list[str]:
    """Render the flags and settings that may differ when a job resumes automatically."""
    rows = [[kind, _flag_list(names)] for kind, names in changeable.FLAGS.items()]
    rows.append(['Settings', code_list(setting.name for setting in changeable.SETTINGS)])
    return table(['Kind', 'Names'], rows)


def remedies() -> list[str]:
    """Render a heading and the remedy for each known error message."""
    npu_names = [[f'`{on_gpu}`', f'`{on_npu}`'] for on_gpu, on_npu in ON_AN_NPU.items()]
    lines = table(['Where a remedy says', 'On an NPU, use'], npu_names)
    for message, (_pattern, advice) in REMEDIES.items():
        lines += ['', f'### {message}', '', advice]
    return lines


def flags_page() -> list[str]:
    """Render flags.md: which of ms-swift's flags have no effect, and what is known about every other flag."""
    lines = [
        '# Flags',
        '',
        'ms-swift accepts some flags that have no effect on a Megatron job. If your command sets one to a value',
        'other than its default, swift-guard warns when the job starts, and so does `swift-guard plan`.',
        '',
        'This page covers `megatron sft`, `pt` and `rlhf` in SFT, pre-training, DPO, KTO and reward modelling.',
        'GRPO and GKD jobs are checked against the first table only.',
        '',
        '- [Ignored by every method](#ignored-by-every-method)',
        '- [Ignored in some jobs](#ignored-in-some-jobs)',
        '- [Every flag](#every-flag)',
        '',
        '## Ignored by every method',
        '',
        *_rules_table(effects.IGNORED_BY_ALL),
        '',
        '## Ignored in some jobs',
        '',
        *_rules_table(effects.CONDITIONS),
        '',
        '## Every flag',
    ]
    for kind, names in ledger.KINDS.items():
        lines += ['', f'### {kind}', '', _flag_list(sorted(names))]
    return lines


def _rules_table(rules: Iterable[effects.Rule]) -> list[str]:
    rows = [[_flag_list(sorted(rule.flags)), rule.why] for rule in rules]
    return table(['Flags', 'Each flag has no effect because'], rows)


def _flag_list(names: Iterable[str]) -> str:
    return code_list(f'--{name}' for name in names)
