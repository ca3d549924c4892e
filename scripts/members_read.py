"""Find, in swift-guard's source, the flags and the members of upstream's trainer that each patch reads.

A patch applies only where the installed ms-swift has all of them. `make docs` writes them to
swift_guard/patching/members_read.json. The search starts at the patch's file, and follows every function, class and
constant of swift-guard that the file mentions.

Upstream's objects are recognised by their annotation, as in `self: Trainer`. An object without an annotation is
recognised by its usual name, as in `args.lr` or `trainer.args.lr`.
"""

import ast
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from swift_guard import upstream
from swift_guard.patches import ALWAYS, PATCHES
from swift_guard.patching import Hooks, catalogue
from swift_guard.patching.names import spelled_out

SOURCE = Path(upstream.__file__).parents[1]


class UpstreamType(NamedTuple):
    upstream_class: str  # the class that must have the members
    usual_name: str  # of a variable that holds such an object


class Member(NamedTuple):
    protocol: str  # a key of PROTOCOLS
    name: str


# The protocols in swift_guard/upstream.py, by name.
PROTOCOLS = {
    'Arguments': UpstreamType(upstream.ARGUMENTS, 'args'),
    'State': UpstreamType('swift.megatron.trainers.utils:TrainerState', 'state'),
    'Trainer': UpstreamType('swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer', 'trainer'),
    'Pipeline': UpstreamType('swift.megatron.pipelines.train.sft:MegatronSft', 'pipeline'),
}


@cache
def parse_module(module: str) -> ast.Module | None:
    """Return the syntax tree of a module of swift-guard, or None if the name is not such a module."""
    if not module.startswith('swift_guard'):
        return None
    path = SOURCE.joinpath(*module.split('.'))
    for file in (path / '__init__.py', path.with_suffix('.py')):
        if file.is_file():
            return ast.parse(file.read_text())
    return None


@cache
def definitions(module: str) -> dict[str, ast.AST]:
    """Return the functions, classes and assignments at the top level of a module, by name."""
    tree = parse_module(module)
    if tree is None:
        return {}
    by_name = {}
    for node in tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            by_name[node.name] = node
        elif isinstance(node, ast.Assign):
            by_name[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.AnnAssign):
            by_name[ast.unparse(node.target)] = node
    return by_name


@cache
def visible_names(module: str) -> dict[str, str]:
    """Map each name that a module defines, or imports from swift-guard, to its full dotted name."""
    full_names = {}
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith('swift_guard'):
            for alias in node.names:
                full_names[alias.asname or alias.name] = f'{node.module}.{alias.name}'
    for name in definitions(module):
        full_names[name] = f'{module}.{name}'
    return full_names


def reachable(module: str, node: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
    """Yield this code, and every definition in swift-guard that it mentions, directly or through others.

    The patch engine, swift_guard.patching, is not searched. `seen` collects the names that have been yielded.
    """
    yield node
    for mention in ast.walk(node):
        if not isinstance(mention, (ast.Name, ast.Attribute)):
            continue
        first, dot, rest = ast.unparse(mention).partition('.')
        full_name = visible_names(module).get(first, '') + dot + rest
        defining_module, _, name = full_name.rpartition('.')
        if full_name in seen or defining_module.startswith('swift_guard.patching'):
            continue
        if name in definitions(defining_module):
            seen.add(full_name)
            yield from reachable(defining_module, definitions(defining_module)[name], seen)


def annotations_of(function: ast.FunctionDef) -> dict[str, str]:
    """Map each annotated parameter to the first word of its annotation, so that `Trainer | None` gives `Trainer`."""
    annotations = {}
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg) and node.annotation:
            annotations[node.arg] = ast.unparse(node.annotation).partition(' ')[0]
    return annotations


def protocol_of(expression: ast.AST, annotations: dict[str, str]) -> str | None:
    """Return the protocol of the upstream object that an expression holds, or None if it holds something else."""
    text = ast.unparse(expression)
    for protocol, upstream_type in PROTOCOLS.items():
        if annotations.get(text) == protocol:
            return protocol
        if text not in annotations and re.fullmatch(rf'(\w+\.)*{upstream_type.usual_name}', text):
            return protocol
    return None


def member_read_by(node: ast.AST, annotations: dict[str, str]) -> Member | None:
    """Return the member that a node reads, as in `args.lr`, `later_flag(args, 'lr')` or `flags['lr']`."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        protocol = protocol_of(node.value, annotations)
        # Every attribute of the arguments is a flag. Of the other objects, only the protocol's own attributes count.
        if protocol == 'Arguments' or (protocol and node.attr in getattr(upstream, protocol).__annotations__):
            return Member(protocol, node.attr)
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == 'later_flag':
        return Member('Arguments', node.args[1].value)
    elif annotations.get('flags') == 'Flags' and re.fullmatch(r"flags\['\w+'\]", ast.unparse(node)):
        return Member('Arguments', node.slice.value)
    return None


def members_in(code: ast.AST) -> Iterator[Member]:
    """Yield each member that the functions in this code read."""
    for function in ast.walk(code):
        if not isinstance(function, ast.FunctionDef):
            continue
        annotations = annotations_of(function)
        for node in ast.walk(function):
            member = member_read_by(node, annotations)
            if member:
                yield member


def members_of(hooks: Hooks, module: str) -> dict[str, str]:
    """Map each upstream class to the members of it that a patch reads, separated by spaces.

    Members that the patch declares in `needs` are left out, because the patch may have marked them as optional there.
    """
    declared = {re.split('[.:]', name.removesuffix('?'))[-1] for name in spelled_out(hooks.needs)}
    members = set()
    for code in reachable(module, parse_module(module), set()):
        members.update(member for member in members_in(code) if member.name not in declared)
    by_class = {}
    for protocol, upstream_type in PROTOCOLS.items():
        names = sorted(member.name for member in members if member.protocol == protocol)
        if names:
            by_class[upstream_type.upstream_class] = ' '.join(names)
    return by_class


def module_of(hooks: Hooks) -> str:
    """Return the name of the module that declares one of the hooks that are always active."""
    wrap = hooks.wrapped[0]
    function = wrap.listener.function if wrap.listener else wrap.wrapper
    return function.__module__


def file_text() -> str:
    """Return the content of members_read.json."""
    members = {}
    for hooks in ALWAYS:
        members[hooks.name] = members_of(hooks, module_of(hooks))
    for patch in PATCHES:
        members[patch.name] = members_of(patch, catalogue.module_name(patch.name))
    not_empty = {name: members[name] for name in sorted(members) if members[name]}
    return json.dumps({'format_version': 1, 'members': not_empty}, indent=1) + '\n'
