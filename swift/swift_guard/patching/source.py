"""Find a definition in upstream's source, without importing it: a launcher has no time for that."""

import ast
import contextlib
import hashlib
from collections.abc import Iterator
from functools import cache

from swift_guard.patching.locating import package_folder

UNREADABLE = ast.Pass()  # what the source cannot tell, and so is taken to fit
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ('body', 'handlers', 'orelse', 'finalbody')
_MAX_IMPORTS_FOLLOWED = 12
# Without one of these packages, none of its names exist. Another package may be built in, or made at run time.
_MEGATRON_STACK = ('swift', 'mcore_bridge', 'megatron.core')


@cache
def _module(name: str) -> tuple[ast.AST | None, str]:
    """Its tree, and the package that its relative imports start from."""
    root = 'megatron.core' if name.startswith('megatron.core') else name.partition('.')[0]
    if not (folder := package_folder(root)):
        return (None if root in _MEGATRON_STACK else UNREADABLE), ''
    path = folder.joinpath(*name.removeprefix(root).split('.'))
    for file, package in ((path / '__init__.py', name), (path.with_suffix('.py'), name.rpartition('.')[0])):
        if file.is_file():
            with contextlib.suppress(OSError, SyntaxError):
                return ast.parse(file.read_bytes()), package
            return UNREADABLE, ''
    return UNREADABLE if path.is_dir() or any(path.parent.glob(f'{path.name}.*[co]')) else None, ''  # .pyc or .so


def _statements(scope: ast.AST, into_methods: bool = False) -> Iterator[ast.AST]:
    """Last first, and from under `if`, `try` and the like."""
    for node in [each for part in _BLOCKS for each in vars(scope).get(part, ())][::-1]:
        yield node
        if into_methods or not isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            yield from _statements(node, into_methods)


def _assigned(statement: ast.AST, field: str) -> list[str]:
    """`field` is `id` for variables, and `attr` for attributes."""
    targets = vars(statement).get('targets') or [vars(statement).get('target')]
    return [vars(each).get(field, '') for target in targets if target for each in getattr(target, 'elts', [target])]


def _candidates(module: str, scope: ast.AST, path: list[str], hops: int) -> Iterator[ast.AST | None]:
    name, *rest = path
    for node in _statements(scope):
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)) and node.name == name:
            vars(node)['module'] = module
            yield _first(_candidates(module, node, rest, hops)) if rest else node
        elif name in _assigned(node, 'id'):
            # `Class = None` stands in where an optional library is missing. The members are in the real class.
            placeholder = rest and isinstance(vars(node).get('value'), ast.Constant)
            yield None if placeholder else UNREADABLE
        elif isinstance(node, ast.Import) and not rest:  # what another library's class has is never declared
            yield from (UNREADABLE for each in node.names if name == (each.asname or each.name.partition('.')[0]))
        elif isinstance(node, ast.ImportFrom):
            above = _module(module)[1].rsplit('.', node.level - 1)[0] if node.level else ''
            origin = '.'.join(filter(None, (above, node.module)))
            within = origin.partition('.')[0] == module.partition('.')[0] and '._C' not in origin
            for alias in (each for each in node.names if (each.asname or each.name) in (name, '*')):
                inner = [name if alias.name == '*' else alias.name, *rest]
                yield _find(origin, inner, hops + 1) if within or alias.name == '*' else None if rest else UNREADABLE
    if isinstance(scope, ast.ClassDef):
        yield UNREADABLE if name in _attributes_set_by(scope) else None
        yield from (_find(module, [*ast.unparse(base).split('.'), *path], hops + 1) for base in scope.bases)
    else:
        yield _find(f'{module}.{name}', rest, hops + 1) if _module(module)[1] == module else None


@cache
def _attributes_set_by(kind: ast.ClassDef) -> set[str]:
    return {name for node in _statements(kind, into_methods=True) for name in _assigned(node, 'attr')}


def _first(candidates: Iterator[ast.AST | None]) -> ast.AST | None:
    return next(filter(None, candidates), None)


def _find(module: str, path: list[str], hops: int) -> ast.AST | None:
    tree = _module(module)[0] if hops <= _MAX_IMPORTS_FOLLOWED else None
    return _first(_candidates(module, tree, path, hops)) if path and isinstance(tree, ast.Module) else tree


@cache
def find(target: str) -> ast.AST | None:
    """`module`, `module:name` or `module:Class.name`. None if it does not exist."""
    module, _, path = target.partition(':')
    return _find(module, path.split('.') if path else [], 0)


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    args = function.args
    return [each.arg for each in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if each]


@cache
def digest(target: str) -> str | None:
    """Hash a function's code. Comments, layout and Python's release do not change the result."""
    if not isinstance(function := find(target), FUNCTIONS):
        return None
    words = []
    for node in (each for each in ast.walk(function) if getattr(each, 'value', None) != ''):
        values = (value for _, value in ast.iter_fields(node) if isinstance(value, (str, bytes, int, float)))
        sizes = (len(value) for _, value in ast.iter_fields(node) if isinstance(value, list) and value)
        words.append((type(node).__name__, *values, *(() if isinstance(node, ast.JoinedStr) else sizes)))
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:12]


def forget(*, answers: bool) -> None:
    """Free the parsed modules, which take tens of megabytes. With `answers`, also forget what was found in them."""
    _module.cache_clear()
    _attributes_set_by.cache_clear()
    if answers:
        find.cache_clear()
        digest.cache_clear()
