from collections.abc import Callable
from typing import Any

from swift_guard.attention import operators
from swift_guard.cluster.identity import rank_name
from swift_guard.log import logger
from swift_guard.patching import Patch

PATCH = Patch(
    'flash-attn-live-operators',
    fault='When anything else, such as a plugin, registers the flash-attention operators again, Transformer Engine '
    'and Megatron keep calling the freed ones.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='torch keeps a replaced operator alive, or refuses to replace it.',
)


@PATCH.wraps(
    'swift.megatron.trainers.base:BaseMegatronTrainer.prepare_model',
    'swift.megatron.trainers.base:BaseMegatronTrainer.setup_model_training',
)
def rebind(original: Callable[..., None], self: Any) -> None:
    if names := operators.repair():
        logger.warning(f'On {rank_name()}, freed operators were rebound: {", ".join(names)}. {operators.REMEDY}')
    original(self)
