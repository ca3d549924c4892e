"""Find flash-attention operators that torch has freed because they were registered a second time.

Calling a freed operator usually still works, so a trial call does not detect one. We compare each operator object with
the one that torch's registry now has under the same name.
"""

import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from swift_guard.attention.fa3_layout import PACKAGED_NAME, TOP_LEVEL_NAME

Namespace = dict[str, Any]  # the global variables of a module

# The modules that hold flash-attention operators, or functions that call them.
_CALLING_MODULES = (
    'transformer_engine.pytorch.attention.dot_product_attention.backends',
    'transformer_engine.pytorch.attention',  # has the same code before Transformer Engine 2.3
    'megatron.core.transformer.attention',
    TOP_LEVEL_NAME,
    PACKAGED_NAME,
)
REMEDY = (
    f'Keep only one copy of {TOP_LEVEL_NAME}.py. To do so, reinstall a current FlashAttention-3, '
    f'in which flash_attn_3/{TOP_LEVEL_NAME}.py only re-exports the top-level file.'
)


@dataclass
class StaleOperator:
    """A global variable that still refers to a freed operator."""

    namespace: Namespace
    name: str  # the variable's name in `namespace`
    live: Any  # the operator that torch's registry has now, or None if it has none

    def __str__(self) -> str:
        return f'{self.namespace["__name__"]}.{self.name}'


def find_stale() -> list[StaleOperator]:
    """Return every variable through which Transformer Engine or Megatron could call a freed operator."""
    from torch._library.custom_ops import OPDEFS, CustomOpDef

    stale = []
    for namespace in _namespaces_to_search():
        for name, value in namespace.items():
            if not isinstance(value, CustomOpDef):
                continue
            live = OPDEFS.get(value._qualname)
            if live is not value:
                stale.append(StaleOperator(namespace, name, live))
    return stale


def _namespaces_to_search() -> list[Namespace]:
    """Return the globals of each module in _CALLING_MODULES, and of the flash-attention functions that it imports."""
    of_callers = [vars(sys.modules[name]) for name in _CALLING_MODULES if sys.modules.get(name)]

    # An imported function keeps using the globals of the module that defined it, even after another module has taken
    # that module's place in sys.modules. Only the function leads to those globals.
    of_functions = []
    for namespace in of_callers:
        for value in namespace.values():
            if isinstance(value, FunctionType) and value.__globals__.get('__name__', '').startswith('flash_attn'):
                of_functions.append(value.__globals__)

    without_duplicates = {id(namespace): namespace for namespace in of_callers + of_functions}
    return list(without_duplicates.values())
