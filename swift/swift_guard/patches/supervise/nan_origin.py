import re
from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.temporary import swapped
from swift_guard.supervise.non_finite import Trail

PATCH = Patch(
    'nan-origin',
    fault='A NaN is reported alike by every pipeline stage that it reaches, and without the samples that caused it.',
    retire_when='megatron-core says where a NaN began.',
)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.train_step')
def trace_a_nan(original: Callable[..., Any], self: Any, train_data_iterator: Any) -> Any:
    trail = Trail()
    try:
        with swapped(self, forward_step=trail.around(self.forward_step)):
            return original(self, train_data_iterator)
    except RuntimeError as error:
        if re.search('found (NaN|Inf) in local grad norm', str(error)):
            raise trail.explanation(self.state.iteration + 1) from error
        raise
