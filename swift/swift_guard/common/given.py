"""The flags that this job's command names, as opposed to those that upstream fills in."""

import dataclasses
from typing import Any

words: list[str] = []  # of the command line that is being parsed, without dashes
flags: set[str] = set()
not_default: set[str] = set()


def note(args: Any) -> None:
    """A program or `plan` builds the arguments itself, and then only a value other than the default shows."""
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(args)
    }
    not_default.clear()  # the parser gives None for a list that is left out, whatever its default
    not_default.update(name for name, default in defaults.items() if getattr(args, name, None) not in (default, None))
    flags.clear()
    flags.update(not_default, words)
