"""Note what the command names. It changes nothing, and several patches ask."""

import sys

from swift_guard.common import given
from swift_guard.flags.usage import flag_name
from swift_guard.patching import Hooks
from swift_guard.upstream import Arguments, Original, Pipeline, T

HOOKS = Hooks('given-flags')


@HOOKS.wraps('swift.pipelines.base:SwiftPipeline._parse_args')
def note_the_words(original: Original[T], self: Pipeline, args: object = None) -> T:
    words = sys.argv[1:] if args is None else args if isinstance(args, list) else []
    given.words = [name for word in words if (name := flag_name(str(word)))]
    try:
        return original(self, args)
    finally:
        given.words = []


@HOOKS.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def note_the_values(original: Original[None], self: Arguments) -> None:
    given.note(self)
    original(self)
