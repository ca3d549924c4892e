"""Import a package that was written for a GPU, with parts of its source text replaced so that it runs on a CPU."""

import re
import sys
from importlib.machinery import SourceFileLoader

from swift_guard.patching.locating import find_real_spec


class _Loader(SourceFileLoader):
    """Applies the replacements to a module's source before compiling it."""

    def __init__(self, name, path, replacements):
        super().__init__(name, path)
        self._replacements = replacements

    def get_code(self, name):
        source = changed = self.get_source(name)
        for pattern, replacement in self._replacements.items():
            changed = re.sub(pattern, replacement, changed)
        return super().get_code(name) if changed == source else self.source_to_code(changed, self.path)


def rewriting(replacements):
    """Return a hook for `provides` that applies these regular expressions. No file on the disk is changed."""

    def provide(name):
        parent = sys.modules.get(name.rpartition('.')[0])
        spec = find_real_spec(name, getattr(parent, '__path__', None))
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin, replacements)
        return spec

    return provide
