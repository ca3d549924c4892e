from swift_guard.attention import operators
from swift_guard.cluster.identity import rank_name
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, TRAINING_STARTS, Original, Trainer

PATCH = Patch(
    group='core',
    fault='When anything else, such as a plugin, registers the flash-attention operators again, Transformer Engine '
    'and Megatron keep calling the freed ones.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='torch keeps a replaced operator alive, or refuses to replace it.',
    stops_job='Another version of flash attention has replaced an operator that is in use.',
    needs={'torch._library.custom_ops': 'OPDEFS', 'torch._library.custom_ops:CustomOpDef': '_qualname _schema'},
)


@PATCH.wraps(f'{TRAINER}.prepare_model')
@PATCH.first_of().wraps(*TRAINING_STARTS)
def rebind(original: Original[None], self: Trainer, *args: object, **kwargs: object) -> None:
    for operator in (stale := operators.find_stale()):
        if operator.live is None or operator.live._schema != operator.namespace[operator.name]._schema:
            cause = 'is a freed operator, replaced by another version of flash attention'
            raise SwiftGuardError(f'{operator} {cause}. {operators.REMEDY}')
        operator.namespace[operator.name] = operator.live
    if names := ', '.join(map(str, stale)):
        logger.warning(f'On {rank_name()}, freed operators were rebound: {names}. {operators.REMEDY}')
    original(self, *args, **kwargs)
