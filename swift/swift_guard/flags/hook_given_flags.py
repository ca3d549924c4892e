"""given-flags: record which flags the user gave, for the patches that need to know.

Upstream: `SwiftPipeline._parse_args` turns the command line into a dataclass, and the dataclass's `__post_init__` then
replaces many of its values.

Problem: after that, a value that the user gave cannot be told from a default or from a value that upstream derived.
`ignored-flags`, `lora-flags` and `resume-schedule` must tell them apart.

Fix: record the flags in common/given.py, before `__post_init__` runs. This hook changes nothing in the job, and stays
active even with SWIFT_GUARD_DISABLE=all.
"""

import sys

from swift_guard.common import given
from swift_guard.flags.usage import flag_names
from swift_guard.patching import Hooks
from swift_guard.upstream import Arguments, Original, Pipeline, T

HOOKS = Hooks('given-flags')


@HOOKS.wraps('swift.pipelines.base:SwiftPipeline._parse_args')
def record_command_line(original: Original[T], self: Pipeline, args: object = None) -> T:
    """Keep the command line's flags in `given.on_command_line` while upstream parses them."""
    if args is None:
        words = sys.argv[1:]
    elif isinstance(args, list):
        words = args
    else:
        words = []  # a program has built the arguments itself
    given.on_command_line = flag_names(str(word) for word in words)
    try:
        return original(self, args)
    finally:
        given.on_command_line = []


@HOOKS.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def record_given_flags(original: Original[None], self: Arguments) -> None:
    given.record(self)
    original(self)
