"""Find a definition in upstream's source code, without importing it.

Importing Megatron takes many seconds, which a launcher cannot spare. A patch must also know whether all of its targets
exist before the first of them is imported. So we parse the files and search their syntax trees.

A search has three outcomes: the definition's node, None if the name does not exist, or UNREADABLE.
"""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache

from swift_guard.patching.locating import package_folder

# The name exists or may exist, but the source does not show what it is. Such a name counts as compatible.
UNREADABLE = ast.Pass()
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

_DEFINITIONS = (ast.ClassDef, *FUNCTIONS)
_BLOCKS = ('body', 'handlers', 'orelse', 'finalbody')  # the fields of a node that hold statements
_MAX_IMPORTS_FOLLOWED = 12  # ends the search in circular imports
# If one of these packages is not found, none of its names exist. Any other package may be created at run time.
_MEGATRON_STACK = ('swift', 'mcore_bridge', 'megatron.core')


@cache
def find(target: str) -> ast.AST | None:
    """Return the node of `module`, `module:name` or `module:Class.name`, or None if it does not exist."""
    module, _, path = target.partition(':')
    if not path:
        return _find(module, [], hops=0)
    return _find(module, path.split('.'), hops=0)


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """Return the names of a function's parameters, in order."""
    args = function.args
    nodes = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [node.arg for node in nodes if node]


@cache
def digest(target: str) -> str | None:
    """Hash a function's code, or return None if the target is no function.

    Comments, layout and Python's release do not change the hash. tested_digests.json stores these hashes, so any change
    to the hashing turns off every patch that has `fault_in`.
    """
    function = find(target)
    if not isinstance(function, FUNCTIONS):
        return None
    descriptions = []
    for node in ast.walk(function):
        # Some releases of Python put empty strings into an f-string, so those and the f-string's length are left out.
        if getattr(node, 'value', None) == '':
            continue
        fields = [value for _, value in ast.iter_fields(node)]
        description: list[object] = [type(node).__name__]
        description += [value for value in fields if isinstance(value, (str, bytes, int, float))]
        if not isinstance(node, ast.JoinedStr):
            description += [len(value) for value in fields if isinstance(value, list) and value]
        descriptions.append(tuple(description))
    return hashlib.sha256(ascii(descriptions).encode()).hexdigest()[:12]


def forget(*, answers: bool) -> None:
    """Free the parsed modules, which take tens of megabytes. With `answers`, also clear cached lookups and digests."""
    _module.cache_clear()
    _attributes_set_by.cache_clear()
    if answers:
        find.cache_clear()
        digest.cache_clear()


@cache
def _module(name: str) -> tuple[ast.AST | None, str]:
    """Parse a module. Return its tree, and the package that its relative imports start from."""
    # `megatron` itself is a namespace package, which has no single folder.
    root = 'megatron.core' if name.startswith('megatron.core') else name.partition('.')[0]
    folder = package_folder(root)
    if folder is None:
        if root in _MEGATRON_STACK:
            return None, ''
        return UNREADABLE, ''

    path = folder.joinpath(*name.removeprefix(root).split('.'))
    package_of_file = {path / '__init__.py': name, path.with_suffix('.py'): name.rpartition('.')[0]}
    for file, package in package_of_file.items():
        if file.is_file():
            try:
                return ast.parse(file.read_bytes()), package
            except (OSError, SyntaxError):
                return UNREADABLE, ''

    is_compiled = any(path.parent.glob(f'{path.name}.*[co]'))  # .pyc or .so
    if path.is_dir() or is_compiled:
        return UNREADABLE, ''
    return None, ''


def _find(module: str, path: list[str], hops: int) -> ast.AST | None:
    """Find a dotted path in a module. `hops` counts the imports and base classes that have been followed so far."""
    if hops > _MAX_IMPORTS_FOLLOWED:
        return None
    tree, _ = _module(module)
    if path and isinstance(tree, ast.Module):
        return _find_in_scope(module, tree, path, hops)
    return tree


