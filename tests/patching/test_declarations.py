"""The source changes and uses only what is declared, and all that is declared is verified."""

import ast
import re
from collections import defaultdict
from importlib import import_module

import pytest

from swift_guard.patches import ALWAYS, PATCHES
from swift_guard.patching import source
from swift_guard.patching.names import spelled_out
from swift_guard.preflight import changes
from tests.harness import ROOT

PACKAGE = ROOT / 'swift/swift_guard'
OTHERS = [*ALWAYS, changes.PREPARING, changes.CHECKING]
LIBRARIES = ('swift', 'mcore_bridge', 'megatron', 'torch', 'datasets', 'filelock', 'transformers')
LAZY = {'mcore': 'megatron.core', 'dist': 'torch.distributed', **{name: name for name in LIBRARIES}}
HELPERS = {'encoding_shortcuts': 'patch_tokenise_once', 'probe_child': 'patch_attention_probe'}
OF_PYTHON = {'_exit', '_replace', '_asdict', '_current_frames', '_register_atexit', '_processes', '_actions'}
FILES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob('*.py')}


def is_part_of_a_patch(path):
    return path.stem.startswith(('patch_', 'hook_')) or path.stem in HELPERS


def owners(path):
    """The hooks that answer for what a file changes. None where any change is in order."""
    area = path.relative_to(PACKAGE).parts[0]
    if is_part_of_a_patch(path):
        module = import_module(f'swift_guard.{area}.{HELPERS.get(path.stem, path.stem)}')
        return [getattr(module, 'PATCH', None) or module.HOOKS]
    return {'preflight': [changes.PREPARING, changes.CHECKING], 'portable': None, 'patching': None}.get(area, [])


def imported(tree):
    """A name in this file -> the library's object that it stands for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == 'swift_guard.upstream':
            names.update({each.name: LAZY[each.name] for each in node.names if each.name in LAZY})
        elif isinstance(node, ast.ImportFrom) and node.module.partition('.')[0] in LIBRARIES:
            names.update({each.asname or each.name: f'{node.module}.{each.name}' for each in node.names})
        elif isinstance(node, ast.Import):
            names.update(
                {each.asname or each.name: each.name for each in node.names if each.name.startswith(LIBRARIES)}
            )
    return names


def in_full(expression, names):
    first, dot, rest = ast.unparse(expression).partition('.')
    return f'{names[first]}{dot}{rest}' if first in names and re.fullmatch(r'[\w.]*', rest) else None


def swaps_in(tree):
    """(the holder, where the source shows it; the name)"""
    names = imported(tree)
    for node in ast.walk(tree):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ''
        if called == 'swapped':
            yield from ((in_full(node.args[0], names), each.arg) for each in node.keywords)
        elif called == 'setattr' and (holder := in_full(node.args[0], names)):
            yield holder, getattr(node.args[1], 'value', None)
        elif (whose := re.fullmatch(r'vars\((\w+)\)\.update', called)) and whose[1] in (*names, 'module'):
            yield from ((names.get(whose[1]), each.arg) for each in node.keywords)
        elif isinstance(getattr(node, 'ctx', None), ast.Store):
            if isinstance(node, ast.Attribute) and (holder := in_full(node.value, names)):
                yield holder, node.attr
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == 'module' and node.attr != 'weight':
                yield None, node.attr
            elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == 'vars(module)':
                yield None, getattr(node.slice, 'value', None)


def is_among(holder, name, declared):
    """By the holder's last word, as packages export a class under several paths."""
    for each in declared:
        *_, its_holder, its_name = re.split('[.:]', each.removesuffix('?'))
        if its_name == name and its_holder.endswith((holder or '').split('.')[-1]):
            return True
    return False


def undeclared_swaps(path, tree):
    if (hook_sets := owners(path)) is None:
        return []
    declared = [name for hooks in hook_sets for name in spelled_out(hooks.swaps)]
    return [f'{path.name}: {holder} {name}' for holder, name in swaps_in(tree) if not is_among(holder, name, declared)]


def test_upstream_is_changed_only_by_what_declares_it():
    assert [each for path, tree in FILES.items() for each in undeclared_swaps(path, tree)] == []


@pytest.mark.parametrize(
    'file, addition',
    [
        ('checkpoints/patch_best_checkpoint.py', 'swapped(swift.megatron.trainers.base, logger=None)'),
        ('checkpoints/patch_best_checkpoint.py', 'swapped(swift.megatron.trainers.utils, torch=None)'),
        ('checkpoints/patch_best_checkpoint.py', 'swapped(self, train_step=None)'),
        ('checkpoints/patch_best_checkpoint.py', 'from swift.utils import env\nenv.is_master = None'),
        ('datasets/cache.py', 'swapped(template, encode=None)'),
        ('preflight/data.py', 'import torch\nsetattr(torch, "load", None)'),
    ],
)
def test_an_undeclared_swap_is_found(file, addition):
    path = PACKAGE / file
    assert len(undeclared_swaps(path, ast.parse(f'{path.read_text()}\n{addition}'))) == 1


