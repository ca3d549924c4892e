"""flash-attn-live-operators: replace freed flash-attention operators with the live ones before they are called.

Upstream: Transformer Engine's attention backends and `megatron.core.transformer.attention` import FlashAttention-3's
functions and torch operators once, and hold them for the rest of the job.

Problem: torch frees an operator when another one is registered under the same name. `flash-attn-single-load` prevents
that for ordinary imports, but a plugin can still run the interface file again. The job then calls freed memory, and the
user sees `ValueError: basic_string::_M_create`, a segfault, or no error at all.

Fix: before the model is built, and again before the first step, compare the held operators with torch's registry.
Replace each freed one with the live one, and log a warning. Stop the job if the live one has another signature.
"""

from swift_guard.attention import operators
from swift_guard.attention.operators import StaleOperator
from swift_guard.cluster.identity import rank_name
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, TRAINING_STARTS, Original, Trainer

PATCH = Patch(
    group='core',
    fault='When other code, such as a plugin, registers the flash-attention operators again, torch frees the first '
    'ones. Transformer Engine and Megatron keep calling the freed operators.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='torch keeps a replaced operator alive, or refuses to replace it.',
    stops_job='Another version of flash attention has replaced an operator that is in use.',
    needs={'torch._library.custom_ops': 'OPDEFS', 'torch._library.custom_ops:CustomOpDef': '_qualname _schema'},
)


@PATCH.wraps(f'{TRAINER}.prepare_model')
@PATCH.first_of().wraps(*TRAINING_STARTS)
def rebind_freed_operators(original: Original[None], self: Trainer, *args: object, **kwargs: object) -> None:
    """Point every variable that holds a freed operator at the live operator, and warn if there was any."""
    stale_operators = operators.find_stale()
    for stale in stale_operators:
        _rebind(stale)

    if stale_operators:
        names = ', '.join(str(stale) for stale in stale_operators)
        logger.warning(
            f'On {rank_name()}, the flash-attention operators were registered twice, so torch freed the first ones. '
            f'These freed operators were rebound to the live ones, and the job continues: {names}. {operators.REMEDY}'
        )
    original(self, *args, **kwargs)


def _rebind(stale: StaleOperator) -> None:
    """Put the live operator in the freed one's place. Raise if the callers' arguments might not match it."""
    freed = stale.namespace[stale.name]
    if stale.live is None or stale.live._schema != freed._schema:
        raise SwiftGuardError(
            f'The operator {stale} was freed and replaced by another version of flash attention, so it cannot be '
            f'called safely. {operators.REMEDY}'
        )
    stale.namespace[stale.name] = stale.live
