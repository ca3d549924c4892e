"""Whether a template runs only upstream's code. No sample of rows can show that other code always gives the same."""

import os
import sys

from swift_guard.patching.user_code import files_of, is_known
from swift_guard.upstream import Template


def _files_of_methods(holder: object) -> set[str]:
    kinds = [vars(kind) for kind in type(holder).__mro__]
    own = [value for name, value in getattr(holder, '__dict__', {}).items() if any(name in kind for kind in kinds)]
    values = (*own, *(value for kind in kinds for value in kind.values()))
    return {file for value in values for file in files_of(value)} - {'<string>'}  # which dataclasses generate


def foreign_file(template: Template, plugins: list[str]) -> str | None:
    """A file of other code that encoding runs, if there is one."""
    parts = [template, template.loss_scale, *([template.agent_template] if template._agent_template else [])]
    if foreign := sorted(file for part in parts for file in _files_of_methods(part) if not is_known(file)):
        return foreign[0]
    # Tokenizers and helpers come from many libraries, so among them only the user's own code is looked for.
    modules = {
        sys.modules[kind.__module__] for part in parts for kind in type(part).__mro__ if kind.__module__ in sys.modules
    }
    helpers = {file for module in modules for value in list(vars(module).values()) for file in files_of(value)}
    helpers |= _files_of_methods(template.tokenizer) | _files_of_methods(template.template_meta)
    script = getattr(sys.modules['__main__'], '__file__', None)
    own = {os.path.realpath(os.path.expanduser(file)) for file in (*plugins, script) if file and not is_known(file)}
    return next((file for file in sorted(helpers) if os.path.realpath(file) in own), None)