def _find_in_scope(module: str, scope: ast.AST, path: list[str], hops: int) -> ast.AST | None:
    """Find a dotted path in a module's or a class's body. The last statement that binds the name wins, as in Python."""
    for statement in _statements(scope):
        node = _find_in_statement(module, statement, path, hops)
        if node:
            return node
    if isinstance(scope, ast.ClassDef):
        return _find_outside_class_body(module, scope, path, hops)

    _, package = _module(module)
    if package == module:  # in a package, the name may be a submodule
        return _find(f'{module}.{path[0]}', path[1:], hops + 1)
    return None


def _find_in_statement(module: str, statement: ast.AST, path: list[str], hops: int) -> ast.AST | None:
    """Follow a dotted path through one statement. Return None unless the statement binds the path's first name."""
    name, *rest = path
    if isinstance(statement, _DEFINITIONS) and statement.name == name:
        vars(statement)['module'] = module  # flags/usage.py looks up a class's bases in the module that defines it
        if rest:
            return _find_in_scope(module, statement, rest, hops)
        return statement

    if name in _assigned(statement, 'id'):
        # `Class = None` stands in where an optional library is missing. The members are in the real class.
        is_placeholder = rest and isinstance(vars(statement).get('value'), ast.Constant)
        return None if is_placeholder else UNREADABLE

    if isinstance(statement, ast.Import) and not rest:  # patches never declare the members of an imported library
        for alias in statement.names:
            if name == (alias.asname or alias.name.partition('.')[0]):
                return UNREADABLE
    if isinstance(statement, ast.ImportFrom):
        return _follow_import(module, statement, path, hops)
    return None


def _follow_import(module: str, statement: ast.ImportFrom, path: list[str], hops: int) -> ast.AST | None:
    """Follow `from origin import name` to the module that defines the name."""
    name, *rest = path
    origin = _origin_of(module, statement)
    # Only imports within the same library are followed, and none from its compiled extension.
    same_library = origin.partition('.')[0] == module.partition('.')[0] and '._C' not in origin
    for alias in statement.names:
        node: ast.AST | None = None
        if alias.name == '*':
            node = _find(origin, path, hops + 1)
        elif name != (alias.asname or alias.name):
            continue
        elif same_library:
            node = _find(origin, [alias.name, *rest], hops + 1)
        elif not rest:
            node = UNREADABLE
        if node:
            return node
    return None


def _origin_of(module: str, statement: ast.ImportFrom) -> str:
    """Return the absolute name of the module that a `from ... import` statement reads."""
    parts = []
    if statement.level:  # the number of leading dots
        _, package = _module(module)
        parts.append(package.rsplit('.', statement.level - 1)[0])
    if statement.module:
        parts.append(statement.module)
    return '.'.join(part for part in parts if part)


def _find_outside_class_body(module: str, cls: ast.ClassDef, path: list[str], hops: int) -> ast.AST | None:
    """Find a member that the class's methods assign, or that the class inherits."""
    if path[0] in _attributes_set_by(cls):
        return UNREADABLE
    for base in cls.bases:
        base_path = ast.unparse(base).split('.')
        node = _find(module, base_path + path, hops + 1)
        if node:
            return node
    return None


def _statements(scope: ast.AST, into_methods: bool = False) -> Iterator[ast.AST]:
    """Yield a scope's statements, last first, including those nested under `if`, `try` and the like."""
    statements = []
    for block in _BLOCKS:
        statements += vars(scope).get(block, ())
    for statement in reversed(statements):
        yield statement
        if into_methods or not isinstance(statement, _DEFINITIONS):
            yield from _statements(statement, into_methods)


def _assigned(statement: ast.AST, field: str) -> list[str]:
    """Return the names that a statement assigns to. `field` is `id` for variables, and `attr` for attributes."""
    fields = vars(statement)
    names = []
    for target in fields.get('targets') or [fields.get('target')]:
        if target is None:
            continue
        for element in getattr(target, 'elts', [target]):  # `a, b = ...` has several
            names.append(vars(element).get(field, ''))
    return names


@cache
def _attributes_set_by(cls: ast.ClassDef) -> set[str]:
    """Return every `x` for which the class's methods have an assignment such as `self.x = ...`."""
    attributes = set()
    for statement in _statements(cls, into_methods=True):
        attributes.update(_assigned(statement, 'attr'))
    return attributes
