"""Check one declaration of a patch against the installed source.

Each `of_...` function describes the incompatibility, or returns None if the declaration is compatible.
"""

import ast

from swift_guard import upstream
from swift_guard.patching import names, source
from swift_guard.patching.versions import Versions, installed_version
from swift_guard.patching.wrapping import Wrap

# ms-swift 4.0 has its own copy of what became mcore-bridge.
_BUILT_IN_BRIDGE = 'swift.megatron.model.gpt_bridge'


def of_name(name: str) -> str | None:
    """Check that a module, class, function or flag exists."""
    only_in_the_bridge = name.startswith('mcore_bridge') and '|' not in name
    if only_in_the_bridge and names.exists(_BUILT_IN_BRIDGE):
        return 'this ms-swift does not use mcore-bridge'
    if names.exists(name) or _is_a_later_flag(name):
        return None
    newest_place = name.partition('|')[0]
    return f'{newest_place} does not exist'


def _is_a_later_flag(name: str) -> bool:
    """Return whether this flag was added after the installed release, so that a patch can do without it."""
    holder, _, flag = name.rpartition('.')
    if holder != upstream.ARGUMENTS or flag not in upstream.LATER_FLAGS:
        return False
    return Versions('ms-swift', below=upstream.LATER_FLAGS[flag].added_in).match()


def of_wrap(wrap: Wrap) -> str | None:
    """Check that a wrapped function exists, and has the parameters that its wrapper expects."""
    missing = of_name(wrap.target)
    if missing:
        return missing
    function = source.find(wrap.target)
    if not isinstance(function, source.FUNCTIONS):
        return None  # the source does not show its parameters. They are checked again when it is wrapped
    mismatch = wrap.mismatch(source.parameters(function))
    if mismatch:
        return f'{wrap.target}: {mismatch}'
    return None


def of_calls(function: str, called: str) -> str | None:
    """Check that a function calls all of `called`: expressions such as `subprocess.run`, with spaces between them."""
    definition = source.find(function)
    if not isinstance(definition, source.FUNCTIONS):
        return of_name(function)
    actual_calls = {ast.unparse(node.func) for node in ast.walk(definition) if isinstance(node, ast.Call)}
    for name in called.split():
        if name not in actual_calls:
            return f'{function} does not call {name}'
    return None


def of_library(needed: Versions) -> str | None:
    """Check that a library's installed release is in the needed range."""
    if needed.match():
        return None
    installed = installed_version(needed.distribution) or 'none'
    return f"the patch needs {needed}, and this environment has {installed} (pip install '{needed}')"