def everything_declared():
    hook_sets = [*PATCHES, *OTHERS]
    names = (
        name
        for hooks in hook_sets
        for name in (
            *hooks.targets(),
            *(wrap.target for wrap in hooks.wrapped),
            *hooks.required_names(),
            *spelled_out(hooks.needs),
            *spelled_out(hooks.swaps),
        )
    )
    return {word for name in names for word in re.split('[.:?|]', name)}


def test_what_is_used_of_upstream_is_declared():
    """Every name of ms-swift's and mcore-bridge's, every flag, and every private name of anyone's."""
    used = defaultdict(set)
    for path, tree in FILES.items():
        if owners(path) is None or path.name == 'upstream.py':
            continue
        names, attributes = imported(tree), [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for name in (*names.values(), *(in_full(node, names) or '' for node in attributes)):
            used[path.name].update(name.split('.')[1:] if name.startswith(('swift.', 'mcore_bridge.')) else ())
        for node in attributes:
            holder = ast.unparse(node.value)
            private = re.match('_[a-z]', node.attr) and (holder != 'self' or is_part_of_a_patch(path))
            if private or (holder.split('.')[-1] == 'args' and 'preflight' not in path.parts):
                used[path.name].add(node.attr)
    known = everything_declared() | OF_PYTHON | {'_fail', '__new__', 'kto_loss'}  # the last is trl's
    assert {file: sorted(words - known) for file, words in used.items() if words - known} == {}


def indispensable_names(hooks):
    """Leave out the names for which the patch declares an alternative."""
    places = [place for place in hooks.places if not place.optional and not place.dispensable]
    wrapped = [place.candidates[0].target for place in places if len(place.candidates) == 1]
    return [name for name in (*wrapped, *hooks.required_names()) if '|' not in name]


@pytest.fixture
def rename(monkeypatch):
    """Renames a word throughout the source that has been read, as a refactoring would."""
    source.forget(answers=True)
    read, trees, places = source._module, {}, defaultdict(list)
    monkeypatch.setattr(source, '_module', lambda name: trees.setdefault(name, read(name)))
    for name in (name for hooks in (*PATCHES, *OTHERS) for name in indispensable_names(hooks)):
        source.find(name)
        source.find(f'{name}_nowhere')  # reads the base classes too
    for node in (node for tree, _ in trees.values() if tree for node in ast.walk(tree)):
        for field in ('name', 'asname', 'id', 'attr'):
            if isinstance(word := getattr(node, field, None), str):
                places[word.partition('.')[0]].append((node, field, word))

    def incompatibilities_after(name, hooks):
        word, found = re.split('[.:]', name)[-1], trees.get(name)
        for node, field, old in places[word] if ':' in name else ():
            setattr(node, field, f'new_{old}')
        trees[name] = found if ':' in name else (None, '')
        for cached in (source.find, source._attributes_set_by):
            cached.cache_clear()
        hooks.check_again()
        outcome = hooks.incompatibilities()
        trees[name] = found
        for node, field, old in places[word]:
            setattr(node, field, old)
        return outcome

    yield incompatibilities_after
    monkeypatch.undo()
    source.forget(answers=True)
    for hooks in (*PATCHES, *OTHERS):
        hooks.check_again()


def test_renaming_any_declared_name_is_noticed_by_its_patch(rename):
    tried = [(name, hooks) for hooks in (*PATCHES, *OTHERS) if hooks.enabled() for name in indispensable_names(hooks)]
    missed = [name for name, hooks in tried if f'{name} does not exist' not in rename(name, hooks)]
    assert len(tried) > 300
    assert not missed, missed


def imported_patches(tree):
    """Return the patch files that this code imports."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith('swift_guard.'):
            names += [node.module.rpartition('.')[2], *(alias.name for alias in node.names)]
    patch_files = {path.stem for path in FILES if path.stem.startswith('patch_')}
    return sorted(patch_files.intersection(names))


def test_no_patch_imports_another():
    """A patch names another one in its declaration, so that it can follow that patch's state."""
    found = {path.name: imported_patches(tree) for path, tree in FILES.items() if path.stem.startswith('patch_')}
    assert {file: names for file, names in found.items() if names} == {}
    assert imported_patches(ast.parse('from swift_guard.speed import patch_balance')) == ['patch_balance']
