"""Tell whether a template runs only upstream's code when it encodes a row.

A patch that stores or reuses encoded rows needs each row to give the same tokens every time. We know that of upstream's
templates. No trial on a few rows can show it for other code, so such a patch leaves other templates alone.
"""

import os
import sys

from swift_guard.patching.user_code import files_of, is_known
from swift_guard.upstream import Template


def foreign_file(template: Template, plugins: list[str]) -> str | None:
    """Return a file of user or third-party code that this template may run to encode a row, or None.

    `plugins` are the job's `--external_plugins`.
    """
    parts = [template, template.loss_scale]
    if template._agent_template:
        parts.append(template.agent_template)

    method_files = set()
    for part in parts:
        method_files |= _files_of_methods(part)
    for file in sorted(method_files):
        if not is_known(file):
            return file

    # Tokenizers and helper functions come from many libraries, so among them we look only for the user's own files.
    helper_files = _files_of_methods(template.tokenizer) | _files_of_methods(template.template_meta)
    helper_files |= _files_of_module_functions(parts)
    users_files = _users_files(plugins)
    for file in sorted(helper_files):
        if os.path.realpath(file) in users_files:
            return file
    return None


def _files_of_methods(holder: object) -> set[str]:
    """Return the files of all methods of an object, including those that have been replaced on the instance."""
    classes = type(holder).__mro__
    methods: list[object] = []
    for cls in classes:
        methods += vars(cls).values()
    for name, value in getattr(holder, '__dict__', {}).items():
        if any(name in vars(cls) for cls in classes):
            methods.append(value)

    files: set[str] = set()
    for method in methods:
        files.update(files_of(method))
    files.discard('<string>')  # the methods that `dataclass` generates
    return files


def _files_of_module_functions(parts: list[object]) -> set[str]:
    """Return the files of the functions in the modules that define these objects. A plugin may have replaced one."""
    modules = set()
    for part in parts:
        for cls in type(part).__mro__:
            if cls.__module__ in sys.modules:
                modules.add(sys.modules[cls.__module__])

    files: set[str] = set()
    for module in modules:
        for value in list(vars(module).values()):
            files.update(files_of(value))
    return files


def _users_files(plugins: list[str]) -> set[str]:
    """Return the real paths of the job's plugins, and of its main script unless that is upstream's."""
    script = getattr(sys.modules['__main__'], '__file__', None)
    files = set()
    for file in (*plugins, script):
        if file and not is_known(file):
            files.add(os.path.realpath(os.path.expanduser(file)))
    return files
