"""The flags that the user gave for this job, as opposed to the values that upstream filled in.

flags/hook_given_flags.py records them while upstream parses the arguments. All names are without their leading dashes.
"""

import dataclasses
from typing import Any

# The flags on the command line that is being parsed. The list is empty at all other times.
on_command_line: list[str] = []
# The flags that have a value other than their default.
not_default: set[str] = set()
# Both of the above: every flag that the user is known to have given.
flags: set[str] = set()


def record(args: Any) -> None:
    """Fill `not_default` and `flags` from upstream's arguments, before upstream has changed their values.

    A Python program or `swift-guard plan` builds the arguments without a command line. Then a flag is known to be
    given only if its value is not the default.
    """
    not_default.clear()
    for field in dataclasses.fields(args):
        default = field.default_factory() if callable(field.default_factory) else field.default
        # Upstream's parser gives None for a list that is left out, whatever the list's default is.
        if getattr(args, field.name, None) not in (default, None):
            not_default.add(field.name)
    flags.clear()
    flags.update(not_default, on_command_line)
