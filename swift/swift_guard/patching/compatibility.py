"""Check one declaration against upstream's source. Each function returns what is wrong, or None."""

import ast

from swift_guard import upstream
from swift_guard.patching import names, source
from swift_guard.patching.versions import Versions, installed_version
from swift_guard.patching.wrapping import Wrap

# ms-swift 4.0 has its own copy of what became mcore-bridge.
_BUILT_IN_BRIDGE = 'swift.megatron.model.gpt_bridge'


def of_name(name: str) -> str | None:
    if name.startswith('mcore_bridge') and '|' not in name and names.exists(_BUILT_IN_BRIDGE):
        return 'this ms-swift does not use mcore-bridge'
    if names.exists(name) or _is_a_later_flag(name):
        return None
    return f'{name.partition("|")[0]} does not exist'


def _is_a_later_flag(name: str) -> bool:
    """Whether `upstream.later_flag` knows what this flag's absence means in the installed release."""
    holder, _, flag = name.rpartition('.')
    if holder != upstream.ARGUMENTS or flag not in upstream.LATER_FLAGS:
        return False
    return Versions('ms-swift', below=upstream.LATER_FLAGS[flag].added_in).match()


def of_wrap(wrap: Wrap) -> str | None:
    if missing := of_name(wrap.target):
        return missing
    function = source.find(wrap.target)
    if isinstance(function, source.FUNCTIONS) and (mismatch := wrap.mismatch(source.parameters(function))):
        return f'{wrap.target}: {mismatch}'
    return None


def of_calls(function: str, called: str) -> str | None:
    """`called` lists expressions, such as `subprocess.run`, with spaces between them."""
    found = source.find(function)
    if not isinstance(found, source.FUNCTIONS):
        return of_name(function)
    present = {ast.unparse(node.func) for node in ast.walk(found) if isinstance(node, ast.Call)}
    missing = [name for name in called.split() if name not in present]
    return f'{function} does not call {missing[0]}' if missing else None


def of_library(needed: Versions) -> str | None:
    if needed.match():
        return None
    installed = installed_version(needed.distribution) or 'none'
    return f"it needs {needed}, and this environment has {installed} (pip install '{needed}')"
