"""Find flash-attention operators that torch has freed because they were registered a second time.

A freed operator usually still answers, so only identity shows it.
"""

import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from swift_guard.attention.fa3_layout import PACKAGED, TOP_LEVEL

CONSUMERS = (
    'transformer_engine.pytorch.attention.dot_product_attention.backends',
    'transformer_engine.pytorch.attention',  # the same code, before TE 2.3
    'megatron.core.transformer.attention',
    TOP_LEVEL,
    PACKAGED,
)
REMEDY = (
    f'Keep one copy of {TOP_LEVEL}.py: reinstall a current FlashAttention-3, '
    f'whose flash_attn_3/{TOP_LEVEL}.py only re-exports it.'
)


@dataclass
class StaleOperator:
    namespace: dict[str, Any]
    name: str
    live: Any

    def __str__(self) -> str:
        return f'{self.namespace["__name__"]}.{self.name}'


def _namespaces() -> list[dict[str, Any]]:
    consumers = [vars(sys.modules[name]) for name in CONSUMERS if sys.modules.get(name)]
    # A bound function keeps its own copy of the module alive, whatever sys.modules now holds.
    functions = (value for namespace in consumers for value in namespace.values() if isinstance(value, FunctionType))
    behind = [each.__globals__ for each in functions if each.__globals__.get('__name__', '').startswith('flash_attn')]
    return list({id(namespace): namespace for namespace in consumers + behind}.values())


def find_stale() -> list[StaleOperator]:
    from torch._library.custom_ops import OPDEFS, CustomOpDef

    return [
        StaleOperator(namespace, name, OPDEFS.get(value._qualname))
        for namespace in _namespaces()
        for name, value in namespace.items()
        if isinstance(value, CustomOpDef) and OPDEFS.get(value._qualname) is not value
    ]
