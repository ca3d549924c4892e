import re

from swift_guard.patching import Patch, swapped
from swift_guard.supervise.non_finite import Trail
from swift_guard.upstream import TRAINER, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='A NaN is reported alike by every pipeline stage that it reaches, and without the samples that caused it.',
    retire_when='megatron-core says where a NaN began.',
    swaps={TRAINER: 'forward_step'},
    needs={'megatron.core.utils': 'get_attr_wrapped_model unwrap_model'},
)


@PATCH.wraps(f'{TRAINER}.train_step')
def trace_a_nan(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    trail = Trail()
    try:
        with swapped(self, forward_step=trail.around(self.forward_step)):
            return original(self, train_data_iterator)
    except RuntimeError as error:
        if re.search('found (NaN|Inf) in local grad norm', str(error)):
            raise trail.explanation(self.state.iteration + 1) from error
        raise
