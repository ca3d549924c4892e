"""Collect, from our own source, the flags and the members of upstream's trainer that each patch reads.

A patch applies only where the installed ms-swift has all of them. The search starts at the patch's file, and follows
every function and class of ours that it mentions.
"""

import ast
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from swift_guard import upstream
from swift_guard.patches import ALWAYS, PATCHES
from swift_guard.patching import Hooks, catalogue
from swift_guard.patching.names import spelled_out

SOURCE = Path(upstream.__file__).parents[1]
# Our protocol -> the class in which upstream has its members, and the usual name of a variable that holds one.
PROTOCOLS = {
    'Arguments': (upstream.ARGUMENTS, 'args'),
    'State': ('swift.megatron.trainers.utils:TrainerState', 'state'),
    'Trainer': ('swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer', 'trainer'),
    'Pipeline': ('swift.megatron.pipelines.train.sft:MegatronSft', 'pipeline'),
}


@cache
def parsed(module: str) -> ast.Module | None:
    path = SOURCE.joinpath(*module.split('.'))
    for file in (path / '__init__.py', path.with_suffix('.py')):
        if module.startswith('swift_guard') and file.is_file():
            return ast.parse(file.read_text())
    return None


@cache
def visible_names(module: str) -> dict[str, str]:
    """Map each name that a module defines, or imports from our package, to its full dotted name."""
    names = {}
    for node in ast.walk(parsed(module)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith('swift_guard'):
            names.update({alias.asname or alias.name: f'{node.module}.{alias.name}' for alias in node.names})
    return {**names, **{name: f'{module}.{name}' for name in definitions(module)}}


@cache
def definitions(module: str) -> dict[str, ast.AST]:
    found = {}
    for node in getattr(parsed(module), 'body', ()):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = node
    return found


def reachable(module: str, node: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
    """Yield this code, and every definition of ours that it mentions, directly or through others."""
    yield node
    for mention in ast.walk(node):
        if not isinstance(mention, (ast.Name, ast.Attribute)):
            continue
        first, dot, rest = ast.unparse(mention).partition('.')
        full_name = visible_names(module).get(first, '') + dot + rest
        home, _, name = full_name.rpartition('.')
        if name in definitions(home) and full_name not in seen and not home.startswith('swift_guard.patching'):
            seen.add(full_name)
            yield from reachable(home, definitions(home)[name], seen)


def protocol_of(holder: ast.AST, annotations: dict[str, str]) -> str | None:
    text = ast.unparse(holder)
    for protocol, (_, usual_name) in PROTOCOLS.items():
        if annotations.get(text) == protocol:
            return protocol
        if text not in annotations and re.fullmatch(rf'(\w+\.)*{usual_name}', text):
            return protocol
    return None


def members_in(code: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield the protocol and the name of each member that the functions in this code read."""
    for function in (node for node in ast.walk(code) if isinstance(node, ast.FunctionDef)):
        parameters = (node for node in ast.walk(function.args) if isinstance(node, ast.arg) and node.annotation)
        annotations = {each.arg: ast.unparse(each.annotation).partition(' ')[0] for each in parameters}
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                protocol = protocol_of(node.value, annotations)
                if protocol == 'Arguments' or (protocol and node.attr in getattr(upstream, protocol).__annotations__):
                    yield protocol, node.attr
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == 'later_flag':
                yield 'Arguments', node.args[1].value
            elif annotations.get('flags') == 'Flags' and re.fullmatch(r"flags\['\w+'\]", ast.unparse(node)):
                yield 'Arguments', node.slice.value


def members_of(hooks: Hooks, module: str) -> dict[str, str]:
    """Leave out what the patch declares by hand, which it may have marked as optional."""
    declared = {re.split('[.:]', name.removesuffix('?'))[-1] for name in spelled_out(hooks.needs)}
    found = {member for code in reachable(module, parsed(module), set()) for member in members_in(code)}
    members = {}
    for protocol, (holder, _) in PROTOCOLS.items():
        names = sorted(name for its_protocol, name in found if its_protocol == protocol and name not in declared)
        if names:
            members[holder] = ' '.join(names)
    return members


def file_text() -> str:
    modules = {}
    for hooks in ALWAYS:
        wrap = hooks.wrapped[0]
        modules[hooks] = (wrap.listener.function if wrap.listener else wrap.wrapper).__module__
    for patch in PATCHES:
        modules[patch] = catalogue.module_name(patch.name)
    members = {hooks.name: members_of(hooks, module) for hooks, module in modules.items()}
    content = {'format_version': 1, 'members': {name: found for name, found in sorted(members.items()) if found}}
    return json.dumps(content, indent=1) + '\n'
